"""Parsing of Moses' XML input: markup for forced translations, zones and walls within a line.

A line is not an XML document. Its brackets are configurable, and its text can have bare ampersands, control characters
and Moses' own escapes. So it is split into tags and text segments as Moses does it, and the XML parser gets the tags.

>>> line = XmlReader("exclusive").parse_line('the <n translation="grupo||nodo">cluster</n> <wall/> runs', "line 1")
>>> tokens, constraints = line.split_tokens()
>>> tokens, [forced[:3] for forced in constraints.translations], constraints.walls
(['the', 'cluster', 'runs'], [(1, 2, ['grupo']), (1, 2, ['nodo'])], [2])
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple
from xml.parsers import expat

from moses_integration.config.reader import MosesConfig
from moses_integration.decoder.settings import DEFAULT_XML_BRACKETS, XML_INPUT_MODES, XmlInputMode
from moses_integration.decoder.source import UNCONSTRAINED, Constraints, ForcedTranslation, OverlapPolicy
from moses_integration.runtime.validation import ValidationError, suggest_choice, validate_choice
from moses_integration.text.escapes import split_tokens, unescape

_TAG_START_PATTERN = re.compile("[/A-Za-z]")  # as in Moses, anything else in brackets is text
_SPAN_PATTERN = re.compile(r" *([0-9]{1,9})(?: *- *([0-9]{1,9}))? *")
_ALTERNATIVE_SEPARATOR = "||"
_UNSUPPORTED_ELEMENTS = ("update", "weight-overwrite")  # they modify the model for all later input


class _Element(NamedTuple):
    """An element around the text segments ``first_segment:end_segment``. Its `attributes` are still escaped."""

    name: str
    attributes: dict[str, str]
    first_segment: int
    end_segment: int


def _split_unescaped_tokens(text: str) -> list[str]:
    return [unescape(token) for token in split_tokens(text)]


@dataclass(frozen=True)
class MarkedLine:
    """A line whose markup is well-formed.

    Attributes:
        segments: The text between its tags, still escaped.
        elements: Its elements, in the order of their closing tags.
        policy: The policy of its forced translations, or None if they are ignored.
        location: The name of the line in an error message.
    """

    segments: list[str]
    elements: list[_Element]
    policy: OverlapPolicy | None
    location: str

    def split_tokens(self) -> tuple[list[str], Constraints]:
        """Return the unescaped tokens and the constraints of a tokenised line. A tag also delimits tokens.

        Raises:
            ValidationError: If an attribute is invalid.
        """
        segment_tokens = list(map(_split_unescaped_tokens, self.segments))
        boundaries = [0, *accumulate(map(len, segment_tokens))]
        return list(chain.from_iterable(segment_tokens)), self.build_constraints(boundaries)

    def build_constraints(self, boundaries: Sequence[int]) -> Constraints:
        """Interpret the elements.

        Args:
            boundaries: The number of tokens before each of `segments`, and then the number of all tokens.

        Returns:
            The constraints, with positions among the tokens of the line. Targets are split at spaces and unescaped.

        Raises:
            ValidationError: If an attribute is invalid, a span is out of range, or an element is not supported.
        """
        if not self.elements:
            return UNCONSTRAINED
        token_count = boundaries[-1]
        translations: list[ForcedTranslation] = []
        zones = []
        walls: list[int] = []
        for element in self.elements:
            start, end = self._get_span(element, boundaries)
            if element.name == "wall":  # one that encloses tokens is a wall on both sides of each
                walls += range(max(start, 1), min(end, token_count) + 1)
            elif element.name == "zone":
                if start == end:
                    raise ValidationError(f"{self.location}: a zone must contain at least one token")
                zones.append((start, end))
            elif element.name in _UNSUPPORTED_ELEMENTS:
                raise ValidationError(f"{self.location}: the element <{element.name}> is not supported")
            elif element.name == "ne":  # a placeholder, which has no effect without [placeholder-factor]
                if end != start + 1:
                    raise ValidationError(f"{self.location}: <ne> must contain 1 token, got {end - start}")
            elif start < end:
                alternatives = self._parse_alternatives(element)
                if self.policy:
                    translations += [ForcedTranslation(start, end, *fields, self.policy) for fields in alternatives]
        constraints = Constraints(translations, zones, walls)
        constraints.validate_bounds(token_count, self.location)
        return constraints

    def _get_span(self, element: _Element, boundaries: Sequence[int]) -> tuple[int, int]:
        """Return the token span that `element` encloses, or that of its ``span`` attribute, whose end is inclusive."""
        if not (span := element.attributes.get("span")):
            return boundaries[element.first_segment], boundaries[element.end_segment]
        if match := _SPAN_PATTERN.fullmatch(span):
            first, last = int(match[1]), int(match[2] or match[1])
            if first <= last and (last < boundaries[-1] or element.name == "wall"):
                return first, last + 1
        raise ValidationError(
            f'{self.location}: span must be "i" or "i-j" with 0 <= i <= j < {boundaries[-1]}, got "{span}"'
        )

    def _parse_alternatives(self, element: _Element) -> list[tuple[list[str], float]]:
        """Return the target tokens and the probability of each translation of `element`."""

        def split_attribute(name: str) -> list[str]:
            value = element.attributes.get(name)
            return value.split(_ALTERNATIVE_SEPARATOR) if value else []

        texts = split_attribute("translation") + split_attribute("english")  # the attribute's former name
        targets = list(map(_split_unescaped_tokens, texts))
        if not all(targets):
            raise ValidationError(f"{self.location}: <{element.name}> has an empty translation")
        try:
            probabilities = list(map(float, split_attribute("prob"))) or [1.0] * len(targets)
        except ValueError:
            raise ValidationError(
                f'{self.location}: prob must be numbers separated by "||", got "{element.attributes["prob"]}"'
            ) from None
        if len(probabilities) != len(targets):
            raise ValidationError(
                f"{self.location}: <{element.name}> must have one probability for each translation, "
                f"got {len(probabilities)} for {len(targets)}"
            )
        return list(zip(targets, probabilities, strict=True))


@dataclass(frozen=True)
class XmlReader:
    """Parses lines under one setting of ``[xml-input]``.

    Attributes:
        mode: Any mode but ``pass-through``. Under ``ignore``, zones and walls still apply, as in Moses.
        brackets: The strings that open and close a tag.
    """

    mode: XmlInputMode
    brackets: tuple[str, str] = DEFAULT_XML_BRACKETS

    @classmethod
    def from_config(cls, config: MosesConfig, xml_input: XmlInputMode | None = None) -> XmlReader | None:
        """Create the reader for a model's ``[xml-input]`` and ``[xml-brackets]``.

        Args:
            config: The model's configuration.
            xml_input: A mode that overrides the one in `config`.

        Returns:
            The reader, or None if the mode is ``pass-through``, under which markup is ordinary text.

        Raises:
            ValidationError: If the mode is unknown, or ``[xml-brackets]`` does not have two strings.
        """
        if xml_input is not None:
            validate_choice("xml_input", xml_input, XML_INPUT_MODES)
        name = xml_input or (config.sections.get("xml-input") or ["pass-through"])[0]
        mode = next((mode for mode in XML_INPUT_MODES if mode == name), None)
        if mode is None:
            raise ValidationError(
                f"{config.name}: unknown [xml-input] {name!r}; {suggest_choice(name, XML_INPUT_MODES)}"
            )
        if mode == "pass-through":
            return None
        lines = config.sections.get("xml-brackets")
        brackets = split_tokens(lines[0]) if lines else DEFAULT_XML_BRACKETS
        if len(brackets) != 2:
            raise ValidationError(f"{config.name}: [xml-brackets] must have 2 strings on one line, got {len(brackets)}")
        return cls(mode, (brackets[0], brackets[1]))

    def parse_line(self, line: str, location: str) -> MarkedLine:
        """Separate the text of a line from its markup.

        Args:
            line: The line.
            location: The name of the line in an error message.

        Returns:
            Its text segments and its elements.

        Raises:
            ValidationError: If the markup is malformed.
        """
        policy = None if self.mode == "ignore" else OverlapPolicy(self.mode)
        if self.brackets[0] not in line:
            return MarkedLine([line], [], policy, location)
        segments: list[str] = []
        parser = _TagParser(location)
        for is_tag, text in self._split_line(line, location):
            if is_tag:
                parser.parse_tag(text, len(segments))
            elif text:
                segments.append(text)
        return MarkedLine(segments, parser.finish_line(), policy, location)

    def _split_line(self, line: str, location: str) -> Iterator[tuple[bool, str]]:
        """Yield whether each piece of `line` is a tag, and the piece. A tag is yielded without its brackets."""
        opening, closing = self.brackets
        position = 0
        while (start := line.find(opening, position)) >= 0:
            content_start = start + len(opening)
            end = line.find(closing, content_start)
            if end < 0:
                raise ValidationError(
                    f'{location}: malformed markup: "{opening}" in column {start + 1} has no "{closing}"'
                    + ("; write a literal one as &lt;" if opening == "<" else "")
                )
            yield False, line[position:start]
            position = end + len(closing)
            is_tag = bool(_TAG_START_PATTERN.match(line, content_start))
            yield is_tag, line[content_start:end] if is_tag else line[start:position]
        yield False, line[position:]


class _TagParser:
    """Builds the elements of one line from its tags. `location` is the name of the line in an error message."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._elements: list[_Element] = []
        self._open_elements: list[_Element] = []

    def parse_tag(self, content: str, segment_count: int) -> None:
        """Process the `content` between the brackets of a tag that follows `segment_count` text segments."""
        content = content.rstrip(" \t")
        is_closing = content.startswith("/")
        is_empty = content.endswith("/")
        if is_closing and is_empty:
            raise ValidationError(f"{self._location}: malformed markup: <{content}> is both a closing and an empty tag")
        name, attributes = self._parse_name_and_attributes(content)
        if not is_closing:
            self._open_elements.append(_Element(name, attributes, segment_count, segment_count))
        if is_closing or is_empty:
            if not self._open_elements:
                raise ValidationError(f"{self._location}: malformed markup: </{name}> has no opening tag")
            element = self._open_elements.pop()
            if element.name != name:
                raise ValidationError(f"{self._location}: malformed markup: <{element.name}> is closed by </{name}>")
            self._elements.append(element._replace(end_segment=segment_count))

    def finish_line(self) -> list[_Element]:
        """Return the elements in the order of their closing tags, or raise ValidationError if one is still open."""
        if self._open_elements:
            raise ValidationError(f"{self._location}: malformed markup: <{self._open_elements[-1].name}> is not closed")
        return self._elements

    def _parse_name_and_attributes(self, content: str) -> tuple[str, dict[str, str]]:
        """Parse a tag as an empty element. Escapes are kept, since an escaped "||" separates no alternatives."""
        results = []
        parser = expat.ParserCreate()
        parser.StartElementHandler = lambda name, attributes: results.append((name, attributes))
        escaped = content.strip("/").replace("&", "&amp;").replace("<", "&lt;")
        try:
            parser.Parse(f"<{escaped}/>", True)
        except expat.ExpatError as error:
            raise ValidationError(
                f"{self._location}: malformed markup: invalid tag <{content}>: {expat.ErrorString(error.code)}"
            ) from None
        return results[0]
