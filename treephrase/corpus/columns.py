"""Selection of the source and target column of a table or of JSON records, by their headings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moses_integration.text.languages import (
    find_matching_tags,
    has_two_letter_code,
    is_language_code,
    parse_language_code,
    parse_language_tag,
    resolve_language,
)
from treephrase.defaults import Side
from treephrase.errors import ValidationError

type ParallelLines = tuple[list[str], list[str]]
"""The source lines and the target lines."""

_SIDE_BY_ROLE = {
    **dict.fromkeys(["source", "src", "original"], Side.SOURCE),
    **dict.fromkeys(["target", "tgt", "trg", "translation", "reference"], Side.TARGET),
}
_ROLE = "|".join(_SIDE_BY_ROLE)
_ROLE_PATTERNS = (
    re.compile(rf"(?P<role>{_ROLE})(?:[-_.: ]*[(\[](?P<label>.+)[)\]]|[-_.: ]+(?P<plain_label>.+))?"),
    re.compile(rf"(?P<label>.+?)[-_.: ]+[(\[]?(?P<role>{_ROLE})[)\]]?"),
)
_FILLER = "(?:text|sentence|segment|string)s?"
_FILLER_PATTERN = re.compile(rf"[-_. ]*{_FILLER}$|^{_FILLER}[-_. ]+")
_TAG_PATTERN = re.compile(r"[a-z]{2,3}(-([a-z]{2}|\d{3}|[a-z]{4}))*")
_MAX_HEADING_LENGTH = 50
_IDENTIFIER_HEADINGS = ("id", "no")  # also the codes of Indonesian and Norwegian
_IDENTIFIER_PATTERN = re.compile(r"\S*(\d|\w[_.:/]\w)\S*")
_MAX_SHOWN_CELLS = 8
_MAX_SHOWN_CHARACTERS = 20


class TableRow(NamedTuple):
    """A row of a table.

    Attributes:
        line_number: The number of its first line in the file, from 1.
        cells: The text of each cell.
    """

    line_number: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells up to the last that is not blank."""
        return max((count for count, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


@dataclass(frozen=True)
class Heading:
    """The role and the language that a column heading names.

    Attributes:
        side: The side of the corpus, if the heading has a role such as ``source`` or ``translation``.
        label: The substring that names a language, in lower case.
        tag: The canonical tag for `label`.
    """

    side: Side | None = None
    label: str = ""
    tag: str = ""

    @classmethod
    def parse(cls, cell: str) -> Heading:
        """Parse a cell such as ``eng_Latn``, ``Source text`` or ``Target (Spanish)``.

        Args:
            cell: A cell of a row that may be the header.

        Returns:
            The heading, which is empty if `cell` names neither a role nor a language.
        """
        if len(cell) > _MAX_HEADING_LENGTH:
            return cls()
        label = _FILLER_PATTERN.sub("", " ".join(cell.lower().split()).rstrip(":*"))
        side = None
        if match := _ROLE_PATTERNS[0].fullmatch(label) or _ROLE_PATTERNS[1].fullmatch(label):
            label = match["label"] or match.groupdict().get("plain_label") or ""
            side = _SIDE_BY_ROLE[match["role"]]
            if not label:
                return cls(side)
        tag = parse_language_tag(label)
        return cls(side, label, tag) if tag and _TAG_PATTERN.fullmatch(tag) else cls()

    @property
    def is_bare_code(self) -> bool:
        """Whether the heading is a code such as ``en`` or ``fin``, which may also be a word of a glossary."""
        return self.side is None and self.label.isalpha() and is_language_code(self.label)

    @property
    def is_major_language(self) -> bool:
        """Whether the heading names a language of ISO 639-1, other than by a withdrawn code such as ``in``."""
        is_withdrawn = self.is_bare_code and len(self.label) == 2 and self.label != self.tag
        return has_two_letter_code(self.tag) and not is_withdrawn

    def matches(self, languages: Sequence[str]) -> bool:
        """Test whether the heading names a side of the corpus.

        Args:
            languages: The source and target language codes.

        Returns:
            Whether the heading has a role or one of `languages`.
        """
        return self.side is not None or self.tag.partition("-")[0] in map(resolve_language, languages)


def find_columns(
    header: Sequence[str], rows: Sequence[TableRow], languages: Sequence[str], location: str
) -> list[int | None]:
    """Find the column of each side, by its language or else by its role.

    Args:
        header: The cells of a row that may be the header.
        rows: The first rows below `header`, which show whether a column ``id`` or ``no`` has identifiers or text.
        languages: The source and target language codes, with their subtags.
        location: The file and line of `header`, for error messages.

    Returns:
        The index of the source column and of the target column, each None if `header` does not name it.

    Raises:
        ValidationError: Several columns match one side, or its only match contains identifiers.
    """
    headings = dict(enumerate(map(Heading.parse, header)))
    values = {
        index: [cell for row in rows if index < len(row.cells) and (cell := row.cells[index].strip())]
        for index, heading in headings.items()
        if heading.label in _IDENTIFIER_HEADINGS
    }
    identifier_headings = [headings.pop(index) for index, cells in values.items() if _are_identifiers(cells)]
    expected = [parse_language_tag(language) or parse_language_code(language) for language in languages]
    available = dict.fromkeys(heading.tag for heading in headings.values())
    columns: list[int | None] = []
    for side, language in enumerate(languages):
        tags = find_matching_tags(expected[side], available, expected[1 - side])
        by_language = [index for index, heading in headings.items() if heading.tag in tags]
        by_role = [index for index, heading in headings.items() if heading.side == side and not heading.tag]
        matches = [index for index in by_language if headings[index].side == side] or by_language or by_role
        if by_language and all(index in values and not any(" " in cell for cell in values[index]) for index in matches):
            matches = matches + by_role  # single words could be keys as well as terms
        if len(matches) > 1 and expected[Side.SOURCE] != expected[Side.TARGET]:
            names = " or ".join(repr(header[index]) for index in matches)
            raise ValidationError(f"{location}: {language} could be the column {names}; select two with `columns`")
        if not matches and any(heading.tag == resolve_language(language) for heading in identifier_headings):
            raise ValidationError(
                f"{location}: the column {resolve_language(language)!r} contains identifiers, not text in {language}; "
                "select two columns with `columns`"
            )
        columns.append(matches[0] if matches else None)
    return [columns[Side.SOURCE], None] if columns[Side.SOURCE] == columns[Side.TARGET] else columns


def _are_identifiers(cells: Sequence[str]) -> bool:
    """Test whether most `cells` are numbers or keys such as ``menu.open``."""
    return 2 * sum(bool(_IDENTIFIER_PATTERN.fullmatch(cell)) for cell in cells) > len(cells)


def parse_column_selection(columns: Sequence[str]) -> list[str]:
    """Normalise the user's selection of columns.

    Args:
        columns: Two headings, or numbers from 1.

    Returns:
        Both as lower-case strings.

    Raises:
        ValidationError: `columns` are not two different columns.
    """
    names = [str(column).strip().lower() for column in columns]
    if len(names) != 2 or names[0] == names[1] or any(name.isdecimal() and not int(name) for name in names):
        raise ValidationError(
            f"`columns` must be two different columns, by heading or by number from 1, got {','.join(names)}"
        )
    return names


def find_selected_columns(header: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Find the columns that the user selected.

    Args:
        header: The cells of a row that may be the header.
        names: The result of `parse_column_selection`.

    Returns:
        The index of each column, or None if `header` lacks one of the headings.
    """
    headings = [cell.strip().lower() for cell in header]
    if not all(name.isdecimal() or name in headings for name in names):
        return None
    return [int(name) - 1 if name.isdecimal() else headings.index(name) for name in names]


def format_cells(cells: Sequence[str]) -> str:
    """Format the start of a row for an error message.

    Args:
        cells: The row's cells.

    Returns:
        The first cells, truncated and quoted.
    """
    limit = _MAX_SHOWN_CHARACTERS
    return ", ".join(repr(cell if len(cell) <= limit else f"{cell[:limit]}…") for cell in cells[:_MAX_SHOWN_CELLS])
