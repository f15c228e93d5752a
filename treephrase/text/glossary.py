"""A glossary: finding its terms in sentences, and constraining the decoder to their translations.

Terms are indexed by a *key*, their case-folded text without spaces, which does not depend on the tokeniser. Only the
terms whose key occurs in the input are compared exactly and tokenised, so a large glossary loads quickly.

>>> glossary = Glossary(["cluster", "cluster", "data file"], ["clúster", "clústeres", "archivo de datos"])
>>> [matches] = glossary.find_terms(Corpus.from_sentences([["Data", "file", "of", "the", "cluster"]]))
>>> [(match.start, match.end, [target.text for target in match.targets]) for match in matches]
[(0, 2, ['archivo de datos']), (4, 5, ['clúster', 'clústeres'])]
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from moses_integration.decoder.source import UNCONSTRAINED, ForcedTranslation, OverlapPolicy
from moses_integration.runtime.io import StrPath
from moses_integration.text.corpus import Corpus
from moses_integration.text.detokenizer import has_alphanumeric
from moses_integration.text.escapes import split_tokens, unescape
from moses_integration.text.normalizer import PLACEHOLDER_SPACE, Normalizer
from moses_integration.text.tokenizer import Token, Tokenizer, TokenizerV1
from moses_integration.text.truecaser import capitalize_word, to_lowercase
from treephrase.corpus.terms import read_terms
from treephrase.defaults import Side
from treephrase.text.pipeline import TextPipeline
from treephrase.text.source_text import SourceText
from treephrase.text.terms import TargetTerm, TermMatch

_TERM_PROBABILITY = 1e-4
"""The probability of a term as a phrase of its own. It is low, so that longer entries with the term can compete."""
_SEGMENT_PATTERN = re.compile(r"\w+|\S")
_SENTENCE_ENDS = frozenset(".:?!")
_NORMALIZER = Normalizer()


def _normalize_text(text: str) -> str:
    """Return `text` in NFC, with plain quotation marks and dashes, and without invisible characters."""
    if text.isascii():
        return text
    text = _NORMALIZER.normalize_for_splitting(_NORMALIZER.remove_invisible(text))
    return _NORMALIZER.normalize_token(text).replace(PLACEHOLDER_SPACE, " ")


def _compute_key(text: str) -> str:
    """Return the key of `text`. The key of a sequence of tokens is the concatenation of their keys."""
    if not text.isascii():
        text = _normalize_text(text).replace("İ", "i").replace("ı", "i")
    return "".join(text.casefold().split())


def split_segments(text: str, ignore_case: bool = False) -> list[str]:
    """Split text into runs of word characters and single other characters, which no tokenisation changes.

    >>> split_segments("L’Europe") == split_segments("L' Europe")
    True

    Args:
        text: Raw or tokenised text.
        ignore_case: Whether to fold the case of the result.

    Returns:
        The normalised segments.
    """
    segments = _SEGMENT_PATTERN.findall(_normalize_text(text))
    return list(map(_compute_key, segments)) if ignore_case else segments


class Glossary:
    """Term pairs for one model. Pairs with the same source are alternatives. It is thread-safe.

    Args:
        sources: The source term of each pair, as ordinary text.
        targets: The target term of each pair.
        pipeline: The model's text pipeline. Without one, terms must be tokenised and cased as the model's corpus was.
        raw: Whether the input is ordinary text. The tokenised input of a lower-cased model matches terms in any case.
    """

    def __init__(
        self, sources: Sequence[str], targets: Sequence[str], pipeline: TextPipeline | None = None, raw: bool = True
    ) -> None:
        self._sources = sources if pipeline else list(map(unescape, sources))
        self._targets = targets if pipeline else list(map(unescape, targets))
        self._pipeline = pipeline
        self._languages = pipeline.rule_languages if pipeline else ("", "")
        self._is_lowercased = bool(pipeline and pipeline.case == "lower")
        self._ignores_case = self._is_lowercased and not raw
        self._last_index_by_key: dict[str, int] = {}
        self._previous_indices = []  # for each pair, the previous pair with its key, or -1
        for index, key in enumerate(map(_compute_key, self._sources)):
            self._previous_indices.append(self._last_index_by_key.get(key, -1))
            self._last_index_by_key[key] = index
        self._max_key_length = max(map(len, self._last_index_by_key), default=0)
        self._cached_targets: dict[tuple[str, bool], tuple[TargetTerm, ...]] = {}

    @classmethod
    def read(
        cls, path: StrPath, languages: Sequence[str] | None, pipeline: TextPipeline | None, raw: bool = True
    ) -> Glossary:
        """Read a glossary.

        Args:
            path: A TSV, CSV or TBX file.
            languages: The source and target language codes, with their subtags, or None if they are unknown.
            pipeline: The model's text pipeline, if it has one.
            raw: Whether the input is ordinary text.

        Returns:
            The glossary.

        Raises:
            ValidationError: The file is malformed, or has no term pair in `languages`.
        """
        return cls(*read_terms(path, languages), pipeline, raw)

    def iter_phrase_pairs(self) -> Iterator[tuple[list[str], list[str]]]:
        """Yield the source and target tokens of each pair in the model's case.

        For a model that keeps the capital of a sentence, a capitalised copy follows a lower-case term.
        """
        for pair in zip(self._sources, self._targets, strict=True):
            source, target = (self._convert_case(self._tokenize_term(pair[side], side), side) for side in Side)
            if not source or not target:
                continue
            yield source, target
            if self._pipeline and self._pipeline.case == "keep" and source[0].islower():
                source_language, target_language = self._languages
                first_word = capitalize_word(target[0], target_language) if target[0].islower() else target[0]
                yield [capitalize_word(source[0], source_language), *source[1:]], [first_word, *target[1:]]

    def find_terms(self, text: Corpus) -> list[list[TermMatch]]:
        """Find the terms of each sentence. Of overlapping terms the longest is selected, and then the first.

        Args:
            text: The sentences, in input order and in their original case.

        Returns:
            The matches of each sentence, in input order.
        """
        keys = {word: _compute_key(word) for word in text.words}
        return [self._find_sentence_terms(tokens, [keys[token] for token in tokens]) for tokens in text]

    def find_line_terms(self, source: SourceText) -> list[list[TermMatch]]:
        """Return the matches of `find_terms` for each line of `source`, with positions in their own sentences."""
        matches = self.find_terms(source.cased)
        return [[match for index in sentences for match in matches[index]] for sentences in source.sentence_ranges]

    def constrain_source(self, source: SourceText) -> SourceText:
        """Force the translation of each term of a text.

        A longer table entry may translate a term together with its neighbours, if it has one of the term's targets.

        Args:
            source: The text. A term that overlaps one of its forced translations is ignored.

        Returns:
            The text with the matches added to its `terms`, and their forced translations to its `constraints`.
        """
        all_terms = []
        all_constraints = []
        for sentence, matches in enumerate(self.find_terms(source.cased)):
            constraints = source.constraints[sentence] if source.constraints else UNCONSTRAINED
            forced = {position for span in constraints.translations for position in range(span.start, span.end)}
            matches = [match for match in matches if forced.isdisjoint(match.positions)]
            all_terms.append([*(source.terms[sentence] if source.terms else ()), *matches])
            translations = list(constraints.translations)
            for start, end, targets in matches:
                translations += [
                    ForcedTranslation(start, end, target.words, _TERM_PROBABILITY, OverlapPolicy.STRICT)
                    for target in targets
                ]
            all_constraints.append(replace(constraints, translations=translations))
        return replace(source, terms=all_terms, constraints=all_constraints)

    def _find_sentence_terms(self, tokens: list[str], keys: list[str]) -> list[TermMatch]:
        candidates = []
        for start in range(len(tokens)):
            key = ""
            for end in range(start + 1, len(tokens) + 1):
                key += keys[end - 1]
                if not key or len(key) > self._max_key_length:
                    break
                if key in self._last_index_by_key and (targets := self._get_targets(key, tokens, start, end)):
                    candidates.append(TermMatch(start, end, targets))
        matches = []
        covered: set[int] = set()
        for match in sorted(candidates, key=lambda match: match.start - match.end):
            if covered.isdisjoint(match.positions):
                covered.update(match.positions)
                matches.append(match)
        return sorted(matches, key=lambda match: match.start)

    def _get_targets(self, key: str, tokens: list[str], start: int, end: int) -> tuple[TargetTerm, ...]:
        """Return the translations of ``tokens[start:end]``, which have `key`, or none if no term matches them."""
        phrase = " ".join(tokens[start:end]), _starts_sentence(tokens, start)
        if phrase not in self._cached_targets:
            self._cached_targets[phrase] = self._build_targets(key, *phrase)
        return self._cached_targets[phrase]

    def _build_targets(self, key: str, phrase: str, starts_sentence: bool) -> tuple[TargetTerm, ...]:
        """Compare `phrase` with the terms that have `key`. One in its exact case precedes one without its capital."""
        segments = split_segments(phrase, self._ignores_case)
        exact = []
        capitalized = []
        index = self._last_index_by_key[key]
        while index >= 0:
            source = self._sources[index]
            if split_segments(source, self._ignores_case) == segments:
                exact.append(index)
            elif starts_sentence and split_segments(capitalize_word(source, self._languages[Side.SOURCE])) == segments:
                capitalized.append(index)
            index = self._previous_indices[index]
        targets: dict[tuple[str, ...], TargetTerm] = {}
        for index in reversed(exact or capitalized):
            text = self._targets[index]
            tokens = self._tokenize_term(text, Side.TARGET)
            words = self._convert_case(tokens, Side.TARGET)
            is_verbatim = bool(exact) and text == self._sources[index]
            if words:
                targets.setdefault(tuple(words), TargetTerm(text, tokens, words, is_verbatim))
        return tuple(targets.values())

    @cached_property
    def _tokenizers(self) -> list[Tokenizer | TokenizerV1]:
        return [self._pipeline.create_tokenizer(side) for side in Side] if self._pipeline else []

    def _tokenize_term(self, text: str, side: Side) -> list[Token]:
        if self._tokenizers:
            return self._tokenizers[side].tokenize_with_spacing(text)
        return [Token(word, word, " ") for word in split_tokens(text)]

    def _convert_case(self, tokens: Sequence[Token], side: Side) -> list[str]:
        """Return `tokens` in the model's case. A term is in its true case already."""
        language = self._languages[side]
        return [to_lowercase(token.text, language) if self._is_lowercased else token.text for token in tokens]


def _starts_sentence(tokens: Sequence[str], position: int) -> bool:
    """Test whether only punctuation and tags lie between `position` and the start of `tokens` or one of ``.:?!``."""
    for index in reversed(range(position)):
        if tokens[index] in _SENTENCE_ENDS:
            break
        if has_alphanumeric(tokens[index]) and not tokens[index].startswith("<"):
            return False
    return True
