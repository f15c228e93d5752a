"""Splitting a moses.ini into sections, and converting the old-style format from before 2013.

An old-style moses.ini has one section for each type of file and each type of weight. It is converted to the feature
functions, names and weights that Moses derives from it.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moses_integration.runtime.io import StrPath, read_lines
from moses_integration.runtime.validation import ValidationError

METADATA_PREFIX = "# treephrase:"
"""Starts a comment line with ``key=value`` metadata, which Moses ignores."""

_TABLE_TYPES = {
    "0": "PhraseDictionaryMemory",
    "1": "PhraseDictionaryBinary",
    "2": "PhraseDictionaryOnDisk",
    "6": "PhraseDictionaryMemory",
    "12": "PhraseDictionaryCompact",
}
_LANGUAGE_MODEL_TYPES = {"0": "SRILM", "1": "IRSTLM", "8": "KENLM", "9": "KENLM"}
_LAZY_KENLM = "9"
_LEGACY_SECTIONS = (
    *("ttable-file", "ttable-limit", "lmodel-file", "lmodel-dub", "distortion-file", "generation-file"),
    *("weight-t", "weight-l", "weight-d", "weight-w", "weight-p", "weight-u", "weight-generation"),
)


class ConfigLine(NamedTuple):
    """A line of a section.

    Attributes:
        text: The line without its comment and surrounding whitespace.
        path: The moses.ini.
        line_number: The 1-based line number.
    """

    text: str
    path: StrPath
    line_number: int

    @property
    def location(self) -> str:
        """The file and the line number, for an error message."""
        return f"{self.path}, line {self.line_number}"


Sections = dict[str, list[ConfigLine]]


class _LegacyFeature(NamedTuple):
    """An old-style feature function, which consumes the next `weight_count` lines of `weight_section`."""

    line: ConfigLine
    feature_type: str
    weight_section: str
    weight_count: int = 1
    arguments: str = ""


def read_sections(path: StrPath) -> tuple[Sections, dict[str, str]]:
    """Split a moses.ini into sections.

    Args:
        path: The file.

    Returns:
        The lines of each non-empty section, and the metadata.

    Raises:
        ValidationError: A line precedes the first section, or the metadata is malformed.
    """
    sections: Sections = {}
    metadata: dict[str, str] = {}
    section = None
    for line_number, text in enumerate(read_lines(path), 1):
        line = ConfigLine(text.partition("#")[0].strip(), path, line_number)
        if text.startswith(METADATA_PREFIX):
            metadata |= parse_assignments(text.removeprefix(METADATA_PREFIX).split(), line.location)
        if line.text.startswith("[") and line.text.endswith("]"):
            section = line.text[1:-1].strip()
        elif line.text:
            if section is None:
                raise ValidationError(f"{line.location}: expected a section such as [feature]; is this a moses.ini?")
            sections.setdefault(section, []).append(line)  # Moses ignores a section without lines
    return sections, metadata


def parse_assignments(tokens: Sequence[str], location: str) -> dict[str, str]:
    """Parse ``key=value`` tokens.

    Args:
        tokens: The tokens.
        location: The file and the line number, for the error message.

    Returns:
        The values by key.

    Raises:
        ValidationError: A token has no ``=``.
    """
    for token in tokens:
        if "=" not in token:
            raise ValidationError(f"{location}: expected key=value, got {token!r} (encode a space in a path as %20)")
    return dict(token.split("=", 1) for token in tokens)


def convert_legacy_sections(sections: Sections) -> Sections:
    """Replace old-style sections with ``[feature]`` and ``[weight]``.

    Args:
        sections: The sections of a moses.ini in either format.

    Returns:
        The converted sections, or `sections` itself if it is not old-style.

    Raises:
        ValidationError: The two formats are mixed, or an old-style section is malformed or unsupported.
    """
    legacy_lines = [line for name in _LEGACY_SECTIONS for line in sections.get(name, [])]
    if not legacy_lines:
        return sections
    if "feature" in sections or "weight" in sections:
        if sections.keys() & set(_LEGACY_SECTIONS) <= {"ttable-limit", "lmodel-dub"}:
            return sections
        raise ValidationError(
            f"{legacy_lines[0].location}: an old-style section cannot be combined with [feature] or [weight]"
        )

    for line in sections.get("lmodel-oov-feature", []):
        if line.text != "0":
            raise ValidationError(f"{line.location}: [lmodel-oov-feature] is not supported in an old-style moses.ini")

    feature_lines = []
    weight_lines = []
    type_counts: Counter[str] = Counter()
    consumed_counts: Counter[str] = Counter()
    for line, feature_type, section, weight_count, arguments in _iter_features(sections, legacy_lines[0]):
        name = f"{feature_type}{type_counts[feature_type]}"
        values = sections.get(section, [])[consumed_counts[section] :][:weight_count]
        if len(values) < weight_count:
            raise ValidationError(f"{line.location}: [{section}] has too few weights for this old-style feature")
        type_counts[feature_type] += 1
        consumed_counts[section] += weight_count
        feature_lines.append(line._replace(text=f"{feature_type} name={name} {arguments}"))
        if values:
            weight_lines.append(values[0]._replace(text=f"{name}= {' '.join(value.text for value in values)}"))
    other_sections = {name: lines for name, lines in sections.items() if name not in _LEGACY_SECTIONS}
    return {**other_sections, "feature": feature_lines, "weight": weight_lines}


def _iter_features(sections: Sections, default_line: ConfigLine) -> Iterator[_LegacyFeature]:
    """Yield the old-style feature functions. An implicit one is attributed to `default_line`."""
    for line in sections.get("lmodel-file", []):
        type_code, factor, order, path = _parse_fields(
            line, r"([0189]) (\d+) (\d+) (\S+).*", "0, 1, 8 or 9, factor, order, file"
        )
        arguments = f"factor={factor} order={order} path={path}" + " load=lazy" * (type_code == _LAZY_KENLM)
        yield _LegacyFeature(line, _LANGUAGE_MODEL_TYPES[type_code], "weight-l", 1, arguments)
    for line in sections.get("generation-file", []):
        input_factor, output_factor, score_count, path = _parse_fields(
            line, r"(\S+) (\S+) (\d{1,3}) (\S+)", "factors, factors, scores, file"
        )
        arguments = _format_arguments(input_factor, output_factor, score_count, path)
        yield _LegacyFeature(line, "Generation", "weight-generation", int(score_count), arguments)
    for line in sections.get("weight-d", [])[:1]:
        yield _LegacyFeature(line, "Distortion", "weight-d")
    for line in sections.get("distortion-file", []):
        input_factor, output_factor, reordering_type, score_count, path = _parse_fields(
            line, r"(\S+)-(\S+) (\S+) (\d{1,3}) (\S+)", "0-0, type, scores, file"
        )
        arguments = f"type={reordering_type} {_format_arguments(input_factor, output_factor, score_count, path)}"
        yield _LegacyFeature(line, "LexicalReordering", "weight-d", int(score_count), arguments)
    for line in sections.get("weight-p", [])[:1]:
        yield _LegacyFeature(line, "PhrasePenalty", "weight-p")
    yield _LegacyFeature(default_line, "WordPenalty", "weight-w")
    yield _LegacyFeature(
        default_line, "UnknownWordPenalty", "weight-u", weight_count=len(sections.get("weight-u", [])[:1])
    )
    yield from _iter_tables(sections)


def _iter_tables(sections: Sections) -> Iterator[_LegacyFeature]:
    """Yield the phrase tables. The oldest format has no type code. A single table limit applies to all tables."""
    limits = [limit for line in sections.get("ttable-limit", []) for limit in line.text.split()] or ["20"]
    pattern = rf"(?:({'|'.join(_TABLE_TYPES)}) )?(\S+) (\S+) (\d{{1,3}}) (\S+)"
    for index, line in enumerate(sections.get("ttable-file", [])):
        type_code, input_factor, output_factor, score_count, path = _parse_fields(
            line, pattern, "0, 1, 2 or 12, factors, factors, scores, file"
        )
        arguments = _format_arguments(input_factor, output_factor, score_count, path)
        arguments += f" table-limit={limits[min(index, len(limits) - 1)]}"
        yield _LegacyFeature(line, _TABLE_TYPES[type_code or "0"], "weight-t", int(score_count), arguments)


def _parse_fields(line: ConfigLine, pattern: str, expected_format: str) -> tuple[str, ...]:
    """Return the groups of `pattern` in `line`, or raise an error that shows `expected_format`."""
    if not (match := re.fullmatch(pattern, " ".join(line.text.split()))):
        raise ValidationError(f"{line.location}: in this section of an old-style moses.ini, expected {expected_format}")
    return match.groups()


def _format_arguments(input_factor: str, output_factor: str, score_count: str, path: str) -> str:
    return f"input-factor={input_factor} output-factor={output_factor} num-features={score_count} path={path}"
