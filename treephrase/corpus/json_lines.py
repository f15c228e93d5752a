"""Parallel corpora in JSON Lines, as the Hugging Face `datasets` library writes them.

The sides are fields of each record, or of its ``translation`` object. They are selected like the columns of a table.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import msgspec

from moses_integration.runtime.io import StrPath
from treephrase.corpus.columns import (
    ParallelLines,
    TableRow,
    find_columns,
    find_selected_columns,
    format_cells,
    parse_column_selection,
)
from treephrase.errors import ValidationError

_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
_TRANSLATION_FIELDS = ("translation", "translations")
_SAMPLE_SIZE = 20
_LINE_BREAKS_TO_SPACES = str.maketrans("\r\n", "  ")

type _Fields = dict[str, object]


def is_json_lines(lines: Sequence[str], path: StrPath) -> bool:
    """Test whether a file contains JSON records.

    Args:
        lines: The file's lines.
        path: The file's name.

    Returns:
        Whether its first lines are JSON objects. With a JSON suffix, one line that starts like JSON is enough.
    """
    first_lines = list(islice(filter(None, map(str.strip, lines)), _SAMPLE_SIZE))
    if not first_lines:
        return False
    if not _SUFFIXES.isdisjoint(map(str.lower, Path(path).suffixes)):
        return any(line.startswith(("{", "[")) for line in first_lines)
    try:
        return all(msgspec.json.decode(line, type=dict) for line in first_lines)
    except msgspec.DecodeError:
        return False


def read_json_lines(
    lines: Sequence[str], path: StrPath, languages: Sequence[str], columns: Sequence[str] = ()
) -> ParallelLines:
    """Read both sides of a corpus from JSON Lines, or from one JSON array of the same records.

    Args:
        lines: The file's lines. Blank lines are skipped.
        path: The file's name, for error messages.
        languages: The source and target language codes, with their subtags.
        columns: The names of two fields, if the fields are not named by language or role.

    Returns:
        The source and target lines. A missing or null field is an empty line, and a line break is a space.

    Raises:
        ValidationError: A record is malformed, or the fields of the two sides cannot be determined.
    """
    unit = "record" if next(filter(None, map(str.strip, lines)), "").startswith("[") else "line"
    records = _decode_array(lines, path) if unit == "record" else _decode_lines(lines, path)
    fields_by_position = {position: _flatten_record(record) for position, record in records}
    names = _select_fields(list(fields_by_position.values()), path, languages, columns)
    sides: ParallelLines = [], []
    for position, fields in fields_by_position.items():
        for name, side in zip(names, sides, strict=True):
            value = fields.get(name)
            if not isinstance(value, str | None):
                actual = format_cells([msgspec.json.encode(value).decode()])
                raise ValidationError(f"{path}, {unit} {position}: the field {name!r} must be text, got {actual}")
            text = value or ""
            if "\0" in text:
                raise ValidationError(f"{path}, {unit} {position}: the field {name!r} has a NUL character; remove it")
            side.append(text.translate(_LINE_BREAKS_TO_SPACES) if "\n" in text or "\r" in text else text)
    return sides


def _decode_lines(lines: Sequence[str], path: StrPath) -> Iterator[tuple[int, _Fields]]:
    """Yield each record with its line number."""
    decoder = msgspec.json.Decoder(dict[str, object])
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield line_number, decoder.decode(line)
            except msgspec.DecodeError as error:
                raise ValidationError(
                    f"{path}, line {line_number}: expected one JSON object on each line ({error})"
                ) from None


def _decode_array(lines: Sequence[str], path: StrPath) -> Iterator[tuple[int, _Fields]]:
    """Return each record of a JSON array with its position from 1."""
    try:
        return enumerate(msgspec.json.decode("\n".join(lines), type=list[dict[str, object]]), 1)
    except msgspec.DecodeError as error:
        raise ValidationError(f"{path}: expected a JSON array of objects ({error})") from None


def _flatten_record(record: _Fields) -> _Fields:
    """Return the texts of a ``Translation`` or ``TranslationVariableLanguages`` feature, or else `record` itself."""
    for name in _TRANSLATION_FIELDS:
        match record.get(name):
            case {"language": list(codes), "translation": list(texts)} if len(codes) == len(texts):
                # Reversed, so that the first text of a repeated language is kept.
                return dict(zip(map(str, reversed(codes)), reversed(texts), strict=True))
            case dict(translation):
                return translation
    return record


def _select_fields(
    records: Sequence[_Fields], path: StrPath, languages: Sequence[str], columns: Sequence[str]
) -> list[str]:
    """Return the names of the source field and the target field."""
    names = list(dict.fromkeys(chain.from_iterable(records)))
    if columns:
        indices: Sequence[int | None] = find_selected_columns(names, parse_column_selection(columns)) or []
    else:
        rows = [TableRow(0, [str(record.get(name, "")) for name in names]) for record in records[:_SAMPLE_SIZE]]
        indices = find_columns(names, rows, languages, str(path))
    selected = [names[index] for index in indices if index is not None and index < len(names)]
    if len(selected) < 2:
        raise ValidationError(
            f"{path} has no fields for both {' and '.join(map(str, columns or languages))}: its fields are "
            f"{format_cells(names) or 'missing'}; select two with `columns`"
        )
    return selected
