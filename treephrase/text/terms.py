"""Occurrences of glossary terms in a sentence, and their positions in its translation."""

from collections.abc import Sequence
from typing import NamedTuple

from moses_integration.text.tokenizer import Token


class TargetTerm(NamedTuple):
    """One translation of a term.

    Attributes:
        text: Its text in the glossary.
        tokens: The tokens of `text`, with their case, surface forms and spacing.
        words: The same tokens in the model's case.
        is_verbatim: Whether it copies the source text, and so is not capitalised at the start of a sentence.
    """

    text: str
    tokens: Sequence[Token]
    words: list[str]
    is_verbatim: bool


class TermMatch(NamedTuple):
    """An occurrence of a term.

    Attributes:
        start: The position of its first token in the input sentence.
        end: The exclusive end of its tokens.
        targets: Its alternative translations.
    """

    start: int
    end: int
    targets: Sequence[TargetTerm]

    @property
    def positions(self) -> range:
        """The positions of its tokens in the input sentence."""
        return range(self.start, self.end)


class TermToken(NamedTuple):
    """A token of a translation that belongs to a term, and so takes its spelling from the glossary.

    Attributes:
        target: The term's translation.
        offset: The index of the token in it.
    """

    target: TargetTerm
    offset: int

    @property
    def token(self) -> Token:
        """The token as the glossary spells it."""
        return self.target.tokens[self.offset]


def find_subsequence(words: Sequence[str | None], expected: list[str]) -> int | None:
    """Return the first index at which `words` has the consecutive items `expected`, or None."""
    starts = range(len(words) - len(expected) + 1)
    return next((start for start in starts if words[start : start + len(expected)] == expected), None)


def locate_terms(
    words: Sequence[str], positions: Sequence[int], matches: Sequence[TermMatch]
) -> list[TermToken | None]:
    """Find the translations of terms in one target phrase.

    Args:
        words: The target phrase, in the model's case.
        positions: The input positions of its source tokens.
        matches: The terms of its sentence.

    Returns:
        For each of `words`, its part in a term, if any. A longer alternative precedes one that it contains.
    """
    term_tokens: list[TermToken | None] = [None] * len(words)
    unassigned: list[str | None] = list(words)
    for match in matches:
        if match.start not in positions:
            continue
        for target in sorted(match.targets, key=lambda target: -len(target.words)):
            if (start := find_subsequence(unassigned, target.words)) is not None:
                for offset in range(len(target.words)):
                    term_tokens[start + offset] = TermToken(target, offset)
                    unassigned[start + offset] = None
                break
    return term_tokens
