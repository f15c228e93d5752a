"""Serialisation of constraints as Moses' XML input, with the moses.ini sections under which Moses applies them.

Elements enclose their tokens where possible, since moses2 reads no other form. Spans that cross each other, and forced
translations whose order matters, are written as empty elements with a ``span`` attribute.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from moses_integration.config.reader import MosesConfig
from moses_integration.decoder.settings import DEFAULT_XML_BRACKETS
from moses_integration.decoder.source import Constraints, ForcedTranslation, OverlapPolicy
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.escapes import escape, escape_minimally

_BRACKETS_FOR_UNESCAPED_TEXT = ("|<", "|>")  # every model escapes "|", so no token contains these


class MosesInput(NamedTuple):
    """The files of one run of Moses.

    Attributes:
        content: Its standard input.
        config: The configuration under which it interprets `content`.
    """

    content: bytes
    config: MosesConfig


class _Element(NamedTuple):
    """An XML element over the tokens ``start:end``. `attributes` is empty or starts with a space."""

    start: int
    end: int
    name: str
    attributes: str = ""


def add_markup(
    plain_input: MosesInput, constraints: Sequence[Constraints], escaped: bool, is_moses2: bool = False
) -> MosesInput:
    """Add constraints to Moses' input.

    Moses has no equivalent of `OverlapPolicy.STRICT`, so that is written as ``exclusive``, which also guarantees that
    each forced translation is used.

    Args:
        plain_input: Lines of space-separated tokens, and a configuration without markup sections.
        constraints: The constraints of each line, or an empty sequence.
        escaped: Whether the model's target words have Moses' escapes.
        is_moses2: Whether to reject the constraints that moses2 does not implement.

    Returns:
        The input with markup, or `plain_input` if no line is constrained.

    Raises:
        ValidationError: If Moses cannot apply a constraint, or the forced translations have different policies.
    """
    if not any(constraints):
        return plain_input
    content, config = plain_input
    validate_forced_lengths(constraints, config.max_phrase_length)
    policy = _select_policy(constraints)
    sections = {"xml-input": [policy.value]}
    brackets = DEFAULT_XML_BRACKETS
    targets = (forced.target for sentence in constraints for forced in sentence.translations)
    if not escaped and (b"<" in content or any(">" in token for target in targets for token in target)):
        brackets = _BRACKETS_FOR_UNESCAPED_TEXT
        sections["xml-brackets"] = [" ".join(brackets)]
    lines = [line.split(" ") for line in content.decode().split("\n")[:-1]]
    if config.get_integer("distortion-limit", -1) < 0:  # Moses' cube pruning then ignores zones and walls
        sections["distortion-limit"] = [str(max(map(len, lines)))]

    marked_lines = []
    for index, (tokens, sentence) in enumerate(zip(lines, constraints, strict=True)):
        if not all(forced.target for forced in sentence.translations):
            raise ValidationError(f"sentence {index + 1} has an empty forced translation, which Moses cannot read")
        if is_moses2 and policy == OverlapPolicy.EXCLUSIVE:
            sentence = _remove_constant_probabilities(sentence)
        elements = _build_elements(sentence, escape if escaped else _escape_attribute_token)
        is_nested = policy != OverlapPolicy.CONSTRAINT and not _has_crossing_spans(elements)
        if is_moses2 and not (is_nested and brackets == DEFAULT_XML_BRACKETS and _has_only_plain_targets(sentence)):
            raise ValidationError(
                "moses2 supports no alternative translations, probabilities, crossing spans, unescaped angle brackets "
                "or `xml_input`=constraint; use moses or the built-in decoder"
            )
        marked_lines.append(_format_line(tokens, elements, sentence.walls, is_nested, brackets))
    return MosesInput("\n".join([*marked_lines, ""]).encode(), config.with_sections(sections))


def validate_forced_lengths(constraints: Sequence[Constraints], max_phrase_length: int) -> None:
    """Check that Moses does not silently drop a forced translation because of its length.

    Args:
        constraints: The constraints of each sentence.
        max_phrase_length: The model's maximum length of a source phrase.

    Raises:
        ValidationError: If the source span of a forced translation is longer than `max_phrase_length`.
    """
    for index, sentence in enumerate(constraints):
        sentence.validate_forced_lengths(max_phrase_length, f"sentence {index + 1}")


def _select_policy(constraints: Sequence[Constraints]) -> OverlapPolicy:
    """Return the value of ``[xml-input]``, which applies to all forced translations of a run."""
    policies = {
        OverlapPolicy.EXCLUSIVE if forced.policy == OverlapPolicy.STRICT else OverlapPolicy(forced.policy)
        for sentence in constraints
        for forced in sentence.translations
    }
    if len(policies) > 1:
        raise ValidationError(
            f"Moses applies one policy to all forced translations, got {' and '.join(sorted(policies))}; "
            "pass `xml_input`=exclusive, or use the built-in decoder"
        )
    return policies.pop() if policies else OverlapPolicy.EXCLUSIVE


def _escape_attribute_token(token: str) -> str:
    """Escape a target token of an unescaped model. A quotation mark would end the attribute."""
    return escape(token) if '"' in token else escape_minimally(token)


def _build_elements(constraints: Constraints, escape_token: Callable[[str], str]) -> list[_Element]:
    """Return an element for each zone, and then one for the forced translations of each span."""
    alternatives: dict[tuple[int, int], list[ForcedTranslation]] = defaultdict(list)
    for forced in constraints.translations:
        alternatives[forced.start, forced.end].append(forced)
    elements = [_Element(start, end, "zone") for start, end in constraints.zones]
    for (start, end), translations in alternatives.items():
        targets = " || ".join(" ".join(map(escape_token, forced.target)) for forced in translations)
        if targets.endswith(("\\", "=")):  # Moses would misread the closing quotation mark
            targets += " "
        attributes = f' translation="{targets}"'
        if any(forced.probability != 1 for forced in translations):
            attributes += f' prob="{"||".join(str(float(forced.probability)) for forced in translations)}"'
        elements.append(_Element(start, end, "n", attributes))
    return elements


def _has_crossing_spans(elements: Sequence[_Element]) -> bool:
    return any(left.start < right.start < left.end < right.end for left in elements for right in elements)


def _remove_constant_probabilities(constraints: Constraints) -> Constraints:
    """Set exclusive translations' probabilities to 1 if no two overlap, since each is then in every hypothesis."""
    translations = sorted(constraints.translations, key=lambda forced: forced.start)
    if any(right.start < left.end for left, right in pairwise(translations)):
        return constraints
    return replace(constraints, translations=[forced._replace(probability=1.0) for forced in translations])


def _has_only_plain_targets(constraints: Constraints) -> bool:
    """Return whether each forced span has one translation, with the probability 1."""
    spans = {forced[:2] for forced in constraints.translations if forced.probability == 1}
    return len(spans) == len(constraints.translations)


def _format_line(
    tokens: list[str], elements: list[_Element], walls: Iterable[int], is_nested: bool, brackets: tuple[str, str]
) -> str:
    """Insert tags between `tokens`. Unless `is_nested`, the `elements` precede them in order, with ``span``."""
    closing_tags: dict[int, list[str]] = defaultdict(list)
    other_tags: dict[int, list[str]] = defaultdict(list, {position: ["wall/"] for position in walls})
    if is_nested:
        for start, end, name, attributes in sorted(elements, key=lambda element: (element.start, -element.end)):
            other_tags[start].append(name + attributes)
            closing_tags[end].insert(0, f"/{name}")
    else:
        other_tags[0] += [f'{name}{attributes} span="{start}-{end - 1}"/' for start, end, name, attributes in elements]
    pieces = []
    for position in range(len(tokens) + 1):
        pieces += [tag.join(brackets) for tag in (*closing_tags[position], *other_tags[position])]
        pieces += tokens[position : position + 1]
    return " ".join(pieces)
