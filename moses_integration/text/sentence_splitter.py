"""Splitting a paragraph into sentences.

The tokeniser has already distinguished a sentence-final full stop from that of an abbreviation, by the nonbreaking
prefixes that Moses' split-sentences.perl uses.
"""

from collections.abc import Sequence

from moses_integration.text.detokenizer import QuoteRole, has_alphanumeric, infer_roles_from_spacing
from moses_integration.text.tokenizer import Token

SENTENCE_ENDS = frozenset(".?!。？！।॥؟۔։።") | {"..."}
_UNSPACED_SENTENCE_ENDS = frozenset("。？！")
_GREEK_QUESTION_MARK = ";"
_CLOSING_BRACKETS = frozenset(")]}」』）")


def split_sentences(tokens: Sequence[Token], language: str) -> list[Sequence[Token]]:
    """Split a line into sentences.

    >>> from moses_integration.text.tokenizer import Tokenizer
    >>> tokens = Tokenizer("en").tokenize_with_spacing('"Why?" asked Dr. Lee. "Ask them." Nobody did.')
    >>> [len(sentence) for sentence in split_sentences(tokens, "en")]
    [8, 5, 3]

    Args:
        tokens: The line's tokens, with their original spacing.
        language: The canonical language code.

    Returns:
        The tokens of each sentence. A line without tokens is one empty sentence.
    """
    terminators = SENTENCE_ENDS | {_GREEK_QUESTION_MARK} if language == "el" else SENTENCE_ENDS
    if not any(token.text in terminators for token in tokens[:-1]):
        return [tokens]
    roles = infer_roles_from_spacing(tokens)
    sentences = []
    start = 0
    has_letters = False
    terminator = None
    for position, token in enumerate(tokens):
        is_closing = roles[position] in (QuoteRole.CLOSING, QuoteRole.APOSTROPHE) or token.text in _CLOSING_BRACKETS
        if token.text in terminators:
            terminator = token.text
        elif terminator and not is_closing and not token.text.startswith("</"):
            if (
                has_letters
                and (token.space_before or terminator in _UNSPACED_SENTENCE_ENDS)
                and _is_sentence_start(tokens, position)
            ):
                sentences.append(tokens[start:position])
                start = position
                has_letters = False
            terminator = None
        has_letters = has_letters or any(map(str.isalpha, token.text))
    return [*sentences, tokens[start:]]


def _is_sentence_start(tokens: Sequence[Token], position: int) -> bool:
    """Test whether the first word from `position` starts with an upper-case letter, or one of a caseless script."""
    for token in tokens[position : position + 4]:
        if token.text in (",", ";", ":"):
            break
        if has_alphanumeric(token.text) and not token.text.startswith("<"):
            return token.text[0].isalpha() and not token.text[0].islower()
    return False
