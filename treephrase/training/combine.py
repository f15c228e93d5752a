"""The `combine` command: merging the phrase tables and the reordering tables of existing Moses models."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from moses_integration.alignment.heuristics import DEFAULT_HEURISTIC
from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, WordAlignment
from moses_integration.config.reordering_types import ReorderingType
from moses_integration.phrase_table.combination import TableCombiner
from moses_integration.phrase_table.extraction import extract_phrases
from moses_integration.phrase_table.merge import TableFile, TableMerge, UnsortedTableError, sort_table
from moses_integration.phrase_table.phrase_pairs import N_COUNTS
from moses_integration.phrase_table.settings import TABLE_COMBINATIONS, TableCombination
from moses_integration.phrase_table.weighted_counts import LEXICAL_COUNTS_PREFIX, CombinedLexicon
from moses_integration.runtime.executor import Workspace
from moses_integration.runtime.hashing import hash_spans
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.validation import validate_choice
from moses_integration.text.corpus import Corpus
from moses_integration.text.truecaser import Truecaser
from treephrase.corpus.wmt import read_segment_pairs
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.io.atomic import to_path_list, validate_outputs_are_not_inputs, write_blocks
from treephrase.io.output_directory import OutputDirectory
from treephrase.io.temp_directory import open_workspace
from treephrase.model_directory import ModelDirectory, ModelFiles, commit_model, restore_pipeline_metadata
from treephrase.progress import SILENT, Progress
from treephrase.systems import Recipe
from treephrase.training.combined_models import InputModel, build_combined_config, validate_models_match
from treephrase.training.word_alignment import compute_word_alignment, read_tokenized_corpus

_COMMAND = "combine"
_MAX_WEIGHT_RATIO = 1e12
_MIN_DEV_COVERAGE = 0.4  # of the dev set's one-word source phrases
_WEIGHT_DIGITS = 4  # of a chosen weight, so that the printed weights reproduce the tables


@dataclass(frozen=True)
class CombinationResult:
    """What `combine` wrote.

    Attributes:
        rows: The number of entries in the combined phrase table.
        shared_rows: The number of those that more than one model has.
        model_rows: The number of distinct entries of each model.
        weights: The weight of each model: relative to the first for ``counts``, and summing to 1 for ``interpolate``.
            None for a fill-up.
        cross_entropy: The dev set's cross-entropy with `weights`, in bits per phrase pair. None without a dev set.
        uniform_cross_entropy: The same with equal weights.
    """

    rows: int
    shared_rows: int
    model_rows: list[int]
    weights: list[float] | None
    cross_entropy: float | None = None
    uniform_cross_entropy: float | None = None


def combine(
    models: Sequence[StrPath],
    output: StrPath,
    *,
    combination: TableCombination = "interpolate",
    weights: Sequence[float] | None = None,
    dev: Sequence[StrPath] | None = None,
    dev_links: StrPath | None = None,
    raw: bool = False,
    provenance: bool | None = None,
    keep_smoothing: bool = False,
    trust_input: bool = False,
    temp_dir: StrPath | None = None,
    threads: int | None = None,
    progress: Progress = SILENT,
) -> CombinationResult:
    """Merge the phrase tables and the reordering tables of existing models, which are streamed and only read.

    Args:
        models: Two or more moses.ini files or phrase tables. The new model has the other features, the feature weights
            and the text pipeline of the first.
        output: The model directory to write.
        combination: ``interpolate`` takes the weighted mean of the scores, ``counts`` re-estimates them from the
            weighted sum of the counts, and ``fill-up`` takes each entry from the first model that has it.
        weights: One positive weight for each model. By default they are equal, or chosen on `dev`.
        dev: A source and a target file. The weights minimise the cross-entropy of their phrase pairs.
        dev_links: The word alignment of the tokenised `dev`. Without it, `dev` is aligned on its own.
        raw: Whether `dev` is raw text, for the first model's text pipeline. Otherwise it is tokenised.
        provenance: Whether to add scores that indicate each entry's models. By default, only a fill-up has them.
        keep_smoothing: Whether ``counts`` sums the discounted counts of smoothed tables, instead of the stored ones.
        trust_input: Whether to skip the comparison of the vocabularies of the tables and of `dev`.
        temp_dir: The directory for temporary files. The default is `output`.
        threads: The number of threads. The default is all cores.
        progress: Receives progress updates.

    Returns:
        The numbers of entries, and the weights.

    Raises:
        ValueError: A parameter or an input file is invalid, the models do not match, or `output` holds a conflicting
            file of the user's.
    """
    paths = to_path_list(models)
    _validate_method(len(paths), combination, weights, dev, keep_smoothing)
    _validate_dev_options(dev, dev_links, raw)
    inputs = [InputModel.read(path) for path in paths]
    validate_models_match(inputs, trust_input)
    first = inputs[0]
    combiner = TableCombiner(
        [model.table for model in inputs],
        combination,
        [1.0] * len(inputs) if weights is None else list(weights),
        provenance=combination == "fill-up" if provenance is None else provenance,
        keep_smoothing=keep_smoothing,
    )
    _validate_counts(inputs, combiner)
    model_directory = ModelDirectory(Path(output), Recipe(), existing_reordering_types=tuple(first.reordering_types))
    input_files = [file for model in inputs for file in ModelFiles(model.config).list_existing_files()]
    validate_outputs_are_not_inputs([*input_files, *(dev or ()), dev_links], model_directory.files)
    output_directory = OutputDirectory(model_directory.path, _COMMAND)
    pipeline_files = output_directory.select_files_to_write(ModelFiles(first.config).read_pipeline_files())
    output_directory.validate_writable([*(file.name for file in model_directory.files), *pipeline_files])
    dev_text = _read_dev_set(first, dev, raw) if dev else None
    for message in _describe_adaptations(inputs, combiner):
        progress.note(message)

    with open_workspace(temp_dir or output, threads) as workspace, output_directory.stage() as staging:
        staged_directory = model_directory.with_staging(staging)
        cross_entropies: Sequence[float | None] = None, None
        if dev_text:
            combiner, cross_entropies = _choose_weights(combiner, dev_text, dev_links, trust_input, workspace, progress)
        writer = _TableWriter(inputs, _add_lexicon(combiner, inputs, progress), workspace, progress)
        result = writer.write_phrase_table(staged_directory.scored_tables[0])
        writer.write_reordering_tables(staged_directory.reordering_tables.items())
        staging.write_files(pipeline_files)
        commit_model(staging, build_combined_config(inputs, combiner, staged_directory, progress))
    progress.note(f"the feature weights are those of {first.name}; run tune to fit them to the combined model")
    return replace(result, cross_entropy=cross_entropies[0], uniform_cross_entropy=cross_entropies[1])


def _validate_method(
    model_count: int,
    combination: str,
    weights: Sequence[float] | None,
    dev: Sequence[StrPath] | None,
    keep_smoothing: bool,
) -> None:
    """Validate the parameters of `combine` that say how the models are weighted."""
    validate_choice("combination", combination, TABLE_COMBINATIONS)
    if model_count < 2:
        raise ValidationError(f"at least two models are needed, got {model_count}")
    if keep_smoothing and combination != "counts":
        raise ValidationError(f"`keep_smoothing` requires `combination` counts; {combination} always keeps it")
    if combination == "fill-up" and (weights is not None or dev):
        raise ValidationError("a fill-up takes neither `weights` nor `dev`; the order of the models decides")
    if weights is None:
        return
    if dev:
        raise ValidationError("`weights` cannot be combined with `dev`, which chooses the weights")
    if len(weights) != model_count:
        raise ValidationError(f"`weights` must have one number for each of {model_count} models, got {len(weights)}")
    if not all(0 < weight < math.inf for weight in weights) or max(weights) / _MAX_WEIGHT_RATIO > min(weights):
        raise ValidationError(
            f"`weights` must be positive, and differ by a factor of at most {_MAX_WEIGHT_RATIO:g}, got {list(weights)}"
        )


def _validate_dev_options(dev: Sequence[StrPath] | None, dev_links: StrPath | None, raw: bool) -> None:
    if dev and len(to_path_list(dev)) != 2:
        raise ValidationError(f"`dev` must be two files, the source and the target, got {dev!r}")
    if not dev and (dev_links or raw):
        raise ValidationError(f"`{'raw' if raw else 'dev_links'}` requires `dev`")
    if dev_links and raw:
        raise ValidationError("`dev_links` refers to tokens, so it cannot be combined with `raw`")


def _validate_counts(models: Sequence[InputModel], combiner: TableCombiner) -> None:
    for model in models:
        if combiner.combination == "counts" and not model.table.layout.n_counts:
            raise ValidationError(f"{model.table.path} stores no counts; set `combination` to interpolate or fill-up")


def _describe_adaptations(models: Sequence[InputModel], combiner: TableCombiner) -> Iterator[str]:
    """Yield a message about each part of the `models` that the combined model does not have."""
    first = models[0]
    combined_types = {reordering_type.name for reordering_type in first.reordering_types}
    uses_stored_counts = combiner.combination == "counts" and not combiner.keep_smoothing
    for model in models:
        table = model.table
        if table.n_scores > combiner.shared_score_count:
            yield f"{table.path} has {table.n_scores} scores; only the four standard ones, which all have, are kept"
        is_smoothed = table.discount_factors or table.count_error
        if uses_stored_counts and is_smoothed and table.layout.n_counts == N_COUNTS:
            yield f"{table.path} is smoothed, and its counts are not; --keep-smoothing keeps the discounts"
        for reordering_type in model.reordering_types:
            if reordering_type.name not in combined_types:
                yield f"the {reordering_type.name} table of {model.name} is omitted, since {first.name} has none"


def _read_dev_set(model: InputModel, dev: Sequence[StrPath], raw: bool) -> list[Corpus]:
    """Read the source and the target side of `dev`, with the tokenisation and the casing of `model`."""
    if not raw:
        is_lowercased = restore_pipeline_metadata(model.config).metadata.get("case") == "lower"
        return [side.map_words(str.lower) if is_lowercased else side for side in read_tokenized_corpus(*dev)]
    files = ModelFiles(model.config)
    files.list_pipeline_files()  # raises if one is missing
    if not (pipeline := files.read_pipeline()):
        raise ValidationError(f"{model.name} does not record its text preprocessing; tokenise `dev`, and omit `raw`")
    corpora = []
    for side, path, segments in zip(Side, dev, read_segment_pairs(*dev), strict=True):
        cased = pipeline.tokenize(segments.lines, path, side)
        cased.validate_max_tokens(MAX_ALIGNED_TOKENS, path)
        if not len(cased.ids):
            raise ValidationError(f"{path} holds no text")
        needs_truecaser = pipeline.case == "true" and side == Side.TARGET  # a model stores only the source side's
        corpora.append(pipeline.apply_model_case(cased, side, Truecaser.train(cased) if needs_truecaser else None))
    return corpora


def _choose_weights(
    combiner: TableCombiner,
    dev_text: Sequence[Corpus],
    dev_links: StrPath | None,
    trust_input: bool,
    workspace: Workspace,
    progress: Progress,
) -> tuple[TableCombiner, Sequence[float]]:
    """Return `combiner` with the best weights for `dev_text`, and the cross-entropy with them and with equal ones."""
    source, target = dev_text
    threads = workspace.workers.threads
    if dev_links:
        alignment = WordAlignment.read(dev_links, source.lengths, target.lengths)
    else:
        lowercased = [side.map_words(str.lower) for side in dev_text]
        alignment = compute_word_alignment(lowercased, DEFAULT_HEURISTIC, seed=1, threads=threads, progress=progress)
    with progress.task("choose weights"):
        instances = extract_phrases(source, target, alignment, Recipe.max_length)
        hashes = []
        for side, corpus in enumerate(dev_text):
            starts = instances.get_start_offsets(side, corpus)
            hashes.append(hash_spans(corpus.hash_tokens(), starts, starts + instances.get_lengths(side)))
        dev_pairs, has_source = combiner.match_dev_pairs(hashes[Side.SOURCE], hashes[Side.TARGET], threads)
        if not len(dev_pairs.frequencies):
            raise ValidationError("no table has any phrase pair of `dev`; check its languages, order and tokenisation")
        has_word = has_source[instances.get_lengths(Side.SOURCE) == 1]
        if not trust_input and has_word.sum() < _MIN_DEV_COVERAGE * len(has_word):
            raise ValidationError(
                f"the tables have only {has_word.mean():.0%} of the source words of `dev`; check its languages, order "
                "and tokenisation, or set `trust_input`"
            )
        best_weights = replace(combiner, weights=dev_pairs.optimize_weights().tolist()).normalized_weights
        weights = [float(f"{weight:.{_WEIGHT_DIGITS}g}") for weight in best_weights]
    cross_entropies = [dev_pairs.compute_cross_entropy(values) for values in (np.array(weights), np.ones(len(weights)))]
    return replace(combiner, weights=weights), cross_entropies


def _add_lexicon(combiner: TableCombiner, models: Sequence[InputModel], progress: Progress) -> TableCombiner:
    """Return `combiner` with the combined lexicon, if it combines counts and all `models` have lexical counts."""
    if combiner.combination != "counts":
        return combiner
    prefixes = [prefix for model in models if (prefix := model.find_lexical_counts())]
    if len(prefixes) < len(models):
        progress.note(f"lexical weights are averaged, since not all models have the files {LEXICAL_COUNTS_PREFIX}.*")
        return combiner
    with progress.task("read lexical counts"):
        return replace(combiner, lexicon=CombinedLexicon(prefixes, combiner.normalized_weights.tolist()))


@dataclass(frozen=True)
class _TableWriter:
    """Writes the combined tables."""

    models: Sequence[InputModel]
    combiner: TableCombiner
    workspace: Workspace
    progress: Progress

    def write_phrase_table(self, path: Path) -> CombinationResult:
        """Write the combined phrase table to `path`, and return its statistics."""
        model_count = len(self.models)
        totals = np.zeros(2 + model_count, np.int64)  # all rows, shared rows, and the rows of each model

        def render_blocks(merge: TableMerge) -> Iterator[bytes]:
            totals.fill(0)
            for text, is_present in self.combiner.render_phrase_table(merge, self.workspace):
                totals[:] += [is_present.shape[1], (is_present.sum(axis=0) > 1).sum(), *is_present.sum(axis=1)]
                yield text

        with self.progress.task("combine phrase tables"):
            merge = self._write_table(path, [(model, model.table_file) for model in self.models], render_blocks)
        for model, duplicate_count in zip(self.models, merge.duplicate_counts, strict=True):
            if duplicate_count:
                self.progress.note(f"{model.table.path} repeats {duplicate_count:,} phrase pairs; the first is used")
        rows, shared_rows, *model_rows = totals.tolist()
        weights = None if self.combiner.combination == "fill-up" else self.combiner.normalized_weights.tolist()
        return CombinationResult(rows, shared_rows, model_rows, weights)

    def write_reordering_tables(self, tables: Iterable[tuple[Path, ReorderingType]]) -> None:
        """Write a combined reordering table for each path and type of `tables`."""
        type_names: list[str] = []
        for path, reordering_type in tables:
            self._write_reordering_table(path, reordering_type, type_names.count(reordering_type.name))
            type_names.append(reordering_type.name)

    def _write_reordering_table(self, path: Path, reordering_type: ReorderingType, index: int) -> None:
        """Combine each model's table with the 0-based `index` among those of `reordering_type`."""
        inputs = []
        weights = []
        fallbacks = []
        for model, weight in zip(self.models, self.combiner.normalized_weights.tolist(), strict=True):
            if table := model.find_reordering_table(reordering_type, index):
                inputs.append((model, table))
                weights.append(weight)
            else:
                fallbacks.append((model, model.table_file))
                self.progress.note(
                    f"{model.name} has no {reordering_type.name} table; its new pairs get uniform scores"
                )
        threads = self.workspace.workers.threads
        with self.progress.task("combine reordering tables"):
            self._write_table(
                path,
                inputs + fallbacks,
                lambda merge: self.combiner.render_reordering_table(reordering_type, weights, merge, threads),
                by_source=not reordering_type.has_targets,
            )

    def _write_table(
        self,
        path: Path,
        inputs: Sequence[tuple[InputModel, TableFile]],
        render_blocks: Callable[[TableMerge], Iterable[bytes]],
        by_source: bool = False,
    ) -> TableMerge:
        """Write the result of merging `inputs`, and start again whenever one of them turns out to need sorting.

        A table whose escaping differs from that of the first model is converted first.
        """
        directory = self.workspace.temp_directory
        escaped = self.models[0].table.escaped
        tables = [
            table if model.table.escaped == escaped else sort_table(table, directory, escaped)
            for model, table in inputs
        ]
        while True:
            merge = TableMerge(tables, by_source)
            try:
                write_blocks(path, render_blocks(merge))
            except UnsortedTableError as error:
                self.progress.note(f"{error}, so a temporary copy is sorted")
                sorted_table = sort_table(error.table, directory)
                tables = [sorted_table if table == error.table else table for table in tables]
            else:
                return merge
