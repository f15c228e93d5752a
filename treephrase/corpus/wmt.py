"""Test sets as WMT publishes them: NIST's SGML or its XML form until 2020, and WMT's own XML since."""

import html
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from moses_integration.runtime.io import StrPath, read_lines, validate_parallel
from treephrase.errors import ValidationError

SegmentRole = Literal["source", "reference", "output"]

_PROLOGUE_LINES = 20
_ROOT_PATTERN = re.compile(
    r"\s*(?P<xml><\?xml[^>]*>)?(?:\s*<(?:!--.*?--|\?[^>]*|!DOCTYPE[^>\[]*(?:\[.*?\]\s*)?)>)*+\s*<(?P<name>[\w:]+)",
    re.DOTALL | re.IGNORECASE,
)
_MTEVAL_ROLES: dict[str, SegmentRole] = {"srcset": "source", "refset": "reference", "tstset": "output"}
_DATASET_ROLES: dict[str, SegmentRole] = {"src": "source", "ref": "reference", "hyp": "output"}
_ROOT_NAMES = ("dataset", "mteval", *_MTEVAL_ROLES)
_FIRST_LINE_PATTERN = re.compile(rf"\s*<(\?xml|(!DOCTYPE\s+)?({'|'.join(_ROOT_NAMES)})\b)", re.IGNORECASE)
_SGML_TAG_PATTERN = re.compile(r"<(/?)(srcset|refset|tstset|doc|seg)(\s[^<>]*?)?(/?)>", re.IGNORECASE)
_SGML_ATTRIBUTE_PATTERN = re.compile(r"""\b(\w+)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""")
_SGML_ESCAPE_PATTERN = re.compile(
    r"&(?:quot|apos|lt|gt|amp|#[0-9]{1,7}|#x[0-9a-fA-F]{1,6});|<!\[CDATA\[(?s:(.*?))\]\]>"
)


class SegmentId(NamedTuple):
    """The key that matches a segment across files.

    Attributes:
        document: The ID of the document.
        segment: The ID of the segment in its document.
        duplicate_index: The number of earlier segments with the same two IDs.
    """

    document: str
    segment: str
    duplicate_index: int = 0

    def __str__(self) -> str:
        """Format the IDs for an error message."""
        return f"segment {self.segment!r} of document {self.document!r}"


@dataclass(frozen=True)
class TextVariant:
    """One text of a whole test set: the source, one translator's reference, or one system's output.

    Attributes:
        name: The name of the translator or system, if the file gives one.
        lines: The text of each segment.
        path: The file, for error messages.
        ids: The ID of each segment, or None for plain text.
        source_ids: For a reference in WMT's XML, the IDs of all source segments, with or without a reference: first
            without the test suites, then with them. Plain text may have one line for each ID of either list.
    """

    name: str
    lines: list[str]
    path: StrPath
    ids: list[SegmentId] | None = None
    source_ids: tuple[list[SegmentId], ...] = ()

    def align_to(self, reference: TextVariant) -> list[str]:
        """Return the line for each segment of `reference`, matched by ID if both have IDs and otherwise by index.

        Args:
            reference: The variant that defines the segments and their order.

        Raises:
            ValidationError: The segment IDs or the numbers of segments differ.
        """
        ids = self.ids or next((ids for ids in reference.source_ids if len(ids) == len(self.lines)), None)
        if not ids or not reference.ids or (not self.ids and len(self.lines) == len(reference.lines)):
            self._validate_line_count(reference)
            return self.lines
        lines_by_id = dict(zip(ids, self.lines, strict=True))
        expected_ids = set(reference.ids)
        missing = [key for key in reference.ids if key not in lines_by_id]
        extra = [key for key in ids if key not in expected_ids]
        if missing or (extra and not reference.source_ids):
            differences = [
                f"{len(keys):,} only in {path}, such as {keys[0]}"
                for keys, path in ((missing, reference.path), (extra, self.path))
                if keys
            ]
            raise ValidationError(f"{self.path} and {reference.path} have different segments: {'; '.join(differences)}")
        return [lines_by_id[key] for key in reference.ids]

    def _validate_line_count(self, reference: TextVariant) -> None:
        """Reject a line count other than that of `reference`. The error counts its unscored segments, if any."""
        counts = [len(ids) for ids in reference.source_ids]
        if len(self.lines) != len(reference.lines) and max(counts, default=0) > len(reference.lines):
            raise ValidationError(
                f"{self.path} has {len(self.lines):,} lines, but {reference.path} has {len(reference.lines):,} "
                f"segments with a reference, {counts[0]:,} source segments, and {counts[1]:,} including the test suites"
            )
        validate_parallel((reference.path, len(reference.lines)), (self.path, len(self.lines)))


class _Segment(NamedTuple):
    """A parsed ``<seg>`` element. `variant` names its translator or system."""

    role: SegmentRole
    variant: str
    id: SegmentId
    text: str
    is_in_test_suite: bool = False


def is_test_set_start(first_line: str) -> bool:
    """Return whether a file with this `first_line` may be a test set in markup, which must be read whole."""
    return bool(_FIRST_LINE_PATTERN.match(first_line))


def parse_text_variants(lines: list[str], path: StrPath, role: SegmentRole) -> list[TextVariant]:
    """Return the variants that a file has in a role. A file in none of WMT's formats is one variant of plain lines.

    As in sacrebleu, test suites are excluded, and references exclude the segments that no translator has translated.
    An mteval file with only one role may serve in any.

    Args:
        lines: The lines of the file.
        path: The file, for error messages and for its suffix.
        role: Whether to return the source, the complete references or the output of each system.

    Raises:
        ValidationError: The markup is malformed, is not a test set, or has no segments in `role`.
    """
    root = _ROOT_PATTERN.match("\n".join(lines[:_PROLOGUE_LINES]))
    root_name = root["name"].lower() if root else ""
    if root and root_name not in _ROOT_NAMES and (root["xml"] or root_name == "tmx"):
        raise ValidationError(
            f"{path} is XML with the root <{root_name}>, not text or a test set; name TMX .tmx, and give it alone"
        )
    if not root or root_name not in _ROOT_NAMES:
        return [TextVariant("", lines, path)]

    text = "\n".join(lines)
    suffixes = set(Path(str(path).lower()).suffixes)
    if root_name == "dataset":
        segments = _disambiguate_ids(_iter_dataset_segments(_parse_xml(text, path)))
    elif not suffixes & {".sgm", ".sgml"} and (root["xml"] or root_name == "mteval" or ".xml" in suffixes):
        segments = _disambiguate_ids(_iter_mteval_segments(_parse_xml(text, path)))
    else:
        segments = _disambiguate_ids(_iter_sgml_segments(text, path))

    serves_any_role = root_name != "dataset" and len({segment.role for segment in segments}) == 1
    selected = [
        segment for segment in segments if (segment.role == role or serves_any_role) and not segment.is_in_test_suite
    ]
    source_ids: tuple[list[SegmentId], ...] = ()
    if root_name == "dataset" and role == "reference":
        sources = {segment.id: segment.is_in_test_suite for segment in segments if segment.role == "source"}
        source_ids = [key for key, is_in_test_suite in sources.items() if not is_in_test_suite], list(sources)
        translated_ids = {segment.id for segment in selected if segment.text}
        selected = [segment for segment in selected if segment.id in translated_ids]
    if not selected:
        raise ValidationError(f"{path} has no {role} segments")
    variants = [
        TextVariant(name, list(texts.values()), path, list(texts), source_ids)
        for name, texts in _group_by_variant(selected, role).items()
    ]
    return [_sort_segments(variant, source_ids[0]) for variant in variants] if source_ids else variants


def parse_text_variant(lines: list[str], path: StrPath, role: SegmentRole) -> TextVariant:
    """Return the source, the first complete reference, or the only system's output.

    Args:
        lines: The lines of the file.
        path: The file, for error messages and for its suffix.
        role: Which of the three to return.

    Raises:
        ValidationError: As for `parse_text_variants`, or the file has the output of several systems.
    """
    variants = parse_text_variants(lines, path, role)
    if len(variants) > 1 and role == "output":
        names = ", ".join(variant.name for variant in variants)
        raise ValidationError(f"{path} has the output of {len(variants)} systems ({names}); give a file for each")
    return variants[0]


def pair_segments(source: TextVariant, reference: TextVariant) -> tuple[TextVariant, TextVariant]:
    """Select the segments that have a reference, in the order of `source`.

    Args:
        source: The source text.
        reference: Its translation.

    Returns:
        Both texts with equal IDs. A side in plain text takes the IDs of the other.

    Raises:
        ValidationError: The segment IDs or the numbers of segments differ.
    """
    if source.ids and reference.ids:
        reference = _sort_segments(reference, source.ids)
    elif not reference.source_ids:
        validate_parallel((source.path, len(source.lines)), (reference.path, len(reference.lines)))
    ids = reference.ids or source.ids
    return replace(source, lines=source.align_to(reference), ids=ids), replace(reference, ids=ids)


def read_segment_pairs(source: StrPath, reference: StrPath) -> tuple[TextVariant, TextVariant]:
    """Read the files `source` and `reference`, in plain text or markup, and pair them with `pair_segments`."""
    return pair_segments(
        parse_text_variant(read_lines(source), source, "source"),
        parse_text_variant(read_lines(reference), reference, "reference"),
    )


def _sort_segments(variant: TextVariant, ids: list[SegmentId]) -> TextVariant:
    """Return `variant` with its segments in the order of `ids`, followed by those that `ids` lacks."""
    indices = {key: index for index, key in enumerate(ids)}
    lines_by_id = dict(zip(variant.ids or (), variant.lines, strict=True))
    sorted_ids = sorted(lines_by_id, key=lambda key: indices.get(key, len(ids)))
    return replace(variant, lines=[lines_by_id[key] for key in sorted_ids], ids=sorted_ids)


def _group_by_variant(segments: list[_Segment], role: SegmentRole) -> dict[str, dict[SegmentId, str]]:
    """Return the texts of `segments` by variant and ID: of every system, or of the complete sources or references.

    Translators may divide a test set among them. If none has all segments, the one variant takes each segment from
    its first translator, which also replaces an empty segment of a complete variant.
    """
    variants: dict[str, dict[SegmentId, str]] = defaultdict(dict)
    merged: dict[SegmentId, str] = {}
    for segment in segments:
        variants[segment.variant][segment.id] = segment.text
        merged[segment.id] = merged.get(segment.id) or segment.text
    if role == "output":
        return variants
    complete = {
        name: {key: text or merged[key] for key, text in texts.items()}
        for name, texts in variants.items()
        if len(texts) == len(merged)
    }
    return complete or {"": merged}


def _disambiguate_ids(segments: Iterable[_Segment]) -> list[_Segment]:
    """Return `segments` with IDs that are unique within each variant, and with their text on one line."""
    counts: Counter[tuple[SegmentRole, str, SegmentId]] = Counter()
    unique_segments = []
    for segment in segments:
        key = segment.role, segment.variant, segment.id
        text = segment.text.replace("\n", " ").replace("\r", " ").strip(" \t")
        unique_segments.append(segment._replace(id=segment.id._replace(duplicate_index=counts[key]), text=text))
        counts[key] += 1
    return unique_segments


def _parse_xml(text: str, path: StrPath) -> ElementTree.Element:
    """Return the root of the XML document `text`, with lower-case tags. Errors name `path`."""
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise ValidationError(f"{path} is not well-formed XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.lower()
    return root


def _iter_xml_texts(parent: ElementTree.Element, document_id: str) -> Iterator[tuple[SegmentId, str]]:
    """Yield the ID and text of each ``<seg>`` below `parent`. The default ID is the position, from 1."""
    for position, segment in enumerate(parent.iter("seg"), 1):
        yield SegmentId(document_id, segment.get("id", str(position))), "".join(segment.itertext())


def _iter_dataset_segments(root: ElementTree.Element) -> Iterator[_Segment]:
    """Yield the segments of WMT's XML below `root`."""
    counts: Counter[str] = Counter()
    for document in root.iter("doc"):
        document_id = document.get("id", "")
        counts[document_id] += 1
        if counts[document_id] > 1:  # collections may reuse an ID
            document_id += f" ({counts[document_id]})"
        for element in document:
            if role := _DATASET_ROLES.get(element.tag):
                variant = element.get("system") or element.get("translator", "")
                for key, text in _iter_xml_texts(element, document_id):
                    yield _Segment(role, variant, key, text, "testsuite" in document.attrib)


def _iter_mteval_segments(root: ElementTree.Element) -> Iterator[_Segment]:
    """Yield the segments of mteval's XML at or below `root`."""
    for element in root.iter():
        if role := _MTEVAL_ROLES.get(element.tag):
            for document in element.iter("doc"):
                variant = _get_mteval_variant(role, element.attrib, document.attrib)
                for key, text in _iter_xml_texts(document, document.get("docid", "")):
                    yield _Segment(role, variant, key, text)


def _get_mteval_variant(
    role: SegmentRole, set_attributes: Mapping[str, str], document_attributes: Mapping[str, str]
) -> str:
    """Return the translator or system of a document in `role`, which its set's attributes or its own may name."""
    default = "" if role == "source" else document_attributes.get("sysid", "")
    return set_attributes.get("refid") or set_attributes.get("sysid") or default


def _iter_sgml_segments(text: str, path: StrPath) -> Iterator[_Segment]:
    """Yield the segments of the SGML `text`, in which ``&`` and ``<`` need not be escaped. Errors name `path`."""
    role: SegmentRole = "source"
    set_attributes: dict[str, str] = {}
    variant = document_id = ""
    position = 0
    tags = _SGML_TAG_PATTERN.finditer(text)
    for tag in tags:
        is_end_tag = tag[1]
        name = tag[2].lower()
        is_empty = tag[4]
        attributes = {key.lower(): "".join(values) for key, *values in _SGML_ATTRIBUTE_PATTERN.findall(tag[3] or "")}
        if is_end_tag:
            continue
        if name in _MTEVAL_ROLES:
            role = _MTEVAL_ROLES[name]
            set_attributes = attributes
            continue
        if name == "doc":
            variant = _get_mteval_variant(role, set_attributes, attributes)
            document_id = _unescape_sgml(attributes.get("docid", ""))
            position = 0
            continue
        position += 1
        key = SegmentId(document_id, attributes.get("id", str(position)))
        if is_empty:
            yield _Segment(role, variant, key, "")
        elif (end_tag := next(tags, None)) and end_tag[0].lower() == "</seg>":
            yield _Segment(role, variant, key, _unescape_sgml(text[tag.end() : end_tag.start()]))
        else:
            line_number = 1 + text.count("\n", 0, tag.start())
            raise ValidationError(f"{path}, line {line_number}: this <seg> has no </seg>")


def _unescape_sgml(text: str) -> str:
    """Return `text` with XML's five entities, character references and CDATA sections resolved."""
    return _SGML_ESCAPE_PATTERN.sub(lambda match: html.unescape(match[0]) if match[1] is None else match[1], text)
