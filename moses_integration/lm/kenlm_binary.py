"""KenLM compatibility: binary models, which need its Python module, and its restrictions on ARPA files.

Moses loads language models with KenLM, whose ARPA parser is stricter than `moses_integration.lm.arpa`. A file is
therefore validated against KenLM's rules before a moses.ini names it.
"""

import codecs
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moses_integration.lm.arpa import ArpaSection, is_kenlm_binary, read_ngram_counts, read_sections
from moses_integration.lm.automaton import load_language_model
from moses_integration.runtime.array_cache import load_or_build
from moses_integration.runtime.hashing import MISSING, build_index, find_rows, hash_spans
from moses_integration.runtime.io import StrPath, iter_lines, open_input
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus
from moses_integration.text.escapes import split_tokens

_SUPPORTED_ORDERS = range(2, 7)  # Moses is compiled with a maximum order of 6 by default
_SLOTS_PER_NGRAM = 1.5  # in KenLM's probing hash tables
_TAB, _NEWLINE = b"\t\n"
_HEADER_BYTES = 1 << 16
_COUNT_LINE_PATTERN = re.compile(r"ngram \s*\d+=\s*\d+\s*")
_ERROR_PREFIX = "Moses would not load this language model"


def load_kenlm(path: StrPath) -> Any:
    """Load a language model with KenLM's Python module.

    Args:
        path: A binary or ARPA model.

    Returns:
        The `kenlm.Model`.

    Raises:
        ValidationError: The module is not installed, or cannot load the file.
    """
    try:
        import kenlm
    except ImportError:
        raise ValidationError(
            f"{path} is a KenLM binary model, and the module kenlm is not installed; use the ARPA file instead, or run "
            "install_kenlm.py, which is installed beside the treephrase command and needs a C++ compiler"
        ) from None
    config = kenlm.Config()
    config.show_progress = False
    config.arpa_complain = kenlm.ARPALoadComplain.NONE
    try:
        return kenlm.Model(os.fspath(path), config)
    except OSError as error:
        raise ValidationError(f"{path}: KenLM cannot load this language model: {error.__cause__ or error}") from None


def read_validated_order(path: StrPath) -> int:
    """Validate a language model that a moses.ini is going to name, and return its order.

    Args:
        path: A binary or ARPA model.

    Returns:
        The highest n-gram order.

    Raises:
        ValidationError: Moses would not load the model.
    """
    if is_kenlm_binary(path):
        return load_kenlm(path).order
    validate_arpa_for_moses(Path(path))
    return len(read_ngram_counts(path))


def score_with_kenlm(path: StrPath, text: Corpus) -> tuple[float, float, int]:
    """Score a text with KenLM's Python module.

    Args:
        path: A binary or ARPA model.
        text: The sentences to score.

    Returns:
        The total log10 probability, the contribution of unknown words to it, and the number of unknown tokens.

    Raises:
        ValidationError: See `load_kenlm`.
    """
    model = load_kenlm(path)
    # KenLM cannot list its vocabulary, so probe it for Moses' escapes.
    is_escaped = "&apos;" in model or "&quot;" in model or not ("'" in model or '"' in model)
    lines = text.format_lines(is_escaped).to_strings()
    scores = [score for line in lines for score in _score_words(model, split_tokens(line))]
    oov_scores = [score.log_prob for score in scores if score.oov]
    return sum(score.log_prob for score in scores), sum(oov_scores), len(oov_scores)


def _score_words(model: Any, words: list[str]) -> Iterator[Any]:
    """Yield KenLM's result for each word and ``</s>``. Its `full_scores` would split a word at a form feed."""
    from kenlm import State

    state = State()
    next_state = State()
    model.BeginSentenceWrite(state)
    for word in [*words, "</s>"]:
        yield model.BaseFullScore(state, word, next_state)
        state, next_state = next_state, state


class _LoadsInMoses(NamedTuple):
    """An array cache entry that records a successful validation, so that a large file is validated once.

    The class and field names are in the cache's file names. `sizes` is the n-gram count of each order.
    """

    sizes: np.ndarray


def validate_arpa_for_moses(path: Path) -> None:
    """Reject an ARPA file that KenLM, and therefore Moses, would reject.

    Args:
        path: The file.

    Raises:
        ValidationError: The file is malformed, or its order, layout or pruning is one that KenLM does not accept.
    """

    def validate_file() -> _LoadsInMoses:
        ngram_counts = read_ngram_counts(path)
        order = len(ngram_counts)
        if order not in _SUPPORTED_ORDERS:
            raise ValidationError(
                f"{path}: {_ERROR_PREFIX}: its order is {order}, and must be from 2 to {_SUPPORTED_ORDERS[-1]}"
            )
        _validate_header(path, order)
        load_language_model(path)
        suffixes = _PrunedSuffixes(ngram_counts)
        for section in read_sections(path, ngram_counts, strict=True):
            if section.order > order:
                section.reject_lines(path, section.field_counts > 0, f"{_ERROR_PREFIX}: nothing may follow \\end\\")
            else:
                _validate_separators(section, path)
                suffixes.add_section(section)
        suffixes.validate_capacity(path)
        return _LoadsInMoses(np.array(ngram_counts))

    load_or_build(_LoadsInMoses, validate_file, [path])


def _validate_header(path: Path, order: int) -> None:
    """Validate the encoding, the line ends and the count lines of the ARPA file `path`, which has this `order`."""
    with open_input(path) as stream:
        header = stream.read(_HEADER_BYTES)
    if header.startswith(codecs.BOM_UTF8) or b"\r\n" in header:
        raise ValidationError(f"{path}: {_ERROR_PREFIX}: save it with LF line ends and no byte-order mark")
    lines = enumerate(iter_lines(path), 1)
    line_number, line = next(
        (line_number, line) for line_number, line in lines if line.strip() and not line.startswith("#")
    )
    if line != "\\data\\":
        raise ValidationError(
            f"{path}, line {line_number}: {_ERROR_PREFIX}: only lines that begin with # may come before \\data\\"
        )
    for n, (line_number, line) in enumerate(islice(lines, order + 1), 1):
        if n <= order and not _COUNT_LINE_PATTERN.fullmatch(line):
            raise ValidationError(f"{path}, line {line_number}: {_ERROR_PREFIX}: expected 'ngram {n}=' and a count")
        if n > order and line.strip():
            raise ValidationError(f"{path}, line {line_number}: {_ERROR_PREFIX}: expected an empty line")


def _validate_separators(section: ArpaSection, path: Path) -> None:
    """Reject spaces where KenLM needs a tab, and trailing white space. Errors name `path`."""

    def get_byte_after(field_index: np.ndarray | int) -> np.ndarray:
        return section.tokens.data[section.tokens.ends[section.first_tokens + field_index]]

    has_backoff = section.field_counts > section.order + 1
    lacks_tab = has_backoff & (get_byte_after(section.order) != _TAB)
    if section.order == 1:
        lacks_tab |= get_byte_after(0) != _TAB
    section.reject_lines(
        path, lacks_tab, f"{_ERROR_PREFIX}: tabs must separate the log probability, the words and the back-off"
    )
    has_trailing_space = get_byte_after(section.field_counts - 1) != _NEWLINE
    section.reject_lines(path, has_trailing_space, f"{_ERROR_PREFIX}: the line ends in white space")


class _PrunedSuffixes:
    """The n-grams that were pruned although they are suffixes of listed n-grams.

    KenLM inserts them into the empty slots of its hash tables, and fails if there are too few.

    Args:
        ngram_counts: The declared n-gram count of each order.
    """

    def __init__(self, ngram_counts: list[int]) -> None:
        self._ngram_counts = ngram_counts
        middle_orders = range(2, len(ngram_counts))
        self._listed_hashes = {order: [np.empty(0, np.uint64)] for order in middle_orders}
        self._missing_hashes = {order: [np.empty(0, np.uint64)] for order in middle_orders}
        self._indexes: dict[int, np.ndarray] = {}

    def add_section(self, section: ArpaSection) -> None:
        """Record the n-grams of `section` and their missing suffixes. All lower orders must have been added."""
        token_hashes = section.tokens.compute_hashes()
        ends = section.first_tokens + 1 + section.order
        if section.order in self._listed_hashes:
            self._listed_hashes[section.order].append(hash_spans(token_hashes, ends - section.order, ends))
        for order in range(section.order - 1, 1, -1):
            if order not in self._indexes:
                self._indexes[order] = build_index(np.concatenate(self._listed_hashes.pop(order)))
            suffix_hashes = hash_spans(token_hashes, ends - order, ends)
            is_missing = find_rows(self._indexes[order], suffix_hashes) == MISSING
            self._missing_hashes[order].append(suffix_hashes[is_missing])
            ends = ends[is_missing]  # the suffixes of a listed suffix are already recorded

    def validate_capacity(self, path: Path) -> None:
        """Raise `ValidationError` for `path` if the missing suffixes of an order overflow KenLM's hash table."""
        for order, missing_hashes in self._missing_hashes.items():
            n_listed = self._ngram_counts[order - 1]
            n_missing = len(np.unique(np.concatenate(missing_hashes)))
            if n_missing and n_listed + n_missing >= int(_SLOTS_PER_NGRAM * n_listed):
                raise ValidationError(
                    f"{path}: {_ERROR_PREFIX}: {n_missing:,} {order}-grams were pruned although they are suffixes of "
                    "longer n-grams; binarise it with KenLM's 'build_binary trie'"
                )
