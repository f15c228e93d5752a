"""Reading a parallel corpus from two files, or from one file in any format that holds both sides."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

lazy import numpy as np

from moses_integration.runtime.io import StrPath, read_lines
from treephrase.corpus.columns import ParallelLines
from treephrase.corpus.json_lines import is_json_lines, read_json_lines
from treephrase.corpus.tabular import read_table
from treephrase.corpus.tmx import read_tmx
from treephrase.corpus.wmt import SegmentRole, pair_segments, parse_text_variant
from treephrase.defaults import Side
from treephrase.errors import ValidationError
lazy from moses_integration.runtime.string_array import StringArray
lazy from moses_integration.text.corpus import Corpus

type _Tokens = Sequence[Corpus]  # an alias is evaluated lazily, so `dataclass` does not import numba


@dataclass(frozen=True)
class ParallelText:
    """A parallel corpus as it was read.

    Attributes:
        sides: The source lines and the target lines.
        names: The file that each side came from.
        tokens: The tokens of each side, once it has been tokenised.
    """

    sides: ParallelLines
    names: tuple[StrPath, StrPath]
    tokens: _Tokens = ()

    def __len__(self) -> int:
        """Return the number of sentence pairs."""
        return len(self.sides[Side.SOURCE])

    @cached_property
    def normalized_hashes(self) -> list[np.ndarray]:
        """`Corpus.hash_normalized` of each side. It does not depend on the tokens, but is faster with them."""
        sides = self.tokens or [Corpus.from_columns([StringArray.from_strings(lines)]) for lines in self.sides]
        return [side.hash_normalized() for side in sides]


def read_parallel_text(
    source: StrPath, target: StrPath | None, languages: Sequence[str], columns: Sequence[str] = ()
) -> ParallelText:
    """Read a parallel corpus.

    Args:
        source: The source side, or a file with both sides: TMX, JSON Lines, WMT's XML or a table.
        target: The target side, or None. JSON Lines and WMT's XML may also be given as both `source` and `target`.
        languages: The source and target language codes, whose subtags select among a file's varieties.
        columns: Two columns of a table, by heading or by number from 1, or two fields of JSON records.

    Returns:
        The lines of both sides.

    Raises:
        ValidationError: A file is malformed, or its sides cannot be determined or differ in length.
    """
    is_tmx = ".tmx" in map(str.lower, Path(source).suffixes)
    if columns and (target or is_tmx):
        raise ValidationError(f"`columns` selects only from one table that holds both sides, which {source} is not")
    if target:
        sides = _read_two_files(source, target, languages)
    elif is_tmx:
        sides = read_tmx(source, languages)
    else:
        sides = _read_one_file(source, languages, columns)
    return ParallelText(sides, (source, target or source))


def _read_two_files(source: StrPath, target: StrPath, languages: Sequence[str]) -> ParallelLines:
    """Read each side from its own file, or both from one file that is named twice."""
    source_lines = read_lines(source)
    target_lines = read_lines(target)
    for lines, path in ((source_lines, source), (target_lines, target)):
        if is_json_lines(lines, path):
            if source_lines != target_lines:
                raise ValidationError(f"{path} is JSON Lines, which must hold both sides; give one file for both")
            return read_json_lines(lines, path, languages)
    source_text, target_text = pair_segments(
        parse_text_variant(source_lines, source, "source"), parse_text_variant(target_lines, target, "reference")
    )
    return source_text.lines, target_text.lines


def _read_one_file(path: StrPath, languages: Sequence[str], columns: Sequence[str]) -> ParallelLines:
    """Read both sides from JSON Lines, WMT's XML or a table."""
    lines = read_lines(path)
    if is_json_lines(lines, path):
        return read_json_lines(lines, path, languages, columns)
    source = parse_text_variant(lines, path, "source")
    if source.ids is None:
        return read_table(lines, path, languages, columns)
    reference = parse_text_variant(lines, path, "reference")
    if reference == source:
        raise ValidationError(f"{path} holds one side of a test set; give the other side's file too")
    source, reference = pair_segments(source, reference)
    return source.lines, reference.lines


def read_segments(path: StrPath, role: SegmentRole) -> list[str]:
    """Read one side of a test set.

    Args:
        path: Plain text, or a test set in one of WMT's formats.
        role: Which segments to read from a test set.

    Returns:
        One line for each segment.

    Raises:
        ValidationError: See `parse_text_variant`.
    """
    return parse_text_variant(read_lines(path), path, role).lines
