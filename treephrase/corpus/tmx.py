"""Parallel corpora in TMX, the exchange format of translation memories.

A translation unit (``<tu>``) has one variant (``<tuv>``) for each language. A variant's segment may contain *native
codes*: elements that wrap the markup of the original document, which is not text.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from moses_integration.runtime.io import StrPath, open_input
from moses_integration.text.languages import find_matching_tags, parse_language_tag
from treephrase.corpus.columns import ParallelLines
from treephrase.defaults import Side
from treephrase.errors import ValidationError

_XML_LANG_ATTRIBUTE = "{http://www.w3.org/XML/1998/namespace}lang"
_NATIVE_CODE_TAGS = frozenset({"bpt", "ept", "it", "ph", "ut"})
_BLOCK_CODE_PATTERN = re.compile(r"</?(br|p|div|li|td|th|tr|h\d)\b|\\(line|par|tab)\b", re.IGNORECASE)
_STYLE_CODE_PATTERN = re.compile(r"</?(a|b|i|u|em|strong|span|font|sub|sup|cf|wbr)\b|&shy;|\\-", re.IGNORECASE)
_BOUNDARY = "\0"  # replaces a native code that separates words; XML cannot contain this character
_BOUNDARY_BEFORE_WORD_PATTERN = re.compile(rf"(?<=[^\s{_BOUNDARY}]){_BOUNDARY}+(?=[\w¿¡])")


def read_tmx(path: StrPath, languages: Sequence[str]) -> ParallelLines:
    """Read both sides of a corpus from a TMX file.

    Args:
        path: The file, which may be compressed.
        languages: The source and target language codes, with their subtags.

    Returns:
        The source and target lines. A unit that lacks one of the languages has an empty line on that side.

    Raises:
        ValidationError: The file is malformed or lacks a language, or `languages` are equal or ambiguous.
    """
    expected_tags = parse_tag(languages[Side.SOURCE]), parse_tag(languages[Side.TARGET])
    if expected_tags[Side.SOURCE] == expected_tags[Side.TARGET]:
        raise ValidationError(
            f"{path}: both sides are {languages[Side.SOURCE]}; name their varieties, as in en-US and en-GB"
        )
    sides: ParallelLines = [], []
    available_tags: set[str] = set()
    has_text = [False, False]
    for position, variants in enumerate(_iter_units(path), 1):
        available_tags.update(variants)
        for side, lines in enumerate(sides):
            tags = find_matching_tags(expected_tags[side], variants, expected_tags[1 - side])
            if len(tags) > 1:
                raise ValidationError(
                    f"{path}, unit {position}: {languages[side]} could be {' or '.join(tags)}; give one as the language"
                )
            is_match = tags and not _is_prefix_of_both(tags[0], expected_tags)
            lines.append(_extract_text(variants[tags[0]]) if is_match else "")
            has_text[side] |= bool(tags)
    if missing := [language for language, is_present in zip(languages, has_text, strict=True) if not is_present]:
        raise ValidationError(
            f"{path} has no text in {' or '.join(missing)}; it has {', '.join(sorted(available_tags)) or 'none'}"
        )
    return sides


@lru_cache
def parse_tag(label: str) -> str:
    """Return the canonical tag for `label`, or `label` itself if it names no language."""
    return parse_language_tag(label) or label.lower()


def _is_prefix_of_both(tag: str, expected_tags: tuple[str, str]) -> bool:
    """Return whether `tag` is broader than both `expected_tags`, as ``en`` is for ``en-us`` and ``en-gb``."""
    return expected_tags[Side.SOURCE].startswith(f"{tag}-") and expected_tags[Side.TARGET].startswith(f"{tag}-")


def _iter_units(path: StrPath) -> Iterator[dict[str, Element]]:
    """Yield the variants of each translation unit by language tag."""
    for unit in iter_elements(path, ["tu"], "TMX"):
        variants: dict[str, Element] = {}
        for variant in unit.iterfind("{*}tuv"):
            variants.setdefault(get_language_tag(variant), variant)
        yield variants


def iter_elements(path: StrPath, tags: Sequence[str], format_name: str) -> Iterator[Element]:
    """Parse an XML file incrementally.

    Args:
        path: The file, which may be compressed.
        tags: The local names of the elements to yield.
        format_name: The name of the file's format in an error message.

    Yields:
        Each such element, which is cleared when the next is requested.

    Raises:
        ValidationError: The file is malformed, or its encoding is not supported.
    """
    with open_input(path) as stream:
        try:
            for _, element in ElementTree.iterparse(stream):
                if get_local_name(element) in tags:
                    yield element
                    element.clear()
        except ElementTree.ParseError as error:
            raise ValidationError(f"{path} is not a well-formed {format_name} file: {error}") from None
        except (LookupError, ValueError) as error:
            raise ValidationError(f"{path}: its encoding cannot be read ({error}); save it as UTF-8") from None


def get_language_tag(element: Element) -> str:
    """Return the canonical tag of the language attribute of `element`."""
    return parse_tag(element.get(_XML_LANG_ATTRIBUTE) or element.get("lang", ""))


def get_local_name(element: Element) -> str:
    """Return the tag of `element` without its XML namespace."""
    return element.tag.rpartition("}")[2]


def _extract_text(variant: Element) -> str:
    """Return the text of `variant` on one line, without native codes."""
    text = "".join(fragment for segment in variant.iterfind("{*}seg") for fragment in _iter_text_fragments(segment))
    if _BOUNDARY in text:
        text = _BOUNDARY_BEFORE_WORD_PATTERN.sub(" ", text).replace(_BOUNDARY, "")
    return text.replace("\n", " ")


def _iter_text_fragments(segment: Element) -> Iterator[str]:
    """Yield the text of `segment` in document order. In a native code only a ``<sub>``, such as a footnote, is text."""
    stack: list[Element | str] = [segment]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            yield item
        elif get_local_name(item) in _NATIVE_CODE_TAGS:
            children = [child for subflow in item for child in (_BOUNDARY, subflow, _BOUNDARY)]
            stack += reversed(children or [_BOUNDARY if _is_word_boundary(item) else ""])
        else:
            yield item.text or ""
            stack += reversed([content for child in item for content in (child, child.tail or "")])


def _is_word_boundary(code: Element) -> bool:
    """Return whether a native `code` separates words: a line break, image or field does, a style change does not."""
    markup = code.text or ""
    return bool(_BLOCK_CODE_PATTERN.search(markup)) or (
        get_local_name(code) == "ph" and not _STYLE_CODE_PATTERN.search(markup)
    )
