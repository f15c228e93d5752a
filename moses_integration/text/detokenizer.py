"""The typography of detokenised text: the spacing between tokens and the surface forms of punctuation.

Both are learned from a corpus, with rules as a fallback. Spacing depends on the *edge classes* of two adjacent tokens
(`classify_edges`) and, for a quotation mark, on whether it opens, closes or is an apostrophe (`QuoteRole`).
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from itertools import pairwise

import regex

from moses_integration.text.normalizer import DOUBLE_QUOTES, NORMALIZED_FORMS, SINGLE_QUOTES, UNSPACED_SCRIPTS
from moses_integration.text.tokenizer import Token

QUOTES = frozenset("\"'" + DOUBLE_QUOTES + SINGLE_QUOTES)
_MIN_EXAMPLES = 3
_MIN_MAJORITY_RATIO = 5
_WORD_CLASS = "a"
_NUMBER_CLASS = "0"
_UNSPACED_CLASS = "字"
_UNSPACED_PATTERN = regex.compile(f"[{UNSPACED_SCRIPTS}]")
_ELISION_PATTERN = regex.compile(r"(?i)[cdjlmnst]|\w*qu|aujourd|(?:a|da|de|ne|su|que)ll")
_CLITIC_PATTERN = regex.compile(r"(?i)[stmdn]|re|ve|ll")
_CLOSING_PUNCTUATION = frozenset(".,;:!?)]}")
_NO_SPACE_BEFORE = frozenset(".,;:!?%‰°²³™®…।॥؟،؛۔։") | {"..."}
_NO_SPACE_AFTER = frozenset("¿¡$£¥₹#") | {_WORD_CLASS + "'"}
_NO_SPACE_AROUND = frozenset("/\\_。，、：；？！")
_SPACE_BEFORE_IN_FRENCH = frozenset(";:!?%")


class QuoteRole(Enum):
    """The function of a quotation mark."""

    OPENING = "opening"
    CLOSING = "closing"
    APOSTROPHE = "apostrophe"


def has_alphanumeric(token: str) -> bool:
    """Test whether `token` contains a letter or a digit."""
    return token.isalnum() or any(map(str.isalnum, token))


def infer_roles_from_spacing(tokens: Sequence[Token]) -> list[QuoteRole | None]:
    """Infer the role of each quotation mark of a raw line, mainly from the side on which it has a space.

    Args:
        tokens: The line's tokens, with their original spacing.

    Returns:
        The role of each token, or None if it is not a quotation mark.
    """
    hints: list[QuoteRole | None] = [None] * len(tokens)
    for position, token in enumerate(tokens):
        if token.text not in QUOTES:
            continue
        next_token = tokens[position + 1] if position + 1 < len(tokens) else None
        has_left_boundary = (
            position == 0 or bool(token.space_before) or tokens[position - 1].text in ("(", "[", "{", "-")
        )
        has_right_boundary = (
            next_token is None or bool(next_token.space_before) or next_token.text in _CLOSING_PUNCTUATION
        )
        if has_left_boundary != has_right_boundary:
            hints[position] = QuoteRole.OPENING if has_left_boundary else QuoteRole.CLOSING
        elif has_left_boundary and token.surface in "«»":
            hints[position] = QuoteRole.OPENING if token.surface == "«" else QuoteRole.CLOSING
    return infer_quote_roles([token.text for token in tokens], hints)


def infer_quote_roles(words: Sequence[str], hints: Sequence[QuoteRole | None]) -> list[QuoteRole | None]:
    """Infer the role of each quotation mark of a tokenised sentence.

    >>> [role and role.value for role in infer_quote_roles(['"', "the", "states", "'", "rights", '"'], [None] * 6)]
    ['opening', None, None, 'apostrophe', None, 'closing']

    Args:
        words: The tokens.
        hints: The known role of each token, or None. Quotation marks without a hint open and close alternately.

    Returns:
        The role of each token, or None if it is not a quotation mark.
    """
    roles: list[QuoteRole | None] = [None] * len(words)
    positions = [position for position, word in enumerate(words) if word in QUOTES]
    if not positions:
        return roles
    quotes = [NORMALIZED_FORMS.get(words[position], words[position]) for position in positions]
    remaining_single_quotes = quotes.count("'")
    last_word_position = max((position for position, word in enumerate(words) if has_alphanumeric(word)), default=-1)
    is_open = {'"': False, "'": False}
    for position, quote in zip(positions, quotes, strict=True):
        if hints[position]:
            is_opening = hints[position] is QuoteRole.OPENING
        else:
            is_final = position > last_word_position or words[position + 1] in _CLOSING_PUNCTUATION
            is_apostrophe = quote == "'" and _is_likely_apostrophe(words, position, remaining_single_quotes)
            is_opening = not (is_open[quote] or is_final or is_apostrophe)
        remaining_single_quotes -= quote == "'"
        follows_word = position > 0 and has_alphanumeric(words[position - 1])
        if (
            quote == "'"
            and not is_opening
            and follows_word
            and (not is_open[quote] or is_word_internal_apostrophe(words, position))
        ):
            roles[position] = QuoteRole.APOSTROPHE
        else:
            roles[position] = QuoteRole.OPENING if is_opening else QuoteRole.CLOSING
            is_open[quote] = is_opening
    return roles


def _is_likely_apostrophe(words: Sequence[str], position: int, remaining_single_quotes: int) -> bool:
    """Test whether the single quote at `position` opens no quotation. `remaining_single_quotes` includes it."""
    if position == 0:
        return False
    is_unpaired = remaining_single_quotes == 1 or (
        remaining_single_quotes % 2 == 1 and words[position - 1].endswith("s")
    )
    return is_unpaired or words[position] == "’" or is_word_internal_apostrophe(words, position)


def is_word_internal_apostrophe(words: Sequence[str], position: int) -> bool:
    """Test whether the apostrophe at `position` of `words` marks an elision (``l ’ eau``) or a clitic (``it ’ s``)."""
    if not 0 < position < len(words) - 1 or not words[position + 1][:1].isalpha():
        return False
    return bool(
        _ELISION_PATTERN.fullmatch(words[position - 1])
        or (has_alphanumeric(words[position - 1]) and _CLITIC_PATTERN.fullmatch(words[position + 1]))
    )


@lru_cache(maxsize=1 << 16)
def classify_edges(surface: str, role: QuoteRole | None) -> tuple[str, str]:
    """Return the classes of a token's left and right edge, which determine the spacing next to it.

    >>> classify_edges("l’", None), classify_edges("1990", None), classify_edges("«", QuoteRole.OPENING)
    (('a', "a'"), ('0', '0'), ('opening«', 'opening«'))

    Args:
        surface: The token's surface form.
        role: Its role, if it is a quotation mark.

    Returns:
        The two classes. A punctuation token is its own class; a word's depends on its first or last character.
    """
    if role:
        return role.value + surface, role.value + surface
    if not has_alphanumeric(surface):
        return surface, surface
    first, last = (
        _classify_character(NORMALIZED_FORMS.get(character, character)[0]) for character in (surface[0], surface[-1])
    )
    classes = _WORD_CLASS, _NUMBER_CLASS, _UNSPACED_CLASS
    return first if first in classes else first + _WORD_CLASS, last if last in classes else _WORD_CLASS + last


def _classify_character(character: str) -> str:
    """Return the edge class of a digit or a letter, or else `character` itself."""
    if character.isdecimal():
        return _NUMBER_CLASS
    if _UNSPACED_PATTERN.match(character):
        return _UNSPACED_CLASS
    if unicodedata.category(character)[0] in "LM":
        return _WORD_CLASS
    return character


@dataclass(frozen=True)
class Typography:
    """The typographic conventions of a corpus. Unseen cases follow the conventions that most languages share.

    The field names are stored in the header of a model's recaser file.

    Attributes:
        language: The canonical language code.
        spellings: The most frequent surface form of each normalised punctuation mark. The key starts with the mark's
            role, if it has one.
        between: The spacing between two edge classes. The key is the two classes, separated by a space.
        before: The spacing before an edge class, whatever precedes it.
        after: The spacing after an edge class, whatever follows it.
        has_commas_outside: Whether a comma follows a closing quotation mark instead of preceding it.
    """

    language: str
    spellings: Mapping[str, str] = field(default_factory=dict)
    between: Mapping[str, str] = field(default_factory=dict)
    before: Mapping[str, str] = field(default_factory=dict)
    after: Mapping[str, str] = field(default_factory=dict)
    has_commas_outside: bool = False

    @classmethod
    def train(cls, language: str, lines: Iterable[Sequence[Token]]) -> Typography:
        """Learn the conventions of `language` from raw `lines`, tokenised with their original spacing."""
        surface_counts: dict[str, Counter[str]] = defaultdict(Counter)
        spacing_counts: Counter[tuple[str, str, str]] = Counter()
        for tokens in lines:
            roles = infer_roles_from_spacing(tokens)
            for token, role in zip(tokens, roles, strict=True):
                if role or token.text in ("-", "..."):
                    surface_counts[_make_key(token.text, role)][token.surface] += 1
                elif "'" in token.text and len(token.text) == len(token.surface):
                    surface_counts[_make_key("'", QuoteRole.APOSTROPHE)][token.surface[token.text.index("'")]] += 1
            edges = map(classify_edges, (token.surface for token in tokens), roles, strict=True)
            spacing_counts.update(
                (left[1], right[0], token.space_before)
                for (left, right), token in zip(pairwise(edges), tokens[1:], strict=True)
            )
        between: dict[str, Counter[str]] = defaultdict(Counter)
        before: dict[str, Counter[str]] = defaultdict(Counter)
        after: dict[str, Counter[str]] = defaultdict(Counter)
        commas_inside = commas_outside = 0
        for (left, right, spacing), count in spacing_counts.items():
            commas_inside += count * (left == "," and right.startswith(QuoteRole.CLOSING.value))
            commas_outside += count * (right == "," and left.startswith(QuoteRole.CLOSING.value))
            between[f"{left} {right}"][spacing] += count
            # Next to another punctuation mark, the spacing may be caused by that mark.
            if left in (_WORD_CLASS, _NUMBER_CLASS):
                before[right][spacing] += count
            if right in (_WORD_CLASS, _NUMBER_CLASS):
                after[left][spacing] += count
        has_commas_outside = commas_outside >= max(_MIN_EXAMPLES, _MIN_MAJORITY_RATIO * commas_inside)
        return cls(
            language,
            _match_quote_pairs(_select_most_frequent(surface_counts)),
            _select_most_frequent(between),
            _select_most_frequent(before),
            _select_most_frequent(after),
            has_commas_outside,
        )

    @property
    def is_trained(self) -> bool:
        """Whether any spacing was learned from a corpus."""
        return bool(self.between)

    def get_surface_form(self, word: str, role: QuoteRole | None) -> str | None:
        """Look up how the corpus writes a punctuation mark, or a word with an apostrophe.

        Args:
            word: The normalised token.
            role: Its role, if it is a quotation mark.

        Returns:
            The surface form, or None if none was learned.
        """
        if role or word in ("-", "..."):
            return self.spellings.get(_make_key(word, role))
        if "'" in word and (apostrophe := self.spellings.get(_make_key("'", QuoteRole.APOSTROPHE))):
            return word.replace("'", apostrophe)
        return None

    def get_spacing(self, left: str, right: str, is_word_internal: bool = False) -> str:
        """Choose the whitespace between two tokens.

        Args:
            left: The class of the first token's right edge, from `classify_edges`.
            right: The class of the second token's left edge.
            is_word_internal: Whether the tokens are parts of one word. They are joined unless `between` has the pair.

        Returns:
            A space, a no-break space, or the empty string.
        """
        if (spacing := self.between.get(f"{left} {right}")) is not None:
            return spacing
        if is_word_internal or left == right == _UNSPACED_CLASS:
            return ""
        candidates = (
            self.after.get(left, self._get_default_after(left)),
            self.before.get(right, self._get_default_before(right)),
        )
        return "" if "" in candidates else max(candidates)  # a no-break space takes precedence over a space

    def _get_default_before(self, edge: str) -> str:
        """Return the rule-based spacing before the class `edge`."""
        if self.language == "fr" and (edge in _SPACE_BEFORE_IN_FRENCH or edge == f"{QuoteRole.CLOSING.value}»"):
            return " "
        if self.language == "en" and edge == "'" + _WORD_CLASS:
            return ""
        is_closing = (
            edge.startswith((QuoteRole.CLOSING.value, QuoteRole.APOSTROPHE.value)) or _get_category(edge) == "Pe"
        )
        return (
            "" if is_closing or edge in _NO_SPACE_BEFORE or edge in _NO_SPACE_AROUND or edge.startswith("..") else " "
        )

    def _get_default_after(self, edge: str) -> str:
        """Return the rule-based spacing after the class `edge`."""
        if self.language == "fr" and edge == f"{QuoteRole.OPENING.value}«":
            return " "
        is_opening = edge.startswith(QuoteRole.OPENING.value) or _get_category(edge) == "Ps"
        return "" if is_opening or edge in _NO_SPACE_AFTER or edge in _NO_SPACE_AROUND else " "


def _get_category(edge: str) -> str | None:
    """Return the Unicode general category of `edge` if it is a single character."""
    return unicodedata.category(edge) if len(edge) == 1 else None


def _make_key(punctuation: str, role: QuoteRole | None) -> str:
    """Return the key of `punctuation` in `Typography.spellings`."""
    return role.value + punctuation if role else punctuation


def _select_most_frequent[Key](counts: Mapping[Key, Counter[str]]) -> dict[Key, str]:
    """Return the most frequent value of each key that has at least `_MIN_EXAMPLES` examples."""
    return {key: counter.most_common(1)[0][0] for key, counter in counts.items() if counter.total() >= _MIN_EXAMPLES}


def _match_quote_pairs(surface_forms: dict[str, str]) -> dict[str, str]:
    """Make both quotes of a pair straight unless both are typographic. A mixed corpus can give one of each."""
    for quote in "\"'":
        keys = _make_key(quote, QuoteRole.OPENING), _make_key(quote, QuoteRole.CLOSING)
        forms = [surface_forms.get(key) for key in keys]
        if any(forms) and (None in forms or quote in forms):
            surface_forms |= dict.fromkeys(keys, quote)
    return surface_forms
