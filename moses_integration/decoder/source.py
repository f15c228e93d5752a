"""The decoder's input: tokens, their permutation of the user's input, and constraints on their translation.

A `SourceSentence` is one sentence as lists. A `SourceBatch` holds many in flat arrays, and is what a decoder reads.

>>> forced = ForcedTranslation(1, 2, ["Cluster"])
>>> sentence = SourceSentence.from_tokens(["the", "cluster", "runs"], Constraints([forced], zones=[(0, 2)]))
>>> SourceBatch.from_source_sentences([sentence]).get_source_sentence(0) == sentence
True
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import accumulate, chain
from typing import NamedTuple, Protocol

import numpy as np

from moses_integration.runtime.ragged import slice_rows
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus


class OverlapPolicy(StrEnum):
    """Which phrase table entries may overlap the span of a forced translation, mostly named as in Moses."""

    EXCLUSIVE = "exclusive"
    """No entry may overlap the span."""
    INCLUSIVE = "inclusive"
    """Any entry may overlap the span. The forced translation is an additional option."""
    CONSTRAINT = "constraint"
    """An overlapping entry must cover the whole span, and its target must contain the forced translation.

    As in Moses, an entry is tested only against the first forced translation of this policy that it overlaps.
    """
    STRICT = "strict"
    """Like `CONSTRAINT`, but an entry needs a separate occurrence of any alternative for each span that it covers."""


class ForcedTranslation(NamedTuple):
    """A translation option for the tokens ``start:end`` that does not come from a phrase table.

    Several with the same span are alternatives. As in Moses, the logarithm of `probability` is divided equally
    among the scores of the first phrase table, and no table limit applies.

    Attributes:
        start: The start of the source span, in decoding order.
        end: The exclusive end of the source span.
        target: The target tokens.
        probability: The translation probability. As in Moses, it may exceed 1.
        policy: Which phrase table entries may overlap the span.
    """

    start: int
    end: int
    target: Sequence[str]
    probability: float = 1.0
    policy: OverlapPolicy = OverlapPolicy.EXCLUSIVE


@dataclass(frozen=True)
class Constraints:
    """Constraints on the translation of one sentence, with Moses' semantics. Positions are in decoding order.

    Attributes:
        translations: The forced translations.
        zones: Spans ``(start, end)``. Once the search enters a zone, it completes it before it translates other tokens.
        walls: Positions. The tokens before a wall are translated before those from its position on, or in the same
            phrase. A wall inside a zone applies only within the innermost such zone.
    """

    translations: Sequence[ForcedTranslation] = ()
    zones: Sequence[tuple[int, int]] = ()
    walls: Sequence[int] = ()

    def __bool__(self) -> bool:
        return bool(self.translations or self.zones or self.walls)

    def validate_bounds(self, token_count: int, location: str) -> None:
        """Check that all positions lie in the sentence, and that all probabilities are finite and non-negative.

        Args:
            token_count: The length of the sentence.
            location: The name of the sentence in an error message.

        Raises:
            ValidationError: If a span is empty, or a position or a probability is out of range.
        """
        for start, end in (*(forced[:2] for forced in self.translations), *self.zones):
            if not 0 <= start < end <= token_count:
                raise ValidationError(f"{location}: the span {start}:{end} is empty or outside 0:{token_count}")
        for position in self.walls:
            if not 0 <= position <= token_count:
                raise ValidationError(f"{location}: a wall must be between 0 and {token_count}, got {position}")
        for forced in self.translations:
            if not 0 <= forced.probability < math.inf:
                raise ValidationError(
                    f"{location}: a probability must be finite and non-negative, got {forced.probability}"
                )
            if isinstance(forced.target, str):
                raise ValidationError(f"{location}: target must be a sequence of tokens, got {forced.target!r}")

    def validate_forced_lengths(self, max_phrase_length: int, location: str) -> None:
        """Check that Moses would use every forced translation. It silently drops one whose span is too long.

        Args:
            max_phrase_length: The model's maximum length of a source phrase.
            location: The name of the sentence in an error message.

        Raises:
            ValidationError: If a forced span is longer than `max_phrase_length`.
        """
        length = max((forced.end - forced.start for forced in self.translations), default=0)
        if length > max_phrase_length:
            raise ValidationError(
                f"{location}: a forced translation covers {length} tokens, but [max-phrase-length] is "
                f"{max_phrase_length}; increase it in moses.ini"
            )

    def get_wall_scope(self, wall: int, token_count: int) -> tuple[int, int]:
        """Return the span within which a wall applies: the innermost zone around it, or else the sentence.

        Of two zones that cross each other, Moses selects the later one in `zones`.

        Args:
            wall: The position of the wall.
            token_count: The length of the sentence.
        """
        scope = 0, token_count
        for start, end in self.zones:
            if start < wall < end and (scope[0] < start or end < scope[1]):
                scope = start, end
        return scope

    def map_positions(self, new_positions: Sequence[int]) -> Constraints:
        """Return these constraints with each token boundary k moved to ``new_positions[k]``.

        Args:
            new_positions: An increasing sequence with one more element than the sentence has tokens.
        """
        return Constraints(
            [
                forced._replace(start=new_positions[forced.start], end=new_positions[forced.end])
                for forced in self.translations
            ],
            [(new_positions[start], new_positions[end]) for start, end in self.zones],
            [new_positions[position] for position in self.walls],
        )


UNCONSTRAINED = Constraints()


class SourceSentence(NamedTuple):
    """One sentence as the decoder reads it.

    Attributes:
        tokens: The tokens in decoding order, with any source annotations.
        original: The input tokens in input order, without annotations.
        permutation: For each of `tokens`, its position in `original`.
        constraints: The constraints on its translation.
    """

    tokens: list[str]
    original: list[str]
    permutation: list[int]
    constraints: Constraints = UNCONSTRAINED

    @classmethod
    def from_tokens(cls, tokens: Sequence[str], constraints: Constraints = UNCONSTRAINED) -> SourceSentence:
        """Return a sentence that is decoded in input order.

        Args:
            tokens: The input tokens.
            constraints: The constraints on its translation.
        """
        return cls(list(tokens), list(tokens), list(range(len(tokens))), constraints)


class OptionProvider(Protocol):
    """A source of translation options beside the phrase tables. `SourceBatch.with_options` applies one."""

    def provide_options(self, sentence: SourceSentence) -> Iterable[ForcedTranslation]:
        """Return the options to add. The policy of each decides whether table entries compete with it.

        Args:
            sentence: The sentence, whose `tokens` the spans of the options index.
        """


@dataclass(frozen=True, eq=False)
class SourceBatch(Corpus):
    """Source sentences in flat arrays. As a `Corpus`, it has the tokens in decoding order.

    Slicing and `prune_vocabulary` keep all fields. The other methods of `Corpus` return only tokens.

    Attributes:
        original: The input tokens in input order, without annotations. It has the same offsets.
        permutation: int32 [tokens], the position of each token in its sentence of `original`.
        constraints: The constraints of each sentence, or None if no sentence has any.
    """

    original: Corpus
    permutation: np.ndarray
    constraints: Sequence[Constraints] | None = None

    @classmethod
    def from_corpus(cls, text: Corpus) -> SourceBatch:
        """Return `text` if it is a batch, or else an unconstrained batch with the identity permutation.

        Args:
            text: The tokens.
        """
        if isinstance(text, SourceBatch):
            return text
        return cls.from_input_indices(text, text, np.arange(len(text.ids)))

    @classmethod
    def from_input_indices(cls, tokens: Corpus, original: Corpus, input_indices: np.ndarray) -> SourceBatch:
        """Return an unconstrained batch with the sentence boundaries of `original`.

        Args:
            tokens: The tokens in decoding order. Their offsets are ignored.
            original: The tokens in input order.
            input_indices: For each of `tokens`, its index in ``original.ids``.
        """
        permutation = input_indices - np.repeat(original.offsets[:-1], original.lengths)
        return cls(tokens.words, tokens.ids, original.offsets, original, permutation.astype(np.int32))

    @classmethod
    def from_source_sentences(cls, sentences: Sequence[SourceSentence]) -> SourceBatch:
        """Convert sentences to a batch.

        Args:
            sentences: The sentences, in order.

        Raises:
            ValidationError: If a permutation or a constraint does not fit its sentence.
        """
        for index, (tokens, original, permutation, _) in enumerate(sentences):
            if len(tokens) != len(original) or sorted(permutation) != list(range(len(tokens))):
                raise ValidationError(
                    f"sentence {index + 1}: permutation must map its {len(tokens)} tokens one to one "
                    f"to the {len(original)} original tokens, got {permutation}"
                )
        text = Corpus.from_sentences(sentence.tokens for sentence in sentences)
        input_text = Corpus.from_sentences(sentence.original for sentence in sentences)
        positions = np.fromiter(chain.from_iterable(sentence.permutation for sentence in sentences), np.int32)
        batch = cls(text.words, text.ids, text.offsets, input_text, positions)
        return batch.with_constraints([sentence.constraints for sentence in sentences])

    @property
    def has_constraints(self) -> bool:
        """Whether any sentence is constrained."""
        return any(self.constraints or ())

    @property
    def input_indices(self) -> np.ndarray:
        """The index of each token in ``original.ids``, as int64 [tokens]."""
        return self.permutation + np.repeat(self.offsets[:-1], self.lengths)

    def __getitem__(self, rows: slice) -> SourceBatch:
        ids, offsets = slice_rows(self.ids, self.offsets, rows)
        permutation, _ = slice_rows(self.permutation, self.offsets, rows)
        constraints = self.constraints and self.constraints[rows]
        return SourceBatch(self.words, ids, offsets, self.original[rows], permutation, constraints or None)

    def prune_vocabulary(self) -> SourceBatch:
        """Return this batch without the vocabulary entries that do not occur in its tokens."""
        tokens = super().prune_vocabulary()
        return replace(self, words=tokens.words, ids=tokens.ids)

    def get_source_sentence(self, row: int) -> SourceSentence:
        """Return the sentence with the index `row`, with its permutation and its constraints."""
        permutation = self.permutation[self.offsets[row] : self.offsets[row + 1]].tolist()
        constraints = self.constraints[row] if self.constraints else UNCONSTRAINED
        return SourceSentence(self.get_sentence(row), self.original.get_sentence(row), permutation, constraints)

    def with_constraints(self, constraints: Sequence[Constraints]) -> SourceBatch:
        """Return this batch with its constraints replaced.

        Args:
            constraints: The constraints of each sentence.

        Raises:
            ValidationError: If a constraint does not fit its sentence.
        """
        for index, (sentence_constraints, length) in enumerate(zip(constraints, self.lengths.tolist(), strict=True)):
            sentence_constraints.validate_bounds(length, f"sentence {index + 1}")
        return replace(self, constraints=list(constraints) if any(constraints) else None)

    def with_options(self, provider: OptionProvider) -> SourceBatch:
        """Return this batch with the options of a provider added to each sentence's forced translations.

        Args:
            provider: The provider, which is called once for each sentence.

        Raises:
            ValidationError: If an option does not fit its sentence.
        """
        constraints = []
        for sentence in map(self.get_source_sentence, range(len(self))):
            translations = [*sentence.constraints.translations, *provider.provide_options(sentence)]
            constraints.append(replace(sentence.constraints, translations=translations))
        return self.with_constraints(constraints)

    def substitute_tokens(
        self, get_substitutes: Callable[[str], Sequence[str]], max_tokens: int
    ) -> tuple[SourceBatch, np.ndarray]:
        """Replace tokens by one or more others, in decoding order and in input order, and shift the constraints.

        Args:
            get_substitutes: Returns the tokens that replace a token, or an empty sequence to keep it.
            max_tokens: The maximum sentence length. A sentence that would exceed it stays unchanged.

        Returns:
            The new batch, and int32 [its tokens]: the position, in decoding order, of the token that each replaces.
        """
        sentences = []
        original_positions = []
        for tokens, original, permutation, constraints in map(self.get_source_sentence, range(len(self))):
            substitutes = list(map(get_substitutes, tokens))
            if sum(len(new_tokens) or 1 for new_tokens in substitutes) > max_tokens:
                substitutes = [()] * len(tokens)
            replacements = [new_tokens or (token,) for token, new_tokens in zip(tokens, substitutes, strict=True)]
            input_replacements: list[Sequence[str]] = [(token,) for token in original]
            for position, new_tokens in zip(permutation, substitutes, strict=True):
                input_replacements[position] = new_tokens or input_replacements[position]
            input_starts = [0, *accumulate(map(len, input_replacements))]
            sentences.append(
                SourceSentence(
                    list(chain.from_iterable(replacements)),
                    list(chain.from_iterable(input_replacements)),
                    [
                        new_position
                        for position in permutation
                        for new_position in range(input_starts[position], input_starts[position + 1])
                    ],
                    constraints and constraints.map_positions([0, *accumulate(map(len, replacements))]),
                )
            )
            original_positions += [position for position, new_tokens in enumerate(replacements) for _ in new_tokens]
        return SourceBatch.from_source_sentences(sentences), np.array(original_positions, np.int32)
