"""Parallel corpora in tables: TSV, CSV, or ``source ||| target``."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from moses_integration.runtime.io import StrPath
from moses_integration.text.languages import is_language_code, parse_language_tag
from treephrase.corpus.columns import (
    Heading,
    ParallelLines,
    TableRow,
    find_columns,
    find_selected_columns,
    format_cells,
    parse_column_selection,
)
from treephrase.errors import ValidationError

_HEADER_SEARCH_ROWS = 10  # a title may precede the header
_SAMPLE_ROWS = 200
_CSV_DELIMITERS = "\t;,"  # ties go to the delimiter that is rarer in text
_DECLARED_DELIMITER_PATTERN = re.compile(r"sep=(.)")
_TRIPLE_BAR_PATTERN = re.compile(r" ?\|\|\| ?")
_QUOTED_CELL_PATTERN = re.compile(r'"(?:[^"]|"")*+"')
_TSV_CELL = r'(?:"(?:[^"\t]|"")*+"|[^"\t\n]*+)'
_WELL_QUOTED_TSV_PATTERN = re.compile(rf"(?:{_TSV_CELL}[\t\n])*+")
_TSV_CELL_PATTERN = re.compile(rf"({_TSV_CELL})[\t\n]")


def _split_rows(lines: list[str], path: StrPath) -> Iterator[TableRow]:
    """Split `lines` into rows of cells.

    Only the suffix of `path` identifies CSV, because any sentence may contain a comma. Other separators are detected.
    """
    if ".csv" in map(str.lower, Path(path).suffixes):
        return _split_csv_rows(lines, path)
    sample = lines[:_SAMPLE_ROWS]
    if sum("|||" in line for line in sample) > sum("\t" in line for line in sample):
        return map(TableRow._make, enumerate(map(_TRIPLE_BAR_PATTERN.split, lines), 1))
    if _has_spreadsheet_quoting(lines):
        return _split_quoted_rows(lines, "\t", path)
    return map(TableRow._make, enumerate(map(_split_unquoted_line, lines), 1))


def _split_unquoted_line(line: str) -> list[str]:
    """Split a TSV line. Quotation marks are literal, except around a cell in which they are doubled."""
    cells = line.split("\t")
    if '""' not in line:
        return cells
    return [
        cell[1:-1].replace('""', '"') if '""' in cell and _QUOTED_CELL_PATTERN.fullmatch(cell) else cell
        for cell in cells
    ]


def _has_spreadsheet_quoting(lines: list[str]) -> bool:
    """Return whether the quotation marks in the TSV `lines` are a spreadsheet's cell quoting, not direct speech.

    A spreadsheet quotes all text, or just the cells with a quotation mark, a line break or, in Excel, a comma.
    """
    if not any('"' in line for line in lines):
        return False
    text = "\n".join([*lines, ""])
    if not _WELL_QUOTED_TSV_PATTERN.fullmatch(text):
        return False
    cells = _TSV_CELL_PATTERN.findall(text)
    quoted = [cell[1:-1] for cell in cells if cell.startswith('"')]
    unquoted = [cell for cell in cells if not cell.startswith('"')]
    if any('""' in cell or "\n" in cell for cell in quoted):
        return True
    quotes_all_text = not any(character.isalpha() for cell in unquoted for character in cell)
    return quotes_all_text or (all("," in cell for cell in quoted) and not any("," in cell for cell in unquoted))


def _split_csv_rows(lines: list[str], path: StrPath) -> Iterator[TableRow]:
    """Split CSV at the delimiter that a ``sep=`` line declares, or else at the most consistent delimiter."""
    if lines and (declared := _DECLARED_DELIMITER_PATTERN.fullmatch(lines[0])):
        return islice(_split_quoted_rows(lines, declared[1], path), 1, None)
    delimiter = max(_CSV_DELIMITERS, key=lambda delimiter: _count_consistent_rows(lines, delimiter))
    return _split_quoted_rows(lines, delimiter, path)


def _count_consistent_rows(lines: list[str], delimiter: str) -> int:
    """Return how many of the first rows `delimiter` splits into the most common cell count above 1."""
    widths: Counter[int] = Counter()
    with suppress(ValueError):
        for row in islice(_split_quoted_rows(lines, delimiter, ""), _SAMPLE_ROWS):
            widths[len(row.cells)] += 1
    return max((count for width, count in widths.items() if width > 1), default=0)


def _split_quoted_rows(lines: list[str], delimiter: str, path: StrPath) -> Iterator[TableRow]:
    """Yield rows with the quoting of RFC 4180. A line break inside a cell becomes a space."""
    terminated_lines = (line.replace("\r", " ") + "\n" for line in lines)
    reader = csv.reader(terminated_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            yield TableRow(line_number, [cell.replace("\n", " ") for cell in cells])
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ValidationError(
            f"{path}, line {line_number}: invalid CSV row ({error}); a cell with a quotation mark must be "
            "quoted, and the mark doubled"
        ) from None


@dataclass(frozen=True)
class _TableLayout:
    """The columns and rows of a table that contain the corpus.

    Attributes:
        columns: The indices of the source column and the target column.
        skipped_row_count: The number of title and header rows.
        width: The number of columns, if known. A wider row has a stray separator, which may have shifted its cells.
    """

    columns: Sequence[int]
    skipped_row_count: int
    width: int | None


def read_table(lines: list[str], path: StrPath, languages: Sequence[str], columns: Sequence[str] = ()) -> ParallelLines:
    """Read both sides of a corpus from a table.

    Args:
        lines: The file's lines.
        path: The file's name, whose suffix identifies CSV.
        languages: The source and target language codes, with their subtags.
        columns: Two headings or numbers from 1. By default the header selects the columns.

    Returns:
        The source and target lines. A blank row is a pair of empty lines.

    Raises:
        ValidationError: The columns cannot be determined, or a row has the wrong number of cells.
    """
    rows = _split_rows(lines, path)
    first_rows = list(islice(rows, 2 * _HEADER_SEARCH_ROWS))
    layout = (
        _select_layout(first_rows, path, languages, columns) if columns else _detect_layout(first_rows, path, languages)
    )
    source_column, target_column = layout.columns
    min_width = max(layout.columns) + 1
    source = []
    target = []
    for row in chain(first_rows[layout.skipped_row_count :], rows):
        cells = row.cells
        if len(cells) < min_width:
            if row.width:
                raise ValidationError(_describe_short_row(row, path, min_width))
            cells = [""] * min_width
        elif layout.width and len(cells) > layout.width and row.width > layout.width:
            raise ValidationError(
                f"{path}, line {row.line_number}: expected {layout.width} columns, got {row.width}: "
                f"{format_cells(cells)}; remove the stray separator, or select two columns with `columns`"
            )
        source.append(cells[source_column])
        target.append(cells[target_column])
    return source, target


def _detect_layout(rows: list[TableRow], path: StrPath, languages: Sequence[str]) -> _TableLayout:
    """Return the columns that a header names, or else the only two."""
    for index, row in enumerate(rows[:_HEADER_SEARCH_ROWS]):
        if row.width < 2:
            continue  # a title or a blank row
        location = f"{path}, line {row.line_number}"
        headings = [Heading.parse(cell) for cell in row.cells]
        if row.width == 2 and _is_translated_language_name(*headings[:2]):
            break
        source, target = find_columns(row.cells, rows[index + 1 :], languages, location)
        if source is not None and target is not None:
            return _TableLayout((source, target), index + 1, len(row.cells))
        if row.width > 2:
            raise ValidationError(
                f"{location}: there are {row.width} columns, and no header names both {languages[0]} and "
                f"{languages[1]}: {format_cells(row.cells)}; select two, as in `columns`=1,2"
            )
        if _is_header_of_other_languages(headings[:2], languages):
            raise ValidationError(
                f"{location}: the columns are {format_cells(row.cells)}, not {languages[0]} and {languages[1]}; "
                "correct the languages, or pass `columns`=1,2"
            )
        named_column = source if target is None else target
        if named_column is not None and not headings[named_column].is_bare_code:
            return _TableLayout((0, 1) if source == 0 or target == 1 else (1, 0), index + 1, 2)
        break
    return _TableLayout((0, 1), 0, 2)


def _select_layout(
    rows: list[TableRow], path: StrPath, languages: Sequence[str], columns: Sequence[str]
) -> _TableLayout:
    """Return the columns that the user selected, below the header if there is one."""
    names = parse_column_selection(columns)
    for index, row in enumerate(rows[:_HEADER_SEARCH_ROWS]):
        if row.width < 2 or not (selected := find_selected_columns(row.cells, names)):
            continue
        headings = [Heading.parse(row.cells[column]) for column in selected if column < len(row.cells)]
        is_header = (
            not all(map(str.isdecimal, names))
            or any(heading.matches(languages) for heading in headings)
            or _is_header_of_other_languages(headings, languages)
        )
        return _TableLayout(selected, index + 1, len(row.cells)) if is_header else _TableLayout(selected, 0, None)
    first_row = next((f": {format_cells(row.cells)}" for row in rows if row.width > 1), "")
    raise ValidationError(f"{path} has no columns {' and '.join(map(str, columns))}{first_row}")


def _is_translated_language_name(first: Heading, second: Heading) -> bool:
    """Test for a glossary entry such as "Spanish", "español", which is data and not a header."""
    is_name = [heading.side is None and not is_language_code(heading.label) for heading in (first, second)]
    return all(is_name) and bool(first.tag) and first.tag == second.tag


def _is_header_of_other_languages(headings: Sequence[Heading], languages: Sequence[str]) -> bool:
    """Test for a header of two languages, given that it does not name both of `languages`."""
    if parse_language_tag(languages[0]) == parse_language_tag(languages[1]):
        return False
    are_words = any(heading.is_bare_code for heading in headings)
    is_plausible = not are_words or any(heading.matches(languages) for heading in headings)
    return is_plausible and all(
        heading.tag and (heading.is_major_language or heading.matches(languages)) for heading in headings
    )


def _describe_short_row(row: TableRow, path: StrPath, min_width: int) -> str:
    """Return the error message for a row with fewer than `min_width` cells."""
    message = (
        f"{path}, line {row.line_number}: expected {min_width} columns, got {len(row.cells)}: {format_cells(row.cells)}"
    )
    if len(row.cells) > 1:
        return message
    return (
        f"{message}. Tabs or ' ||| ' separate columns, or commas in a file named .csv. "
        "If the sides are in two files, give both"
    )
