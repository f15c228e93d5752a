"""Tuning a model's weights: first those of the search, and then those of n-best rescoring.

Rescoring reweights every feature. The search cannot share those weights, because they rely on the rescorers and give
too little weight to the search's own fluency and reordering models.

Rescoring weights maximise expected BLEU (Rosti et al. 2010), with the softmax of each list's scores as its
distribution. That objective is smooth, so L-BFGS is deterministic, whereas MIRA depends on the order of its updates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
lazy import torch
lazy from torch import Tensor
lazy from torch.nn import functional

from moses_integration.config.reader import MosesConfig, Weights, read_config
from moses_integration.decoder.nbest_lists import NBestLists
from moses_integration.decoder.settings import DEFAULT_POP_LIMIT, SearchSettings
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.ragged import compute_row_indexes
from moses_integration.runtime.validation import validate_choice, validate_range
from moses_integration.text.corpus import Corpus
from moses_integration.text.truecaser import Truecaser
from moses_integration.tuning.loop import TuningResult, tune_weights
from moses_integration.tuning.nbest_pool import (
    HYPOTHESIS_LENGTH,
    MATCHES,
    MAX_ORDER,
    REFERENCE_LENGTH,
    TOTALS,
    NBestPool,
    compute_bleu,
    compute_sentence_statistics,
)
from treephrase.corpus.wmt import read_segment_pairs
from treephrase.defaults import (
    DEFAULT_ITERATIONS,
    DEFAULT_OPTIMIZER,
    MAX_ITERATIONS,
    MAX_SEED,
    OPTIMIZERS,
    Case,
    Optimizer,
    Side,
)
from treephrase.errors import ValidationError
from treephrase.io.atomic import to_path_list, validate_outputs_are_not_inputs
from treephrase.model_directory import ModelFiles, load_text_pipeline, write_config
from treephrase.neural.registry import get_rescoring_features, get_reweighted_features
from treephrase.progress import SILENT, Progress, resolve_thread_count
from treephrase.text.pipeline import TextPipeline, parse_tokenized_lines
from treephrase.translation.decoder import ModelDecoder, PreparedText, open_decoder
from treephrase.translation.translator import InputPreprocessor
from treephrase.validation.parallel_corpus import validate_no_line_offset
lazy from parser.common.devices import use_torch_threads

_L2_PENALTY = 0.4
"""On the weights of standardised features. Log BLEU is scaled by the sentence count, so it dominates on a large set."""
_SOFTPLUS_BETA = 200  # of the softplus that makes the brevity penalty differentiable
_COUNT_SMOOTHING = 0.01  # added to each BLEU statistic, since a tiny dev set can have no n-gram of some order
_MIN_STANDARD_DEVIATION = 1e-4  # of a feature within lists; anything lower is the rounding error of a constant
_LBFGS_ITERATIONS = 60


def tune(
    config: StrPath,
    source: StrPath,
    reference: StrPath,
    output: StrPath,
    *,
    raw: bool = False,
    source_lang: str | None = None,
    target_lang: str | None = None,
    case: Case | None = None,
    input_trees: StrPath | Sequence[StrPath] = (),
    optimizer: Optimizer = DEFAULT_OPTIMIZER,
    iterations: int = DEFAULT_ITERATIONS,
    seed: int = 1,
    pop_limit: int = DEFAULT_POP_LIMIT,
    moses: StrPath | None = None,
    threads: int | None = None,
    trust_input: bool = False,
    progress: Progress = SILENT,
) -> TuningResult:
    """Tune on a dev set, and write a moses.ini with the weights that gave the highest BLEU.

    Args:
        config: The model's moses.ini, whose weights are the starting point.
        source: The dev set's source file.
        reference: Its reference translation, line by line.
        output: The path of the tuned moses.ini.
        raw: Whether both files are raw text. Otherwise they are tokenised and cased like the training corpus.
        source_lang: With `raw`, the source language, if the model does not record it.
        target_lang: With `raw`, the target language, if the model does not record it.
        case: With `raw`, the casing of the training corpus, if the model does not record it.
        input_trees: Files with parse trees of `source`, which replace the parser of a pre-ordering model.
        optimizer: The optimiser of the search's weights.
        iterations: The maximum number of iterations. With 0, the weights are only evaluated.
        seed: The optimiser's random seed.
        pop_limit: The cube pruning pop limit.
        moses: The Moses installation that searches, or None for the built-in decoder.
        threads: The number of CPU threads; by default, all available.
        trust_input: Whether to skip the heuristic validation of `source` and `reference`.
        progress: Receives progress updates.

    Returns:
        The tuned weights, their BLEU on the dev set, and the BLEU of each iteration.

    Raises:
        ValidationError: If a parameter is out of range, or the dev set is empty, misaligned, or in another language
            or tokenisation than the model's.
    """
    validate_choice("optimizer", optimizer, OPTIMIZERS)
    validate_range("iterations", iterations, 0, MAX_ITERATIONS)
    validate_range("seed", seed, 0, MAX_SEED)
    search = SearchSettings(pop_limit)
    threads = resolve_thread_count(threads)
    model = read_config(config)
    validate_outputs_are_not_inputs(
        [source, reference, *to_path_list(input_trees), *ModelFiles(model).list_existing_files()], [output]
    )
    pipeline = load_text_pipeline(model, source_lang, target_lang, case) if raw else None
    source_lines, reference_lines = (side.lines for side in read_segment_pairs(source, reference))

    preprocessor = InputPreprocessor(model, pipeline, threads, to_path_list(input_trees))
    sentences = preprocessor.tokenize_lines(source_lines, source)
    if not len(sentences.tokens.ids):
        raise ValidationError(f"`source` {source} contains no tokens")
    references = (
        _preprocess_references(pipeline, reference_lines, reference)
        if pipeline
        else parse_tokenized_lines(reference_lines)
    )
    if not trust_input:
        preprocessor.validate_input(source_lines, source)
        preprocessor.validate_input(reference_lines, reference, side=Side.TARGET)
        plain_lines = list(map(preprocessor.markup.strip_markup, source_lines)) if preprocessor.markup else source_lines
        validate_no_line_offset((plain_lines, reference_lines), (source, reference))
    text = preprocessor.preorder_source(sentences).lines

    with progress.task("load model"):
        decoder = open_decoder(model, moses, filter_text=text)
    with progress.task("tune", iterations + 1) as advance:
        tuned = Tuner(decoder, text, references, search, threads).tune(optimizer, iterations, seed, advance)
    write_config(output, model.with_weights(tuned.weights))
    return tuned


def _preprocess_references(pipeline: TextPipeline, lines: list[str], name: StrPath) -> Corpus:
    """Tokenise and case raw references. A model stores no target truecaser, so one is trained on `lines`."""
    cased = pipeline.tokenize(lines, name, Side.TARGET)
    return pipeline.apply_model_case(cased, Side.TARGET, Truecaser.train(cased) if pipeline.case == "true" else None)


@dataclass(frozen=True)
class Tuner:
    """Tunes all weights of a model on one dev set. Its runs share the first decoding and the components' scorers.

    Attributes:
        decoder: The model's decoder, whose configuration has the initial weights.
        text: The dev set's source text.
        references: Its reference translations.
        search: The search settings.
        threads: The number of CPU threads.
    """

    decoder: ModelDecoder
    text: Corpus
    references: Corpus
    search: SearchSettings
    threads: int = 1
    _initial_lists: dict[SearchSettings, NBestLists] = field(default_factory=dict)

    def tune(
        self, optimizer: Optimizer, iterations: int, seed: int, advance: Callable[[int], object] = lambda count: None
    ) -> TuningResult:
        """Tune the search's weights, and then the rescoring weights on the lists that the tuned search finds.

        Args:
            optimizer: The optimiser of the search's weights.
            iterations: The maximum number of iterations. With 0, the weights are only evaluated.
            seed: The optimiser's random seed.
            advance: Called with 1 after each decoding of the dev set.

        Returns:
            The tuned weights, their BLEU, and the BLEU of each iteration.
        """
        config = self.decoder.config
        tuned = tune_weights(
            self._decode_text, config, self.references, self.search, optimizer, iterations, seed, self.threads, advance
        )
        return self._tune_rescoring(tuned, optimize=iterations > 0) if get_rescoring_features(config) else tuned

    @cached_property
    def _prepared_text(self) -> PreparedText:
        return self.decoder.prepare_text(self.text)

    def _decode_text(self, weights: Weights, search: SearchSettings) -> NBestLists:
        """Search the dev set without rescoring. The lists under the initial weights are cached across runs."""
        if weights != self.decoder.config.weights:
            return self.decoder.search_text(self._prepared_text, search, weights, self.threads)
        if search not in self._initial_lists:
            self._initial_lists[search] = self.decoder.search_text(self._prepared_text, search, weights, self.threads)
        return self._initial_lists[search]

    def _tune_rescoring(self, tuned: TuningResult, optimize: bool) -> TuningResult:
        """Return `tuned` with rescoring weights and the BLEU after rescoring. Without `optimize`, only evaluate."""
        config = self.decoder.config.with_weights(tuned.weights)
        prepared = self._prepared_text
        lists = self.decoder.search_text(prepared, self.decoder.widen_search(self.search), config.weights, self.threads)
        scores = {name: scorer.score_hypotheses(lists, self.threads) for name, scorer in prepared.rescorers.items()}
        search_values = self.decoder.get_reweighted_values(lists)
        values = np.hstack(
            [array for rescorer_scores in scores.values() for array in (rescorer_scores, *search_values)]
        )

        features = list(get_rescoring_features(config).values())
        initial_weights = {feature.name: config.get_weights(feature) for feature in features}
        candidates: list[Weights] = [initial_weights]
        if optimize and (tuneable := list(filter(config.is_tuneable, features))):
            tuneable_scores = {feature.name: scores[feature.name] for feature in tuneable}
            optimized = _optimize_rescoring(config, lists, tuneable_scores, search_values, self.references)
            zeros = {name: [0.0] * len(weights) for name, weights in optimized.items()}
            candidates = [{**initial_weights, **optimized}, initial_weights, {**initial_weights, **zeros}]
        for weights in candidates:
            rescored = lists.rescore_lists("rescoring", values, [weight for name in scores for weight in weights[name]])
            dev_bleu = _compute_bleu(rescored, self.references)
            if dev_bleu >= tuned.history[0]:  # on a tiny dev set, rescoring can score below the untuned search
                break
        return TuningResult({**tuned.weights, **weights}, dev_bleu, [*tuned.history, dev_bleu])


def _compute_bleu(lists: NBestLists, references: Corpus) -> float:
    """Return the BLEU of the first hypothesis of each list, as tuning measures it."""
    statistics = compute_sentence_statistics(lists.get_best_text(), np.arange(len(references) + 1), references)
    return 100 * compute_bleu(statistics.sum(axis=0, dtype=np.float64))


def _optimize_rescoring(
    config: MosesConfig,
    lists: NBestLists,
    scores: dict[str, np.ndarray],
    search_values: list[np.ndarray],
    references: Corpus,
) -> Weights:
    """Jointly optimise the rescoring features in `scores`, on `lists` that were found under the weights of `config`.

    Rescoring adds to the search's total, so the weights of `search_values` are differences from the search's weights.
    The first rescoring feature gets them, and any other gets zeros.
    """
    search_weights = [weight for feature in get_reweighted_features(config) for weight in config.get_weights(feature)]
    values = np.hstack([*scores.values(), *search_values]).astype(np.float32)
    initial_weights = np.array([0.0] * (values.shape[1] - len(search_weights)) + search_weights)
    statistics = compute_sentence_statistics(lists.text, lists.offsets, references)
    optimal_weights = maximize_expected_bleu(NBestPool(values, statistics, lists.offsets))
    differences = np.zeros_like(initial_weights)
    if optimal_weights.any():  # otherwise no list had distinguishable hypotheses
        differences = (np.abs(initial_weights).sum() or 1.0) / np.abs(
            optimal_weights
        ).sum() * optimal_weights - initial_weights
    *rescorer_weights, reweighting = np.split(differences, np.cumsum([array.shape[1] for array in scores.values()]))
    return {
        name: [*weights.tolist(), *(np.zeros_like(reweighting) if index else reweighting).tolist()]
        for index, (name, weights) in enumerate(zip(scores, rescorer_weights, strict=True))
    }


def maximize_expected_bleu(pool: NBestPool) -> np.ndarray:
    """Find the feature weights that maximise the expected BLEU of fixed n-best lists.

    Args:
        pool: The feature values and BLEU statistics of each hypothesis.

    Returns:
        A weight for each feature of `pool`.

    Example:
        The second feature marks the correct translation, so its weight is positive.

        >>> wrong = [2, 1, 1, 1, 9, 8, 7, 6, 9]  # matches of orders 1 to 4, their totals, and the reference length
        >>> correct = [9, 8, 7, 6, 9, 8, 7, 6, 9]
        >>> pool = NBestPool(np.float32([[1, 0], [0, 1]]), np.float32([wrong, correct]), np.array([0, 2]))
        >>> np.sign(maximize_expected_bleu(pool)).tolist()
        [-1.0, 1.0]
    """
    sentences = compute_row_indexes(pool.offsets)
    list_sizes = np.diff(pool.offsets)
    features = pool.features.astype(np.float64)
    features -= (np.add.reduceat(features, pool.offsets[:-1]) / list_sizes[:, None])[sentences]
    deviations = features.std(axis=0)
    deviations[deviations < _MIN_STANDARD_DEVIATION] = np.inf  # such a feature gets the weight 0

    standardized = torch.from_numpy(features / deviations)  # [hypotheses, features]
    statistics = torch.from_numpy(pool.statistics).double()
    is_hypothesis = torch.from_numpy(np.arange(list_sizes.max()) < list_sizes[:, None])  # [sentences, ranks]
    weights = torch.zeros(len(deviations), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=_LBFGS_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        padding = torch.full(is_hypothesis.shape, -torch.inf, dtype=torch.float64)
        scores = padding.masked_scatter(is_hypothesis, standardized @ weights)
        expected_statistics = scores.softmax(dim=1)[is_hypothesis] @ statistics
        loss = _L2_PENALTY * weights.square().sum() - len(list_sizes) * _compute_log_bleu(expected_statistics)
        optimizer.zero_grad()
        loss.backward()
        return loss

    with use_torch_threads(1):  # a fixed summation order makes the result deterministic
        optimizer.step(compute_loss)
    return weights.detach().numpy() / deviations


def _compute_log_bleu(statistics: Tensor) -> Tensor:
    """Return a smoothed, differentiable log BLEU of corpus-level `statistics`."""
    counts = statistics + _COUNT_SMOOTHING
    precisions = counts[MATCHES : MATCHES + MAX_ORDER] / counts[TOTALS : TOTALS + MAX_ORDER]
    length_deficit = counts[REFERENCE_LENGTH] / counts[HYPOTHESIS_LENGTH] - 1
    return precisions.log().mean() - functional.softplus(length_deficit, beta=_SOFTPLUS_BETA)
