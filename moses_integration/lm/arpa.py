r"""Reading and writing language models in ARPA format.

An ARPA file has a ``\data\`` header that declares the n-gram count of each order, one ``\N-grams:`` section for each
order, and a closing ``\end\``. An n-gram's line has its log10 probability, its words and an optional log10 back-off
weight. Words are Moses-escaped in the file and unescaped in memory.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from moses_integration.lm.kneser_ney import SPECIAL_TOKENS, KneserNeyModel
from moses_integration.runtime.executor import Workers
from moses_integration.runtime.float_format import format_numbers, parse_numbers
from moses_integration.runtime.io import StrPath, iter_lines, open_input, read_blocks
from moses_integration.runtime.jit import make_slices
from moses_integration.runtime.string_array import StringArray, format_phrases, join_lines
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import WordIds
from moses_integration.text.escapes import escape, unescape

SPECIAL_WORDS = tuple(f" {token}" for token in SPECIAL_TOKENS)
"""`SPECIAL_TOKENS` in a vocabulary of unescaped words. The leading space distinguishes them from a literal ``<s>``."""

_SIGNIFICANT_DIGITS = 7
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_LINES_PER_BLOCK = 50_000
_KENLM_MAGIC = b"mmap lm "
_HEADER_BYTES = 256
_IRSTLM_FORMATS = {b"iARPA": "intermediate iARPA", b"qARPA": "quantised qARPA", b"blmt": "binary", b"Qblmt": "binary"}
_COUNT_LINE_PATTERN = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)")


def format_arpa(words: Sequence[str], model: KneserNeyModel, workers: Workers) -> Iterator[bytes]:
    """Serialise an estimated model. Each order lists its n-grams by their first occurrence in the training text.

    Args:
        words: The unescaped vocabulary of the training corpus.
        model: The estimated model.
        workers: Format the partitions in parallel.

    Yields:
        Consecutive blocks of the ARPA file.
    """
    format_partition = partial(
        _format_partition, StringArray.from_strings([*SPECIAL_TOKENS, *map(escape, words)]), model
    )
    counts = list(enumerate(model.ngram_counts, 1))
    yield "".join(["\\data\\\n", *(f"ngram {order}={count}\n" for order, count in counts)]).encode()
    jobs = [(order, partition) for order, _ in counts for partition in range(model.n_partitions)]
    for blocks in workers.map(format_partition, jobs):
        yield from blocks
    yield b"\n\\end\\\n"


def _format_partition(vocabulary: StringArray, model: KneserNeyModel, job: tuple[int, int]) -> list[bytes]:
    """Return the lines of one (order, partition) in blocks. The first partition includes the section heading."""
    order, partition = job
    ids, ends, probabilities, backoffs = model.read_ngrams(order, partition)
    blocks = [] if partition else [f"\n\\{order}-grams:\n".encode()]
    for rows in make_slices(len(ends), _LINES_PER_BLOCK):
        phrases = format_phrases(vocabulary, ids, ends[rows] + 1 - order, ends[rows] + 1)
        fields: list[StringArray | bytes] = [b"\t", phrases]
        if order < len(model.ngram_counts):
            fields += [b"\t", format_numbers(backoffs[rows, None], _SIGNIFICANT_DIGITS)]
        blocks.append(join_lines(format_numbers(probabilities[rows, None], _SIGNIFICANT_DIGITS), *fields))
    return blocks


@dataclass(frozen=True)
class NGrams:
    """A block of parsed n-grams of one order.

    Attributes:
        line_numbers: The line number of each n-gram, from 1: [n-grams].
        ids: Word IDs: [n-grams, order].
        probabilities: Log10 probabilities: [n-grams].
        backoffs: Log10 back-off weights, 0 where the file has none: [n-grams].
    """

    line_numbers: np.ndarray
    ids: np.ndarray
    probabilities: np.ndarray
    backoffs: np.ndarray


def is_kenlm_binary(path: StrPath) -> bool:
    """Return whether the language model file `path` is in KenLM's binary format."""
    with open_input(path) as stream:
        return stream.read(len(_KENLM_MAGIC)) == _KENLM_MAGIC


def detect_irstlm_format(path: StrPath) -> str | None:
    """Detect IRSTLM's own formats by the file's first token, as IRSTLM does.

    Two of them have ARPA's layout and other values: iARPA holds probabilities before interpolation with the lower
    orders, and qARPA holds codebook indices.

    Args:
        path: A language model file, which may be compressed.

    Returns:
        The name of the format, or None for any other file.
    """
    with open_input(path) as stream:
        header = stream.read(_HEADER_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    return next((name for magic, name in _IRSTLM_FORMATS.items() if header.startswith(magic)), None)


def validate_not_irstlm(path: StrPath) -> None:
    """Reject a language model in one of IRSTLM's own formats.

    Args:
        path: A language model file.

    Raises:
        ValidationError: The file is iARPA, qARPA or an IRSTLM binary.
    """
    if format_name := detect_irstlm_format(path):
        raise ValidationError(
            f"{path} is in IRSTLM's {format_name} format, not ARPA; convert the unquantised model with "
            "IRSTLM's 'compile-lm --text=yes MODEL OUTPUT.arpa'"
        )


def read_ngram_counts(path: StrPath) -> list[int]:
    """Read the header of an ARPA file.

    Args:
        path: The file.

    Returns:
        The number of n-grams that it declares for each order, starting with the unigrams.

    Raises:
        ValidationError: The file is not in ARPA format.
    """
    validate_not_irstlm(path)
    counts: list[int] = []
    for line in map(str.strip, iter_lines(path)):
        if (match := _COUNT_LINE_PATTERN.fullmatch(line)) and int(match[1]) == len(counts) + 1:
            counts.append(int(match[2]))
        elif counts and line:
            return counts
    raise ValidationError(f"{path} is not an ARPA language model: it has no 'ngram 1=' line followed by n-grams")


class ArpaSection:
    """A block of consecutive lines from the section of one order, split at white space. Blank lines are omitted.

    Attributes:
        order: The n-gram order of the section.
        tokens: The tokens of all lines.
        line_numbers: The line number of each line: [lines].
        first_tokens: The index in `tokens` of each line's first token: [lines].
        field_counts: The number of tokens of each line: [lines].
    """

    def __init__(self, order: int, first_line_number: int, lines: StringArray) -> None:
        """Split `lines` from the section of this `order`. `first_line_number` is that of ``lines[0]``, from 1."""
        self.order = order
        self.tokens, offsets = lines.split_tokens()
        token_counts = np.diff(offsets)
        non_blank = np.flatnonzero(token_counts)
        self.line_numbers = first_line_number + non_blank
        self.first_tokens = offsets[non_blank]
        self.field_counts = token_counts[non_blank]

    def reject_lines(self, path: StrPath, is_invalid: np.ndarray, reason: str) -> None:
        """Raise an error for the first invalid line, if there is one.

        Args:
            path: The file, for the error message.
            is_invalid: A boolean mask: [lines].
            reason: The error message after the file and the line number.

        Raises:
            ValidationError: Any element of `is_invalid` is true.
        """
        if is_invalid.any():
            raise ValidationError(f"{path}, line {self.line_numbers[is_invalid.argmax()]}: {reason}")


def read_sections(path: StrPath, ngram_counts: Sequence[int], strict: bool = False) -> Iterator[ArpaSection]:
    r"""Read the lines between the section headings, and validate their number.

    Args:
        path: An ARPA file.
        ngram_counts: The result of `read_ngram_counts`.
        strict: Whether to reject white space after a heading, as KenLM does.

    Yields:
        Blocks of lines. Those after the closing ``\end\`` have the order ``len(ngram_counts) + 1``.

    Raises:
        ValidationError: A heading is missing or unexpected, or a section differs from its declared count.
    """
    order = n_remaining = 0
    for first_line_number, block in read_blocks(path):
        lines = StringArray.from_lines(block)
        heading_indices = np.flatnonzero(lines.data[lines.starts] == ord("\\")).tolist()
        for heading_index, end in pairwise([-1, *heading_indices, len(lines)]):
            start = heading_index + 1
            heading = lines[heading_index:start].to_strings()[0] if heading_index >= 0 else ""
            heading = heading if strict else heading.rstrip()
            if order > len(ngram_counts):
                start = max(heading_index, 0)
            elif heading_index >= 0 and (order or heading != "\\data\\"):
                next_heading = f"\\{order + 1}-grams:" if order < len(ngram_counts) else "\\end\\"
                if n_remaining or heading != next_heading:
                    expected = f"{n_remaining:,} more {order}-grams" if n_remaining else next_heading
                    raise ValidationError(f"{path}, line {first_line_number + heading_index}: expected {expected}")
                n_remaining = ngram_counts[order] if order < len(ngram_counts) else 0
                order += 1
            if order:
                section = ArpaSection(order, first_line_number + start, lines[start:end])
                if order <= len(ngram_counts) and len(section.line_numbers) > n_remaining:
                    raise ValidationError(
                        f"{path}, line {section.line_numbers[n_remaining]}: more {order}-grams than declared"
                    )
                n_remaining -= len(section.line_numbers)
                yield section
    if order <= len(ngram_counts):
        raise ValidationError(f"{path} is truncated: it lacks the closing \\end\\")


def read_ngrams(path: StrPath, word_ids: WordIds) -> Iterator[NGrams]:
    """Parse and validate the n-grams of an ARPA file. Any white space may separate the fields.

    Args:
        path: The file.
        word_ids: The vocabulary, to which the unigrams are added.

    Yields:
        Blocks of n-grams, from the lowest order to the highest.

    Raises:
        ValidationError: The file is malformed, or has values that KenLM rejects too.
    """
    ngram_counts = read_ngram_counts(path)
    missing_tokens = {word_ids[f" {token}"]: token for token in ("<s>", "</s>")}
    for section in read_sections(path, ngram_counts):
        if section.order > 1 and missing_tokens:
            raise ValidationError(
                f"{path} lacks {' and '.join(missing_tokens.values())}; scoring a sentence needs both boundary tokens"
            )
        if section.order > len(ngram_counts):
            return
        n_words = len(word_ids)
        ngrams = _parse_section(section, word_ids, path)
        if section.order == 1:
            missing_tokens = {word_id: token for word_id, token in missing_tokens.items() if word_id not in ngrams.ids}
        elif len(word_ids) > n_words:
            section.reject_lines(path, ngrams.ids.max(axis=1) >= n_words, "one of these words is not among the 1-grams")
        section.reject_lines(path, ngrams.probabilities > 0, "a log probability cannot be above 0")
        section.reject_lines(path, np.abs(ngrams.backoffs) > _MAX_FLOAT32, "a back-off must be finite")
        if section.order == len(ngram_counts) > 1:
            section.reject_lines(path, ngrams.backoffs != 0, "an n-gram of the highest order cannot have a back-off")
        yield ngrams


def _parse_word(token: str) -> str:
    """Return the vocabulary entry for a token of the file: one of `SPECIAL_WORDS`, or the unescaped word."""
    return f" {token.lower()}" if token in (*SPECIAL_TOKENS, "<UNK>") else unescape(token)


def _parse_section(section: ArpaSection, word_ids: WordIds, path: StrPath) -> NGrams:
    """Parse the lines of `section`, and add their words to `word_ids`. Errors name `path`."""
    order = section.order
    tokens = section.tokens
    first_tokens = section.first_tokens
    has_backoff = section.field_counts == order + 2
    probabilities = parse_numbers(tokens[first_tokens])
    backoffs = np.zeros(len(first_tokens))
    backoffs[has_backoff] = parse_numbers(tokens[first_tokens[has_backoff] + order + 1])
    is_invalid = ~(has_backoff | (section.field_counts == order + 1)) | np.isnan(probabilities + backoffs)
    section.reject_lines(path, is_invalid, f"expected a log probability, {order} words and an optional back-off")
    ids = word_ids.encode_tokens(tokens[(first_tokens[:, None] + 1 + np.arange(order)).ravel()], _parse_word)
    return NGrams(section.line_numbers, ids.reshape(-1, order), probabilities, backoffs)
