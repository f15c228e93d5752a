"""Preflight stages that write nothing, and reject input that would fail or mislead only after the long stages."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moses_integration.alignment.lexicon import find_lexicon_files
from moses_integration.lm.arpa import is_kenlm_binary
from moses_integration.lm.automaton import load_language_model
from moses_integration.phrase_table.partitions import compute_partition_size
from moses_integration.runtime.executor import Workers, Workspace
from moses_integration.runtime.io import StrPath, iter_lines, read_lines, validate_line_length, validate_parallel
from moses_integration.text.corpus import Corpus
from parser.bundled_models import BUNDLED_PARSERS
from treephrase.corpus.reader import read_parallel_text
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.evaluation.reader import read_reference
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.setting_groups import MAIN_TEST
from treephrase.experiment.stage import Stage, StageResources
from treephrase.experiment.stages.corpus import TextSettings, get_text_settings
from treephrase.experiment.stages.tables import BaselineSetting, get_lexicon_prefix
from treephrase.io.temp_directory import parse_memory_size
from treephrase.parsing.external import requires_user_trees
from treephrase.parsing.options import ParserOptions
from treephrase.progress import resolve_thread_count
from treephrase.text.prepared_corpus import read_corpus_sizes
from treephrase.treebank.compatibility import read_validated_lexicon
from treephrase.validation.commands import validate_held_out_sets, validate_language_model, validate_lm_text


class HeldOutSet(NamedTuple):
    """The files of a dev or test set.

    Attributes:
        source: The preprocessed source text.
        references: The references of a test set before preprocessing; none for the dev set.
    """

    source: Path
    references: Sequence[StrPath]


class HeldOutSettings(NamedTuple):
    """The settings for validating the dev and test sets.

    Attributes:
        sampled: For the dev set and each test set, its name and whether it was sampled from the corpus.
        tokenized: Whether the user's text is tokenised already.
    """

    sampled: list[tuple[str, bool]]
    tokenized: bool


class UserFileInputs(NamedTuple):
    """User-supplied model files, and the corpus that they must match.

    Attributes:
        files: The user's files.
        training: The source and target sides of the training corpus.
    """

    files: Sequence[StrPath]
    training: Sequence[Path]


class MemoryBudget(NamedTuple):
    """The limits for counting phrase pairs.

    Attributes:
        memory: The memory limit in bytes.
        threads: The number of threads that share it.
    """

    memory: int | None
    threads: int


class ExtraTestInputs(NamedTuple):
    """The user's files for validating the additional test sets against the corpus and the dev set.

    Attributes:
        source: The source side of the corpus, or a file with both sides.
        target: The target side, or None.
        dev: The source and reference of the dev set, or None if it is sampled.
        tests: The source and first reference of each additional test set.
    """

    source: StrPath
    target: StrPath | None
    dev: Sequence[StrPath] | None
    tests: Sequence[Sequence[StrPath]]


def build_stages(resolved: ResolvedExperiment) -> Iterator[Stage]:
    """Yield a validation stage for the held-out sets of `resolved`, and for each optional input that it has."""
    experiment = resolved.experiment
    layout = resolved.layout
    training = layout.corpus.get_text_paths("train")

    sampled = [
        ("dev", not experiment.corpus.dev),
        *((name, not files) for name, files in experiment.test_files.items()),
    ]
    held_out_sets = [HeldOutSet(layout.corpus.get_text_path("dev", Side.SOURCE), [])]
    held_out_sets += [HeldOutSet(test.source, test.references) for test in layout.test_sets]
    yield _build_validation_stage(
        "held-out sets", HeldOutSettings(sampled, experiment.corpus.tokenized), held_out_sets, _validate_held_out_sizes
    )

    if experiment.corpus.smaller_sizes:
        sizes = [layout.corpus.sizes_path] if experiment.corpus.extra_corpus else []
        yield _build_validation_stage(
            "curve", experiment.corpus.smaller_sizes[0], (layout.corpus.line_numbers_path, sizes), _validate_curve
        )
    if experiment.training.lex:
        yield _build_validation_stage(
            "lexicons", None, UserFileInputs(find_lexicon_files(experiment.training.lex), training), _validate_lexicons
        )
    if resolved.existing_model:
        inputs = UserFileInputs([resolved.existing_model.table.path], training)
        yield _build_validation_stage("baseline", BaselineSetting(resolved.existing_model), inputs, _validate_baseline)
    if parsers := [parser for parser in experiment.parser_files if parser not in BUNDLED_PARSERS.values()]:
        yield _build_validation_stage("parsers", None, parsers, _validate_parsers)
    if experiment.training.lm_text:
        yield _build_validation_stage(
            "lm-text", get_text_settings(resolved), experiment.training.lm_text, _validate_extra_lm_text
        )
    if experiment.training.lm:
        yield _build_validation_stage(
            "lm", experiment.corpus.trust_input, UserFileInputs([experiment.training.lm], training), _validate_user_lm
        )
    if resolved.runtime.memory and not resolved.existing_model:
        threads = 1 if resolved.runtime.scheduler else resolve_thread_count(resolved.runtime.threads)
        yield _build_validation_stage(
            "memory", MemoryBudget(parse_memory_size(resolved.runtime.memory), threads), training, _validate_memory
        )
    extra_tests = [files[:2] for name, files in experiment.test_files.items() if name != MAIN_TEST]
    if extra_tests and not experiment.corpus.trust_input:
        test_inputs = ExtraTestInputs(
            experiment.corpus.source, experiment.corpus.target, experiment.corpus.dev, extra_tests
        )
        yield _build_validation_stage(
            "further test sets",
            (get_text_settings(resolved), experiment.corpus.columns),
            test_inputs,
            _validate_extra_tests,
        )


def _build_validation_stage(
    subject: str, settings: Any, inputs: Any, function: Callable[[Any, Any, Any, StageResources], None]
) -> Stage:
    return Stage(f"check {subject}", 1, settings, inputs, (), function, preflight=True)


def _validate_held_out_sizes(settings: HeldOutSettings, held_out_sets: list[HeldOutSet], *_: object) -> None:
    """Reject an empty dev or test set, and references of different lengths."""
    for (name, is_sampled), held_out in zip(settings.sampled, held_out_sets, strict=True):
        if not len(Corpus.read(held_out.source).ids):
            cause = "cannot be sampled: the corpus is too small" if is_sampled else "is empty"
            raise ValidationError(f"the {name} set {cause}; pass files as `dev` and `test`")
        if len(held_out.references) > 1:
            raw = not settings.tokenized
            validate_parallel(*((file, len(read_reference(file, raw))) for file in held_out.references))


def _validate_curve(min_train_size: int, inputs: tuple[Path, list[Path]], *_: object) -> None:
    """Reject a learning curve that has no point below the size of the main training corpus."""
    line_numbers, sizes = inputs
    n_pairs = read_corpus_sizes(sizes[0])[0] if sizes else len(read_lines(line_numbers))
    if min_train_size >= n_pairs:
        raise ValidationError(
            f"a learning curve needs a size below the {n_pairs:,} training pairs that the corpus has, "
            f"but the smallest of `train_sizes` is {min_train_size:,}"
        )


def _validate_lexicons(settings: None, inputs: UserFileInputs, *_: object) -> None:
    read_validated_lexicon(get_lexicon_prefix(inputs.files), [Corpus.read(side) for side in inputs.training])


def _validate_baseline(baseline: BaselineSetting, inputs: UserFileInputs, *_: object) -> None:
    baseline.model.validate_vocabulary([Corpus.read(side) for side in inputs.training])


def _validate_parsers(settings: None, parsers: list[Path], *_: object) -> None:
    for file in parsers:
        if not requires_user_trees(file):
            ParserOptions(file, device="cpu").parser  # noqa: B018 (loading validates it)


def _validate_extra_tests(settings: tuple[TextSettings, Sequence[str]], files: ExtraTestInputs, *_: object) -> None:
    """Validate the additional test sets as the ``prepare`` stage validates the main one."""
    text_settings, columns = settings
    training = read_parallel_text(files.source, files.target, text_settings.languages, columns)
    dev = read_parallel_text(files.dev[0], files.dev[1], text_settings.languages) if files.dev else None
    tests = [read_parallel_text(source, reference, text_settings.languages) for source, reference in files.tests]
    validate_held_out_sets(training, dev, tests)


def _validate_user_lm(trust_input: bool, inputs: UserFileInputs, *_: object) -> None:
    (model,) = inputs.files
    if not trust_input:
        validate_language_model(model, Corpus.read(inputs.training[Side.TARGET]), "the prepared target text")
    if not is_kenlm_binary(model):
        load_language_model(Path(model))  # rejects a malformed line, and caches the model for decoding


def _validate_memory(
    budget: MemoryBudget, training: Sequence[Path], outputs: object, resources: StageResources
) -> None:
    """Reject a memory limit that is too small for the corpus; `compute_partition_size` raises the error."""
    source, target = map(Corpus.read, training)
    compute_partition_size(
        source, target, Workspace(Workers(budget.threads), resources.workspace.temp_directory, budget.memory)
    )


def _validate_extra_lm_text(settings: TextSettings, path: StrPath, *_: object) -> None:
    for line_number, line in enumerate(iter_lines(path), 1):  # reading rejects text that is not UTF-8
        validate_line_length(line, path, line_number)
    if not settings.trust_input:
        validate_lm_text(path, settings.languages[Side.TARGET], settings.tokenized)
