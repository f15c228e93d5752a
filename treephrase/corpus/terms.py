"""Reading the term pairs of a glossary from TSV, CSV, ``source ||| target`` or TBX.

A TBX *concept* has a section for each language, and a section has any number of synonymous terms. Versions 2
(``termEntry``, ``langSet``, ``tig`` or ``ntig``) and 3 (``conceptEntry``, ``langSec``, ``termSec``) are read.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from xml.etree.ElementTree import Element

from moses_integration.runtime.io import StrPath, read_lines
from moses_integration.text.escapes import unescape
from moses_integration.text.languages import find_matching_tags
from treephrase.corpus.columns import Heading, ParallelLines
from treephrase.corpus.tabular import read_table
from treephrase.corpus.tmx import get_language_tag, get_local_name, iter_elements, parse_tag
from treephrase.errors import ValidationError
from treephrase.io.atomic import escape_spreadsheet_cell

_TBX_SUFFIXES = frozenset({".tbx", ".xml"})
_CONCEPT_TAGS = ("termEntry", "conceptEntry")
_LANGUAGE_TAGS = ("langSet", "langSec")
_TERM_SECTION_TAGS = ("tig", "ntig", "termSec")
_STATUS_TYPES = ("administrativeStatus", "normativeAuthorization", "usageStatus")
_REJECTED_STATUSES = ("deprecated", "superseded", "notrecommended", "obsolete")  # prefixes of the values
_UNDETERMINED_LANGUAGES = ("und", "und")
_COUNTED_PAIR_PATTERN = re.compile(r"[^|]+ \|\|\| [^|]+ \|\|\| \d+")  # the default format of `extract`
_COLUMNS_SUGGESTION_PATTERN = re.compile(r"(?:;|, or) (?:select two|pass)[^;]*`columns`.*")


def read_terms(path: StrPath, languages: Sequence[str] | None) -> ParallelLines:
    """Read the term pairs of a glossary.

    Args:
        path: A TBX file, named ``.tbx`` or ``.xml``, or a table. It may be compressed.
        languages: The source and target language codes, with their subtags, or None if they are unknown.

    Returns:
        The source and the target of each pair, in file order. Pairs with an empty side are omitted.

    Raises:
        ValidationError: The file is malformed, has no pair, or names languages that `languages` does not identify.
    """
    is_tbx = not _TBX_SUFFIXES.isdisjoint(map(str.lower, Path(path).suffixes))
    sources, targets = _read_tbx(path, languages) if is_tbx else _read_term_table(path, languages)
    if not (all(sources) and all(targets)):
        pairs = list(filter(all, zip(sources, targets, strict=True)))
        sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
    if not sources:
        raise ValidationError(f"{path} contains no term with a translation")
    return sources, targets


def _read_term_table(path: StrPath, languages: Sequence[str] | None) -> ParallelLines:
    lines = read_lines(path)
    if all(map(_COUNTED_PAIR_PATTERN.fullmatch, lines)):
        rows = [line.split(" ||| ") for line in lines]
        return [unescape(row[0]) for row in rows], [unescape(row[1]) for row in rows]
    try:
        sources, targets = read_table(lines, path, languages or _UNDETERMINED_LANGUAGES)
    except ValidationError as error:  # a glossary has neither the parameter `columns` nor a second file
        message = _COLUMNS_SUGGESTION_PATTERN.sub("; name two columns source and target in a header", str(error))
        raise ValidationError(message.removesuffix(". If the sides are in two files, give both")) from None
    if not languages and sources:
        headings = Heading.parse(sources[0]), Heading.parse(targets[0])
        if all(heading.is_major_language for heading in headings) and headings[0].tag != headings[1].tag:
            raise _make_unknown_languages_error(path)
    return _clean_cells(sources), _clean_cells(targets)


def _clean_cells(cells: list[str]) -> list[str]:
    """Strip each cell, and remove the apostrophe that `escape_spreadsheet_cell` puts before a formula."""
    return [
        cell[1:] if cell[:1] == "'" and escape_spreadsheet_cell(cell[1:]) == cell else cell
        for cell in map(str.strip, cells)
    ]


def _make_unknown_languages_error(path: StrPath) -> ValidationError:
    return ValidationError(
        f"{path} lists its terms by language, and the model records no languages; "
        "use a table with the columns source and target, or translate with `source_lang` and `target_lang`"
    )


def _read_tbx(path: StrPath, languages: Sequence[str] | None) -> ParallelLines:
    """Pair each source term of a concept with each of its target terms that is not deprecated."""
    if not languages:
        raise _make_unknown_languages_error(path)
    expected_tags = list(map(parse_tag, languages))
    sources = []
    targets = []
    available_tags: set[str] = set()
    for position, concept in enumerate(iter_elements(path, _CONCEPT_TAGS, "TBX"), 1):
        sections: dict[str, list[Element]] = {}
        for element in concept:
            if get_local_name(element) in _LANGUAGE_TAGS:
                sections.setdefault(get_language_tag(element), []).extend(element)
        available_tags.update(sections)
        terms = []
        for side, language in enumerate(languages):
            tags = find_matching_tags(expected_tags[side], sections, expected_tags[1 - side])
            if len(tags) > 1:
                raise ValidationError(
                    f"{path}, concept {position}: {language} could be {' or '.join(tags)}; give one as the language"
                )
            terms.append(list(_iter_terms(sections[tags[0]], skip_rejected=bool(side))) if tags else [])
        for source, target in product(*terms):
            sources.append(source)
            targets.append(target)
    if not sources:
        raise ValidationError(
            f"{path} has no concept with terms in both {' and '.join(languages)}; "
            f"its languages are {', '.join(sorted(available_tags)) or 'none'}"
        )
    return sources, targets


def _iter_terms(elements: list[Element], skip_rejected: bool) -> Iterator[str]:
    """Yield the term of each term section among `elements`, the children of a language section."""
    for section in elements:
        if get_local_name(section) not in _TERM_SECTION_TAGS or (skip_rejected and _is_rejected(section)):
            continue
        for element in section.iter():
            if get_local_name(element) == "term":
                yield " ".join("".join(element.itertext()).split())


def _is_rejected(section: Element) -> bool:
    """Test whether a status forbids the term of `section`. The status is an element's ``type``, or its tag."""
    return any(
        element.get("type", get_local_name(element)) in _STATUS_TYPES
        and "".join((element.text or "").lower().split()).startswith(_REJECTED_STATUSES)
        for element in section.iter()
    )
