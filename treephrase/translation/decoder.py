"""The decoder of any model: search with the option scorers of its components, and then n-best rescoring.

A *component* is a neural model that `treephrase.neural.registry` lists. The search runs in the built-in decoder, or in
an external Moses, which gets the components' scores through the per-input tables of `moses_export`.

This module does not import torch. Only a component that is loaded does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from moses_integration.config.reader import LANGUAGE_MODELS, MosesConfig, Weights
from moses_integration.decoder.builtin import BuiltinDecoder
from moses_integration.decoder.external_moses import ExternalMosesDecoder, find_moses, is_model_escaped
from moses_integration.decoder.model import MAX_TRANSLATED_TOKENS
from moses_integration.decoder.nbest_lists import NBestLists
from moses_integration.decoder.settings import DEFAULT_SEARCH, SearchSettings, with_standard_io
from moses_integration.decoder.source import SourceBatch
from moses_integration.decoder.translation_options import OptionScorer, TranslationOptions
from moses_integration.decoder.xml_writer import MosesInput, add_markup
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.jit import make_slices
from moses_integration.runtime.ragged import compute_row_indexes
from moses_integration.text.corpus import Corpus
from treephrase.errors import ValidationError
from treephrase.io.atomic import validate_outputs_are_not_inputs, write_blocks, write_lines
from treephrase.io.output_directory import OutputDirectory
from treephrase.neural.component import TextScorer, add_substitutes
from treephrase.neural.registry import (
    find_components,
    get_option_features,
    get_rescoring_depth,
    get_rescoring_features,
    get_reweighted_features,
    remove_components,
)
from treephrase.translation.moses_export import InputTables

_CANDIDATES_PER_SPAN = 30
_SENTENCES_PER_THREAD = 256  # the n-best lists and encoder states of a batch are in memory together
_SENTENCES_PER_MOSES_RUN = 2_000  # Moses is restarted for each batch, and holds all its table entries
_CONFIG_FILE = "moses.ini"
_INPUT_FILE = "input"


@dataclass(frozen=True)
class _ComponentOptionScorer:
    """Adapts a component's `TextScorer` to the built-in decoder's `OptionScorer`."""

    name: str
    scorer: TextScorer
    shortlist_weights: Weights
    candidate_count: int = _CANDIDATES_PER_SPAN

    def score_options(self, options: TranslationOptions) -> np.ndarray:
        """Return the component's values for `options`, as float [options, values]."""
        return self.scorer.score_options(options)


class PreparedText(NamedTuple):
    """A text with its scorers, which cache their work across searches.

    Attributes:
        source: The text after OOV substitution.
        original_positions: For each token of `source`, the position of the token that it replaces, or None if the
            model has no OOV substitution.
        option_scorers: The scorers that the search calls.
        rescorers: The n-best rescorers, by feature name.
    """

    source: SourceBatch
    original_positions: np.ndarray | None
    option_scorers: list[OptionScorer]
    rescorers: dict[str, TextScorer]


class ModelDecoder:
    """A `Decoder` for a model with any number of components.

    Args:
        config: The model's configuration.
        moses: The Moses installation that searches, or None for the built-in search. With components, Moses gets
            per-input tables.
        filter_text: The only text that will be translated, so that other table entries need not be loaded.
        export_only: Load only what `export_input_tables` needs, which permits features that only Moses implements.

    Raises:
        ValidationError: If a component's lines are invalid, or if `moses` is moses2 and the model rescores.
    """

    def __init__(
        self,
        config: MosesConfig,
        moses: StrPath | None = None,
        filter_text: Corpus | None = None,
        export_only: bool = False,
    ) -> None:
        self.config = config
        features = find_components(config)
        self._moses = find_moses(moses) if moses else None
        for feature in get_rescoring_features(config).values():
            if self._moses and self._moses.name == "moses2":
                raise ValidationError(
                    f"{config.format_location(feature)}: rescoring needs the phrases of each hypothesis, which "
                    "moses2 does not list; use moses or the built-in decoder, or give moses2 the files that "
                    "`for_moses` writes"
                )
        self._components = {component: component.load(config, feature) for component, feature in features.items()}
        self._substitutions = [loaded.substitution for loaded in self._components.values() if loaded.substitution]

        backend_config = remove_components(config)
        self._backend: BuiltinDecoder | ExternalMosesDecoder
        if self._moses and not self._components:
            self._backend = ExternalMosesDecoder(backend_config, self._moses)
            return
        if self._moses or export_only:
            backend_config.validate_plain_text_tables(f" with a {next(iter(features)).name} model")
            backend_config = InputTables.from_model(config, Path()).build_option_config(_CANDIDATES_PER_SPAN)
        for substitution in self._substitutions:
            filter_text = None if filter_text is None else add_substitutes(filter_text, substitution)
        self._backend = BuiltinDecoder(backend_config, filter_text)
        self._source_vocabulary = (
            set(self._backend.model.phrase_index.list_source_words()) if self._substitutions else set()
        )

    def translate(
        self,
        text: Corpus,
        search: SearchSettings = DEFAULT_SEARCH,
        *,
        weights: Weights | None = None,
        threads: int = 1,
        advance: Callable[[int], object] | None = None,
    ) -> NBestLists:
        """Translate a text.

        Args:
            text: The source text, which may be a `SourceBatch`.
            search: The search settings.
            weights: Weights that override those of the configuration. Those of absent features are ignored.
            threads: The number of CPU threads.
            advance: Called with each increment in the number of searched sentences.

        Returns:
            The n-best list of each sentence, with phrase spans over the tokens of `text`.
        """
        weight_names = {*self.config.weights, *(feature.name for feature in self.config.features)}
        config = self.config.with_weights(
            {name: values for name, values in (weights or {}).items() if name in weight_names}
        )
        batches = []
        for sentences in self._split_batches(len(text), threads):
            prepared = self.prepare_text(text[sentences])
            lists = self.search_text(prepared, self.widen_search(search), config.weights, threads, advance)
            for feature in get_rescoring_features(config).values():
                scores = prepared.rescorers[feature.name].score_hypotheses(lists, threads)
                values = np.hstack([scores, *self.get_reweighted_values(lists)])
                lists = lists.rescore_lists(feature.name, values, config.get_weights(feature))
            batches.append(
                _restore_spans(lists.truncate_lists(search.n_best) if prepared.rescorers else lists, prepared)
            )
        return NBestLists.concatenate(batches)

    def prepare_text(self, text: Corpus) -> PreparedText:
        """Substitute the unknown tokens of a text, and create each component's scorer for it.

        Args:
            text: The source text, which may be a `SourceBatch`.

        Returns:
            The input of `search_text`.
        """
        return self._create_scorers(*self._substitute_tokens(text))

    def widen_search(self, search: SearchSettings) -> SearchSettings:
        """Return search settings whose n-best lists are long enough for rescoring.

        Args:
            search: The requested settings.
        """
        return replace(search, n_best=max(search.n_best, get_rescoring_depth(self.config)))

    def search_text(
        self,
        text: PreparedText,
        search: SearchSettings,
        weights: Weights,
        threads: int,
        advance: Callable[[int], object] | None = None,
    ) -> NBestLists:
        """Find the n-best lists of a text, without rescoring.

        Args:
            text: The result of `prepare_text`.
            search: The search settings.
            weights: The weights of all features.
            threads: The number of CPU threads.
            advance: Called with each increment in the number of searched sentences.

        Returns:
            The n-best list of each sentence, with phrase spans over ``text.source``.
        """
        source = text.source
        scorers = text.option_scorers
        if isinstance(self._backend, ExternalMosesDecoder):
            return self._backend.translate(source, search, weights=weights, threads=threads, advance=advance)
        if not self._moses:
            return self._backend.translate(
                source, search, weights=weights, scorers=scorers, threads=threads, advance=advance
            )
        with TemporaryDirectory() as directory:
            tables = InputTables.from_model(self.config.with_weights(weights), Path(directory))
            tables.write_tables(source, self._backend.iter_options(source, weights=weights, scorers=scorers))
            moses = ExternalMosesDecoder(
                tables.build_config(), self._moses, tables.format_input, is_model_escaped(self.config)
            )
            lists = moses.translate(tables.select_markup(source), search, threads=threads, advance=advance)
        return replace(lists, features=tables.split_feature_values(lists.features))

    def get_reweighted_values(self, lists: NBestLists) -> list[np.ndarray]:
        """Return the values of the search features that each rescoring feature repeats after its own scores.

        Args:
            lists: The result of `search_text`.
        """
        return [lists.features[feature.name] for feature in get_reweighted_features(self.config)]

    def export_input_tables(self, text: Corpus, tables: InputTables) -> SourceBatch:
        """Write the per-input tables of a text, scoring a batch of sentences at a time.

        Args:
            text: The source text, which may be a `SourceBatch`.
            tables: The format and the directory of the tables.

        Returns:
            The text after OOV substitution, with the constraints that these tables do not express.
        """
        source, _ = self._substitute_tokens(text)

        def iter_options() -> Iterator[TranslationOptions]:
            assert isinstance(self._backend, BuiltinDecoder)
            for sentences in make_slices(len(source), _SENTENCES_PER_THREAD):
                batch, _, scorers, _ = self._create_scorers(source[sentences], None)
                for options in self._backend.iter_options(batch, weights=self.config.weights, scorers=scorers):
                    yield replace(options, sentences=sentences.start + options.sentences)

        tables.write_tables(source, iter_options())
        return tables.select_markup(source)

    def _split_batches(self, sentence_count: int, threads: int) -> list[slice]:
        """Return at least one batch. Only components need memory in proportion to the batch size."""
        batch_size = _SENTENCES_PER_MOSES_RUN if self._moses else _SENTENCES_PER_THREAD * threads
        return (
            make_slices(sentence_count, batch_size)
            if self._components and sentence_count
            else [slice(0, sentence_count)]
        )

    def _substitute_tokens(self, text: Corpus) -> tuple[SourceBatch, np.ndarray | None]:
        """Apply OOV substitution, and return the `source` and `original_positions` of a `PreparedText`."""
        source = SourceBatch.from_corpus(text)
        if not self._substitutions:
            return source, None
        return source.substitute_tokens(self._select_substitutes, MAX_TRANSLATED_TOKENS)

    def _select_substitutes(self, token: str) -> Sequence[str]:
        """Return the first proposal that the tables can translate, unless they can translate `token` itself."""
        if token in self._source_vocabulary:
            return ()
        proposals = (substitution(token) for substitution in self._substitutions)
        return next((tokens for tokens in proposals if tokens and self._source_vocabulary.issuperset(tokens)), ())

    def _create_scorers(self, source: SourceBatch, original_positions: np.ndarray | None) -> PreparedText:
        """Create each component's scorer for `source`, and register it for each feature that the model has."""
        prepared = PreparedText(source, original_positions, [], {})
        option_features = get_option_features(self.config)
        rescoring_features = get_rescoring_features(self.config)
        for component, loaded in self._components.items():
            scorer = loaded.create_scorer(source)
            if component.option_feature in option_features:
                name = option_features[component.option_feature].name
                prepared.option_scorers.append(
                    _ComponentOptionScorer(name, scorer, _get_shortlist_weights(self.config))
                )
            if component.rescoring_feature in rescoring_features:
                prepared.rescorers[rescoring_features[component.rescoring_feature].name] = scorer
        return prepared


def _get_shortlist_weights(config: MosesConfig) -> Weights:
    """Return Moses' default weights for the features that score a phrase pair in isolation.

    They select each span's candidates. Tuned weights rank poorly without the components' scores, and fixed weights let
    a component score each sentence's candidates once for all tuning iterations.
    """
    weights = {}
    for feature in config.features:
        score_count = config.get_score_count(feature)
        if feature.is_table:
            weights[feature.name] = [0.2] * min(score_count, 4) + [0.0] * (score_count - 4)
        elif feature.feature_type in LANGUAGE_MODELS:
            weights[feature.name] = [0.5 / sum(other.feature_type in LANGUAGE_MODELS for other in config.features)]
        elif feature.feature_type == "WordPenalty":
            weights[feature.name] = [-1.0]
    return weights


def _restore_spans(lists: NBestLists, text: PreparedText) -> NBestLists:
    """Map phrase spans back to the tokens before substitution. Two phrases can then share a split compound."""
    if text.original_positions is None:
        return lists
    sentence_starts = text.source.offsets[compute_row_indexes(lists.offsets)[compute_row_indexes(lists.span_offsets)]]
    starts, ends, target_lengths = lists.spans.T
    first_tokens = text.original_positions[sentence_starts + starts]
    last_tokens = text.original_positions[sentence_starts + ends - 1]
    return replace(lists, spans=np.column_stack([first_tokens, last_tokens + 1, target_lengths]).astype(np.int32))


def open_decoder(config: MosesConfig, moses: StrPath | None = None, filter_text: Corpus | None = None) -> ModelDecoder:
    """Load a model for translation.

    Args:
        config: The model's configuration.
        moses: The Moses installation that searches, or None for the built-in search.
        filter_text: The only text that will be translated, so that other table entries need not be loaded.

    Returns:
        The model's decoder.

    Raises:
        ValueError: If the model is invalid, or has a setting that the selected decoder does not support.
    """
    return ModelDecoder(config, moses, filter_text)


def write_for_moses(config: MosesConfig, text: Corpus, directory: StrPath) -> None:
    """Write the files for ``moses -f DIRECTORY/moses.ini < DIRECTORY/input``, which searches but does not rescore.

    Args:
        config: The model's configuration.
        text: The source text after pre-ordering. The constraints of a `SourceBatch` are written as XML input.
        directory: The output directory.

    Raises:
        ValidationError: If Moses cannot apply a constraint, or an output file would replace a model file or a
            user's file.
    """
    output = OutputDirectory(Path(directory), "translate")
    tables = InputTables.from_model(config, output.path) if find_components(config) else None
    names = [_CONFIG_FILE, _INPUT_FILE, *(tables.file_names if tables else ())]
    validate_outputs_are_not_inputs([config.name, *config.list_files()], [output.path / name for name in names])
    output.validate_writable(names)
    is_escaped = is_model_escaped(config)
    with output.stage() as staging:
        if tables:
            decoder = ModelDecoder(config, filter_text=text, export_only=True)
            source = decoder.export_input_tables(text, replace(tables, directory=staging.path))
            content = tables.format_input(source)
            moses_config = tables.build_config()
        else:
            source = SourceBatch.from_corpus(text)
            content = source.to_bytes(is_escaped)
            moses_config = replace(remove_components(config), metadata={})
        plain_input = MosesInput(content, with_standard_io(moses_config))
        moses_input = add_markup(plain_input, source.constraints or (), is_escaped)
        write_blocks(staging.path / _INPUT_FILE, [moses_input.content])
        write_lines(staging.path / _CONFIG_FILE, moses_input.config.format_lines(output.path))
        staging.commit(obsolete=output.read_manifest(), index=_CONFIG_FILE)
