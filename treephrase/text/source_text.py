"""The input of a translation: lines that are split into sentences, and then pre-ordered for the decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from moses_integration.decoder.nbest_lists import TracePhrase
from moses_integration.decoder.source import Constraints, SourceBatch
from moses_integration.text.corpus import Corpus
from moses_integration.text.tokenizer import Token
from treephrase.text.terms import TermMatch


@dataclass(frozen=True)
class SourceText:
    """Preprocessed input lines. A raw line is split into one or more sentences, and a tokenized line is not split.

    Attributes:
        cased: The tokens of each sentence in their original case, which parsers read.
        tokens: The same tokens in the model's case.
        line_offsets: Line k has the sentences ``line_offsets[k]:line_offsets[k + 1]``.
        surface_tokens: The same tokens with their surface forms and spacing, or None if the input was tokenized.
        terms: The glossary terms of each sentence, or an empty sequence without a glossary.
        constraints: The constraints of each sentence, with positions in input order, or an empty sequence.
    """

    cased: Corpus
    tokens: Corpus
    line_offsets: np.ndarray
    surface_tokens: Sequence[Sequence[Token]] | None
    terms: Sequence[Sequence[TermMatch]] = ()
    constraints: Sequence[Constraints] = ()

    @property
    def sentence_ranges(self) -> list[range]:
        """The sentence indices of each line."""
        return [range(start, end) for start, end in pairwise(self.line_offsets.tolist())]

    def merge_by_line(self, sentences: Corpus) -> Corpus:
        """Concatenate `sentences`, which has a row for each sentence of this text, into a row for each line."""
        return Corpus(sentences.words, sentences.ids, sentences.offsets[self.line_offsets])

    def join_sentences(self, batch: SourceBatch) -> SourceBatch:
        """Concatenate the pre-ordered sentences of each line.

        Args:
            batch: A row for each sentence of this text.

        Returns:
            The tokens and the permutation of `batch` with a row for each line, and its constraints.
        """
        lines = SourceBatch.from_input_indices(batch, self.merge_by_line(batch.original), batch.input_indices)
        if not batch.constraints:
            return lines
        offsets = batch.offsets.tolist()
        line_constraints = []
        for sentences in self.sentence_ranges:
            line_start = offsets[sentences.start]
            shifted = [
                batch.constraints[row].map_positions(
                    range(offsets[row] - line_start, offsets[row + 1] - line_start + 1)
                )
                for row in sentences
            ]
            line_constraints.append(
                Constraints(
                    [forced for constraints in shifted for forced in constraints.translations],
                    [zone for constraints in shifted for zone in constraints.zones],
                    [wall for constraints in shifted for wall in constraints.walls],
                )
            )
        return lines.with_constraints(line_constraints)

    def merge_traces_by_line(self, traces: Sequence[Sequence[TracePhrase]]) -> list[list[TracePhrase]]:
        """Concatenate the phrase segmentations of each line's sentences.

        Args:
            traces: The phrases of each sentence's translation.

        Returns:
            The phrases of each line, with source positions relative to the start of the line.
        """
        sentence_starts = self.tokens.offsets.tolist()
        line_traces = []
        for sentence_range in self.sentence_ranges:
            phrases = []
            for sentence in sentence_range:
                shift = sentence_starts[sentence] - sentence_starts[sentence_range.start]
                phrases += [TracePhrase(words, start + shift, end + shift) for words, start, end in traces[sentence]]
            line_traces.append(phrases)
        return line_traces


@dataclass(frozen=True)
class ModelInput:
    """A text before and after pre-ordering.

    Attributes:
        source: The preprocessed lines.
        sentences: Each sentence of `source` as the decoder reads it.
    """

    source: SourceText
    sentences: SourceBatch

    @property
    def lines(self) -> SourceBatch:
        """The decoder's input, with a row for each line."""
        return self.source.join_sentences(self.sentences)
