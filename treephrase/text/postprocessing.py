"""Post-processing of translations: recasing, the surface forms of punctuation, and detokenization.

The recaser and the typography model of the training corpus decide, if the model has them. A *copied* token, which is
identical to a source token of its phrase, can instead take that token's case, surface form and spacing. A token of
a glossary term takes them from the glossary.

A *placeholder* is a URL, an e-mail address, a markup tag or a format field, which must survive translation unchanged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from moses_integration.decoder.nbest_lists import TracePhrase
from moses_integration.decoder.source import SourceSentence
from moses_integration.text.detokenizer import (
    QUOTES,
    QuoteRole,
    Typography,
    classify_edges,
    has_alphanumeric,
    infer_quote_roles,
    infer_roles_from_spacing,
    is_word_internal_apostrophe,
)
from moses_integration.text.normalizer import PLACEHOLDER_SPACE, is_placeholder
from moses_integration.text.recaser import RecasedWord, Recaser
from moses_integration.text.sentence_splitter import SENTENCE_ENDS
from moses_integration.text.tokenizer import Token
from moses_integration.text.truecaser import capitalize_word, to_lowercase, to_uppercase
from treephrase.text.terms import TermMatch, TermToken, locate_terms

_LANGUAGE_SPACED_PUNCTUATION = frozenset(";:!?%")  # its spacing depends on the language
_CORPUS_SPACED_PUNCTUATION = (
    _LANGUAGE_SPACED_PUNCTUATION | QUOTES | frozenset(".,-") | {"..."}
)  # `Typography` learns it
_SYMBOLS = frozenset("/\\&+*=@#_~^|°")
_MIN_ALL_CAPS_LETTERS = 12  # of a source sentence that is treated as an upper-case heading


class OutputToken(NamedTuple):
    """A token of a translation.

    Attributes:
        text: The token in the model's case.
        source_position: If the token is copied, the position of the source token in the input sentence.
        term: Its part in the translation of a glossary term, if any.
    """

    text: str
    source_position: int | None
    term: TermToken | None = None


class OutputSentence(NamedTuple):
    """A translation with its source.

    Attributes:
        tokens: The tokens of the translation.
        source: The tokens of the input sentence, which `OutputToken.source_position` indexes.
    """

    tokens: Sequence[OutputToken]
    source: Sequence[Token] = ()


def find_copied_tokens(
    sentence: SourceSentence, phrases: Sequence[TracePhrase], keep_placeholders: bool, terms: Sequence[TermMatch] = ()
) -> list[OutputToken]:
    """Match the tokens of a translation to identical source tokens of the same phrase.

    Args:
        sentence: The source sentence that was decoded.
        phrases: The phrases of its translation, in target order.
        keep_placeholders: Whether the result must have exactly the placeholders of the source, outside `terms`.
        terms: The glossary terms of the sentence.

    Returns:
        The tokens of the translation, each with the input position of the source token that it copies, if any.
    """
    decoder_tokens = sentence.tokens
    input_tokens = sentence.original
    permutation = sentence.permutation
    term_positions = {position for match in terms for position in match.positions}
    output = []
    for phrase in phrases:
        unmatched_positions = permutation[phrase.start : phrase.end]
        words = phrase.words
        if len(unmatched_positions) == 1 and words == [decoder_tokens[phrase.start]]:
            words = [input_tokens[unmatched_positions[0]]]  # a copied token must lose its source annotation
        phrase_tokens = [
            OutputToken(word, _pop_matching_position(unmatched_positions, input_tokens, word)) for word in words
        ]
        if terms:
            term_tokens = locate_terms(words, permutation[phrase.start : phrase.end], terms)
            phrase_tokens = [token._replace(term=term) for token, term in zip(phrase_tokens, term_tokens, strict=True)]
            unmatched_positions = [position for position in unmatched_positions if position not in term_positions]
        if keep_placeholders:
            missing = [
                OutputToken(input_tokens[position], position)
                for position in unmatched_positions
                if is_placeholder(input_tokens[position])
            ]
            phrase_tokens = (
                missing if missing and phrase.end - phrase.start == 1 else _restore_placeholders(phrase_tokens, missing)
            )
        output += phrase_tokens
    return _sort_tags(output) if keep_placeholders else output


def _sort_tags(tokens: list[OutputToken]) -> list[OutputToken]:
    """Put the markup tags of `tokens` in source order, at the same set of positions, so that they still nest."""
    tag_indices = [
        index for index, token in enumerate(tokens) if token.text.startswith("<") and is_placeholder(token.text)
    ]
    tags = sorted((tokens[index] for index in tag_indices), key=lambda token: token.source_position or 0)
    tags_by_index = dict(zip(tag_indices, tags, strict=True))
    return [tags_by_index.get(index, token) for index, token in enumerate(tokens)]


def _pop_matching_position(positions: list[int], input_tokens: Sequence[str], word: str) -> int | None:
    """Remove and return the first of `positions` whose input token is `word`. All quotation marks match each other."""
    for position in positions:
        if input_tokens[position] == word or (word in QUOTES and input_tokens[position] in QUOTES):
            positions.remove(position)
            return position
    return None


def _restore_placeholders(tokens: list[OutputToken], missing: list[OutputToken]) -> list[OutputToken]:
    """Remove the placeholders of a target phrase that are not in the source, and insert the `missing` ones.

    A missing placeholder replaces a removed one if there is any, and otherwise goes to the end of the phrase.
    """
    restored = []
    for token in tokens:
        if token.source_position is not None or token.term or not is_placeholder(token.text):
            restored.append(token)
        elif missing:
            restored.append(missing.pop(0))
    return restored + missing


@dataclass(frozen=True)
class Postprocessor:
    """Converts the tokens of translations to text.

    Attributes:
        typography: The target side's conventions for punctuation and spacing.
        recaser: Restores the case of a lower-cased model's output.
        case: The model's casing mode.
        restores_case: False if the tokens keep the case that the model gave them.
        changes_language: Whether the source and the target language differ.
    """

    typography: Typography
    recaser: Recaser | None = None
    case: str = "keep"
    restores_case: bool = False
    changes_language: bool = True

    def __call__(self, sentences: Sequence[OutputSentence]) -> list[str]:
        """Return each of `sentences` as recased and detokenized text."""
        sentences = [self._fix_quote_punctuation(*sentence) for sentence in sentences]
        recased_sentences: Sequence[Sequence[RecasedWord] | None] = [None] * len(sentences)
        if self.recaser and self.case == "lower":
            recased_sentences = self.recaser([[token.text for token in sentence.tokens] for sentence in sentences])
        return [
            self._format_sentence(*sentence, recased)
            for sentence, recased in zip(sentences, recased_sentences, strict=True)
        ]

    def _fix_quote_punctuation(self, tokens: Sequence[OutputToken], source: Sequence[Token]) -> OutputSentence:
        """Move commas after closing quotes if the corpus does so, and drop quotes that translate a possessive."""
        if not any(token.text in QUOTES for token in tokens):
            return OutputSentence(tokens, source)
        source_roles = infer_roles_from_spacing(source)
        fixed: list[OutputToken] = []
        for token, role in zip(tokens, _infer_output_roles(tokens, source), strict=True):
            if (
                token.text == '"'
                and token.source_position
                and _is_possessive(source, source_roles, token.source_position)
            ):
                continue
            follows_comma = bool(fixed) and fixed[-1].text == ","
            if follows_comma and role is QuoteRole.CLOSING and self.typography.has_commas_outside:
                fixed.insert(-1, token)
            elif not (follows_comma and token == OutputToken(",", None)):  # skips a duplicate of a moved comma
                fixed.append(token)
        return OutputSentence(fixed, source)

    def _format_sentence(
        self, tokens: Sequence[OutputToken], source: Sequence[Token], recased: Sequence[RecasedWord] | None
    ) -> str:
        """Restore the case and the surface forms of `tokens`, and join them."""
        roles = _infer_output_roles(tokens, source)
        cased = self.restore_case(tokens, source, recased)
        surface_forms = [self._get_surface_form(*fields, source) for fields in zip(tokens, cased, roles, strict=True)]
        edge_classes = list(map(classify_edges, surface_forms, roles, strict=True))
        words = [token.text for token in tokens]
        pieces = surface_forms[:1]
        for index in range(1, len(tokens)):
            spacing = self._get_source_spacing(tokens[index - 1], tokens[index], source)
            if spacing is None:
                is_word_internal = roles[index - 1] is QuoteRole.APOSTROPHE and is_word_internal_apostrophe(
                    words, index - 1
                )
                spacing = self.typography.get_spacing(
                    edge_classes[index - 1][1], edge_classes[index][0], is_word_internal
                )
            pieces += [spacing, surface_forms[index]]
        return "".join(pieces)

    def restore_case(
        self, tokens: Sequence[OutputToken], source: Sequence[Token] = (), recased: Sequence[RecasedWord] | None = None
    ) -> list[str]:
        """Restore the case of one translation, and capitalize the start of each sentence in it.

        Args:
            tokens: The tokens of the translation.
            source: The tokens of the input sentence. It may be empty if no token is copied.
            recased: The recaser's prediction for each token, if there is a recaser.

        Returns:
            The text of each token, which is unchanged unless `restores_case` is set.
        """
        if not self.restores_case:
            return _apply_term_case(tokens, [token.text for token in tokens])
        language = self.typography.language
        cased = self._restore_mid_sentence_case(tokens, source, recased)
        if _is_all_caps(source):
            cased = [
                to_uppercase(word, language) if token.source_position is None else word
                for token, word in zip(tokens, cased, strict=True)
            ]
        cased = _apply_term_case(tokens, cased)
        source_start = _find_first_word([token.text for token in source])
        for index in self._iter_sentence_starts(tokens, source):
            _, position, term = tokens[index]
            if term and (term.target.is_verbatim or term.offset):
                continue
            copies_source_start = (
                position is not None and position == source_start and cased[index] == source[position].text
            )
            if (
                not copies_source_start
                and cased[index] == to_lowercase(cased[index], language)
                and not is_placeholder(cased[index])
            ):
                cased[index] = capitalize_word(cased[index], language)
        return cased

    def _restore_mid_sentence_case(
        self, tokens: Sequence[OutputToken], source: Sequence[Token], recased: Sequence[RecasedWord] | None
    ) -> list[str]:
        """Return each token in the case that it would have inside a sentence.

        A copied token takes the case of its source token, unless that may be capitalized only because it starts the
        sentence, or the recaser has learned that the two languages case the word differently.
        """
        source_start = _find_first_word([token.text for token in source])
        target_start = _find_first_word([token.text for token in tokens])
        cased = [token.text for token in recased or tokens]
        for index, (word, position, _) in enumerate(tokens):
            if position is None or not has_alphanumeric(word):
                continue
            has_initial_capital = position == source_start and source[position].text.istitle()
            if recased:
                ignores_source_case = recased[index].differs_from_source or (
                    has_initial_capital and recased[index].is_known
                )
            else:
                ignores_source_case = self.case != "lower" and has_initial_capital and index != target_start
            if not ignores_source_case or is_placeholder(word):
                cased[index] = source[position].text
        return cased

    def _iter_sentence_starts(self, tokens: Sequence[OutputToken], source: Sequence[Token]) -> Iterator[int]:
        """Yield the index of the first word, and of each token that starts a further sentence or direct speech."""
        if (first_index := _find_first_word([token.text for token in tokens])) is not None:
            yield first_index
        for index, (previous, token) in enumerate(pairwise(tokens), 1):
            follows_sentence_end = previous.text in SENTENCE_ENDS and previous.text != "..."
            starts_speech = (
                previous.source_position
                and token.source_position != previous.source_position + 1
                and _starts_direct_speech(source, previous.source_position)
            )
            if starts_speech or (follows_sentence_end and token.source_position is None and not self.recaser):
                yield index

    def _get_surface_form(self, token: OutputToken, cased: str, role: QuoteRole | None, source: Sequence[Token]) -> str:
        """Return the corpus' surface form of the recased token `cased`, or else that of the source token it copies."""
        if token.term:
            return token.term.token.surface if cased == token.term.token.text else cased
        source_token = None if token.source_position is None else source[token.source_position]
        if is_placeholder(token.text):
            return source_token.surface if source_token else cased.replace(PLACEHOLDER_SPACE, " ")
        if corpus_form := self.typography.get_surface_form(cased, role):
            return corpus_form
        if source_token and source_token.text == cased and not (role and self.typography.is_trained):
            return source_token.surface
        return cased

    def _get_source_spacing(self, left: OutputToken, right: OutputToken, source: Sequence[Token]) -> str | None:
        """Return the whitespace between `left` and `right` if the source or a term determines it, or else None."""
        if right.term and right.term.offset:
            return right.term.token.space_before
        words = {left.text, right.text}
        if left.source_position is not None and right.source_position == left.source_position + 1:
            is_word_internal = _is_word_internal(source, left.source_position) or _is_word_internal(
                source, left.source_position + 1
            )
            return (
                source[left.source_position + 1].space_before
                if is_word_internal or not words & self._target_spaced_punctuation
                else None
            )
        is_attached = _is_attached_symbol(source, left.source_position, 1) or _is_attached_symbol(
            source, right.source_position, -1
        )
        return "" if is_attached and not words & _CORPUS_SPACED_PUNCTUATION else None

    @property
    def _target_spaced_punctuation(self) -> frozenset[str]:
        """The punctuation that is spaced by the target's conventions, even between copied tokens."""
        if self.typography.is_trained:
            return _CORPUS_SPACED_PUNCTUATION
        return _LANGUAGE_SPACED_PUNCTUATION if self.changes_language else frozenset()


def _apply_term_case(tokens: Sequence[OutputToken], cased: list[str]) -> list[str]:
    """Return `cased`, the text of each of `tokens`, with the glossary's case for the tokens of terms."""
    return [token.term.token.text if token.term else word for token, word in zip(tokens, cased, strict=True)]


def _infer_output_roles(tokens: Sequence[OutputToken], source: Sequence[Token]) -> list[QuoteRole | None]:
    """Return the role of each quotation mark in `tokens`. A copied one has the role of its source token."""
    if not any(token.text in QUOTES for token in tokens):
        return [None] * len(tokens)
    source_roles = infer_roles_from_spacing(source)
    copied_roles = [None if token.source_position is None else source_roles[token.source_position] for token in tokens]
    return infer_quote_roles([token.text for token in tokens], copied_roles)


def _is_possessive(source: Sequence[Token], roles: Sequence[QuoteRole | None], position: int) -> bool:
    """Return whether the token at `position` is an apostrophe after an s, as in ``states'``."""
    return roles[position] is QuoteRole.APOSTROPHE and source[position - 1].text.endswith("s")


def _is_attached_symbol(source: Sequence[Token], position: int | None, offset: int) -> bool:
    """Return whether `position` has a tag or symbol with no space before its neighbor at `offset`, as in ``and/or``."""
    if position is None or not 0 <= position + offset < len(source):
        return False
    is_symbol = source[position].text in _SYMBOLS or source[position].text.startswith("<")
    is_adjacent = not source[max(position, position + offset)].space_before
    return is_symbol and is_adjacent and source[position + offset].text not in _CORPUS_SPACED_PUNCTUATION


def _starts_direct_speech(source: Sequence[Token], position: int) -> bool:
    """Return whether the token at `position` is a quotation mark between a colon or comma and a capitalized word."""
    if source[position].text not in QUOTES or position + 1 == len(source):
        return False
    return (
        source[position - 1].text in (":", ",")
        and bool(source[position].space_before)
        and source[position + 1].text.istitle()
    )


def _find_first_word(words: Sequence[str]) -> int | None:
    """Return the index of the first of `words` that is neither punctuation nor a tag, if there is one."""
    return next(
        (index for index, word in enumerate(words) if has_alphanumeric(word) and not word.startswith("<")), None
    )


def _is_all_caps(source: Sequence[Token]) -> bool:
    letters = "".join(token.text for token in source if token.text.isalpha())
    return len(letters) >= _MIN_ALL_CAPS_LETTERS and letters.isupper()


def _is_word_internal(source: Sequence[Token], position: int) -> bool:
    """Return whether `position` has punctuation with no space on either side, like a colon token in ``10:30``."""
    if not 0 < position < len(source) - 1 or source[position].text not in ":?!%'’":
        return False
    next_token = source[position + 1]
    return (
        not source[position].space_before
        and not next_token.space_before
        and (has_alphanumeric(next_token.text) or next_token.text == "/")
    )
