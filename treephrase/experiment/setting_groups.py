"""The groups of settings that an `Experiment` composes. Each validates its own fields, which `Experiment` documents."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from os.path import realpath
from pathlib import Path

from moses_integration.alignment.heuristics import HEURISTICS, Heuristic
from moses_integration.decoder.settings import MAX_POP_LIMIT
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.validation import validate_choice, validate_range
from moses_integration.text.languages import parse_language_code, resolve_language
from treephrase.defaults import CASES, MAX_ITERATIONS, MAX_RUNS, OPTIMIZERS, Case, Optimizer, Side
from treephrase.errors import ValidationError
from treephrase.parsing.external import USER_TREES
from treephrase.parsing.options import resolve_parser_file

MAIN_TEST = "test"
_MAX_CURVE_POINTS = 20
_MAX_EXTRA_CORPORA = 15
_MAX_TRAIN_SIZE = 10**10
_MAX_SOURCE_LIMIT = 10**8
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,63}")


def validate_name(name: str) -> None:
    """Reject a name of a system or test set that is not a portable file name.

    Args:
        name: The name.

    Raises:
        ValidationError: If it is empty or too long, or has other characters.
    """
    if not _NAME_PATTERN.fullmatch(name):
        raise ValidationError(f"invalid system or test set name {name!r}; use up to 64 letters, digits and - _ . +")


@dataclass(frozen=True, kw_only=True)
class CorpusSettings:
    """The corpus, its dev and test sets, and their preprocessing."""

    source: StrPath
    target: StrPath | None
    source_lang: str
    target_lang: str
    tokenized: bool
    dev: Sequence[StrPath] | None
    test: Sequence[StrPath] | None
    tests: Mapping[str, Sequence[StrPath]]
    dev_size: int | None
    test_size: int | None
    case: Case | None
    max_tokens: int
    train_sizes: Sequence[int]
    columns: Sequence[str]
    trust_input: bool
    extra_corpus: Sequence[Sequence[StrPath]]

    def __post_init__(self) -> None:
        validate_choice("case", self.case or "lower", CASES)
        if len(self.train_sizes) > _MAX_CURVE_POINTS:
            raise ValidationError(
                f"`train_sizes` must have at most {_MAX_CURVE_POINTS} values, got {len(self.train_sizes)}"
            )
        for size in self.train_sizes:
            validate_range("train_sizes", size, 1, _MAX_TRAIN_SIZE)
        if self.dev is not None and len(self.dev) != 2:
            raise ValidationError(f"`dev` must be a source file and one reference, got {self.dev!r}")
        if MAIN_TEST in self.tests:
            raise ValidationError(f"{MAIN_TEST!r} is the name of the main test set; use other names in `tests`")
        for name, files in [*self.tests.items(), (MAIN_TEST, self.test)]:
            validate_name(name)
            if files is not None and (isinstance(files, str) or len(files) < 2):
                raise ValidationError(f"the test set {name!r} needs a source file and at least one reference")
        self._validate_extra_corpora()

    def _validate_extra_corpora(self) -> None:
        if any(isinstance(files, str | PathLike) or len(files) not in (1, 2) for files in self.extra_corpus):
            raise ValidationError(
                "`extra_corpus` must be a list of corpora, each a list of a source and a target file, or of one file "
                f"with both sides; got {self.extra_corpus!r}"
            )
        if len(self.extra_corpus) > _MAX_EXTRA_CORPORA:
            raise ValidationError(
                f"`extra_corpus` must have at most {_MAX_EXTRA_CORPORA} corpora, got {len(self.extra_corpus)}"
            )
        seen = {(realpath(self.source), realpath(self.target or self.source))}
        for files in self.extra_corpus:
            paths = realpath(files[0]), realpath(files[-1])
            if paths in seen:
                raise ValidationError(f"`extra_corpus` repeats the corpus {files[0]}; give each corpus once")
            seen.add(paths)

    @property
    def languages(self) -> tuple[str, str]:
        """The source and target language codes without a region, as in file names."""
        return parse_language_code(self.source_lang), parse_language_code(self.target_lang)

    @property
    def canonical_languages(self) -> tuple[str, str]:
        """The canonical source and target language codes, which select parsers, token rules and metrics."""
        return resolve_language(self.source_lang), resolve_language(self.target_lang)

    @property
    def test_files(self) -> dict[str, Sequence[StrPath]]:
        """The source and reference files by test set, the main set first. A sampled set has no files."""
        has_main_test = self.test or self.test_size or not self.tests
        return ({MAIN_TEST: self.test or ()} if has_main_test else {}) | dict(self.tests)

    @property
    def smaller_sizes(self) -> list[int]:
        """The training sizes of the learning curve, except the largest, which is the experiment's own."""
        return sorted(set(self.train_sizes))[:-1]


@dataclass(frozen=True, kw_only=True)
class ParsingSettings:
    """The parser or the user-supplied trees of each side."""

    source_parser: StrPath | None
    target_parser: StrPath | None
    source_trees: StrPath | None
    target_trees: StrPath | None
    input_trees: Sequence[StrPath]

    def __post_init__(self) -> None:
        if self.input_trees and not self.source_trees:
            raise ValidationError("`input_trees` requires `source_trees`, the corpus' trees from the same parser")

    @property
    def trees(self) -> tuple[StrPath | None, StrPath | None]:
        """The user-supplied trees of the source and the target side."""
        return self.source_trees, self.target_trees

    @property
    def user_tree_files(self) -> list[StrPath]:
        """The files that are searched for trees of dev and test sentences. A sampled set is in `source_trees`."""
        return list(dict.fromkeys(filter(None, [self.source_trees, *self.input_trees]))) if self.input_trees else []

    def find_parser(self, side: Side, language: str) -> Path | None:
        """Return the parser file of one side, or None if it has no parser.

        Args:
            side: The source or the target side.
            language: The language of that side, whose bundled parser is the default.
        """
        source_parser = self.source_parser or (USER_TREES if self.input_trees else None)
        return resolve_parser_file((source_parser, self.target_parser)[side], language)


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The inputs of the phrase tables and the language model."""

    links: StrPath | None
    heuristic: Heuristic
    lex: StrPath | None
    lm: StrPath | None
    lm_text: StrPath | None
    source_text: Sequence[StrPath]
    source_limit: int | None
    baseline: StrPath | None

    def __post_init__(self) -> None:
        validate_choice("heuristic", self.heuristic, HEURISTICS)
        if self.source_limit is not None:
            validate_range("source_limit", self.source_limit, 1, _MAX_SOURCE_LIMIT)
        if self.lm and self.lm_text:
            raise ValidationError("give `lm` or `lm_text`, not both")
        if self.baseline and (self.lm or self.lm_text):
            raise ValidationError("a `baseline` model keeps its own language model; omit `lm` and `lm_text`")


@dataclass(frozen=True, kw_only=True)
class TuningSettings:
    """The tuning runs and the decoder."""

    moses: StrPath | None
    optimizer: Optimizer
    runs: int
    iterations: int
    pop_limit: int

    def __post_init__(self) -> None:
        validate_choice("optimizer", self.optimizer, OPTIMIZERS)
        validate_range("runs", self.runs, 1, MAX_RUNS)
        validate_range("iterations", self.iterations, 0, MAX_ITERATIONS)
        validate_range("pop_limit", self.pop_limit, 1, MAX_POP_LIMIT)

    @property
    def run_numbers(self) -> range:
        """The 1-based numbers of the tuning runs."""
        return range(1, self.runs + 1)
