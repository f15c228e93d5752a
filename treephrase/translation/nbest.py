"""Assembly of a decoder's n-best lists, which are by sentence, into output for each input line.

Raw text is split into sentences before decoding, so a translation of a line combines one hypothesis of each of its
sentences. Its score and its feature values are the sums over that combination.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from moses_integration.decoder.nbest_lists import NBestLists, TracePhrase
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.text.corpus import Corpus
from treephrase.text.pipeline import TextPipeline
from treephrase.text.source_text import ModelInput


class PhrasePair(NamedTuple):
    """A phrase pair that a translation uses.

    Attributes:
        source: The source tokens, in decoding order.
        target: The target tokens.
        positions: The position of each source token among the tokens of its input line, before any pre-ordering.
    """

    source: list[str]
    target: list[str]
    positions: list[int]


@dataclass(frozen=True)
class Translation:
    """One translation of a line.

    Attributes:
        text: The translated line.
        score: The model score.
        features: The unweighted values of each feature, by name.
        phrases: The phrase pairs, in target order.
    """

    text: str
    score: float
    features: dict[str, list[float]]
    phrases: list[PhrasePair]


@dataclass(frozen=True)
class ModelOutput:
    """The result of decoding a batch of lines.

    Attributes:
        input: The preprocessed lines.
        lists: An n-best list for each sentence of `input`.
        pipeline: The pipeline that postprocesses translations, or None for tokenised output.
    """

    input: ModelInput
    lists: NBestLists
    pipeline: TextPipeline | None

    def format_best_lines(self) -> list[str]:
        """Return the best translation of each line."""
        if self.pipeline:
            return self.pipeline.postprocess(self.input.source, self.input.sentences, self.lists.get_best_traces())
        return self._unannotated_text.select(self.lists.offsets[:-1]).format_lines().to_strings()

    def format_nbest_lines(self, n_best: int, first_line: int) -> Iterator[str]:
        """Format the n-best list of each line as Moses does, without postprocessing.

        Args:
            n_best: The maximum number of translations of a line, which the decoder was also given.
            first_line: The id of the first line. Moses counts from 0.

        Returns:
            A line of the n-best file for each translation.
        """
        sentence_lists = replace(self.lists, text=self._unannotated_text)
        if len(self.input.sentences) == len(self.input.source.sentence_ranges):
            return sentence_lists.format_lines(first_line)
        combinations_by_line = [
            self._combine_hypotheses(sentences, n_best) for sentences in self.input.source.sentence_ranges
        ]
        combinations = [combination for line_combinations in combinations_by_line for combination in line_combinations]
        hypotheses = np.concatenate(combinations)
        offsets = compute_offsets(list(map(len, combinations)))
        text = self._unannotated_text.select(hypotheses)
        line_lists = replace(
            sentence_lists,
            text=Corpus(text.words, text.ids, text.offsets[offsets]),
            offsets=compute_offsets(list(map(len, combinations_by_line))),
            features={
                name: np.add.reduceat(values[hypotheses], offsets[:-1]) for name, values in self.lists.features.items()
            },
            total_scores=np.add.reduceat(self.lists.total_scores[hypotheses], offsets[:-1]),
        )
        return line_lists.format_lines(first_line)

    def build_translations(self, n_best: int) -> list[list[Translation]]:
        """Return at most `n_best` translations of each line, best first."""
        return [
            self._build_line_translations(sentences, self._combine_hypotheses(sentences, n_best))
            for sentences in self.input.source.sentence_ranges
        ]

    @cached_property
    def _unannotated_text(self) -> Corpus:
        """The tokens of all hypotheses, with the source annotation removed from each copied token."""
        batch = self.input.sentences
        token_ids, first_indices = np.unique(batch.ids, return_index=True)
        original_ids = batch.original.ids[batch.input_indices[first_indices]]
        vocabulary = set(batch.original.words)
        original_words = {
            batch.words[token_id]: batch.original.words[original_id]
            for token_id, original_id in zip(token_ids.tolist(), original_ids.tolist(), strict=True)
            if batch.words[token_id] not in vocabulary
        }
        text = self.lists.text
        return text.map_words(lambda word: original_words.get(word, word)) if original_words else text

    def _combine_hypotheses(self, sentences: range, n_best: int) -> list[list[int]]:
        """Return the best `n_best` combinations of one hypothesis index for each of a line's `sentences`."""
        offsets = self.lists.offsets[sentences.start : sentences.stop + 1].tolist()
        score_lists = [self.lists.total_scores[start:end].tolist() for start, end in pairwise(offsets)]
        return [
            [start + rank for start, rank in zip(offsets, ranks, strict=False)]
            for ranks in find_best_combinations(score_lists, n_best)
        ]

    def _build_line_translations(self, sentences: range, combinations: list[list[int]]) -> list[Translation]:
        """Return a translation of a line's `sentences` for each of `combinations`."""
        lists = replace(self.lists, text=self._unannotated_text)
        traces = {hypothesis: lists.get_trace(hypothesis) for combination in combinations for hypothesis in combination}
        sentence_indices = {
            hypothesis: sentence
            for combination in combinations
            for sentence, hypothesis in zip(sentences, combination, strict=True)
        }
        phrase_pairs = {
            hypothesis: self._build_phrase_pairs(sentences, sentence_indices[hypothesis], trace)
            for hypothesis, trace in traces.items()
        }
        if self.pipeline:  # one call for all hypotheses, since the recaser has a fixed cost for each call
            indexed_traces = [(sentence_indices[hypothesis], trace) for hypothesis, trace in traces.items()]
            outputs = self.pipeline.postprocess_sentences(self.input.source, self.input.sentences, indexed_traces)
            postprocessed = dict(zip(traces, outputs, strict=True))
            texts = [
                self.pipeline.join_sentences([postprocessed[hypothesis] for hypothesis in combination])
                for combination in combinations
            ]
        else:
            texts = self._unannotated_text.select(np.ravel(combinations)).format_lines().to_strings()

        scores = lists.total_scores[combinations].sum(axis=1).tolist()
        features = {name: values[combinations].sum(axis=1).tolist() for name, values in lists.features.items()}
        return [
            Translation(
                text=texts[rank],
                score=scores[rank],
                features={name: values[rank] for name, values in features.items()},
                phrases=[pair for hypothesis in combination for pair in phrase_pairs[hypothesis]],
            )
            for rank, combination in enumerate(combinations)
        ]

    def _build_phrase_pairs(self, sentences: range, sentence: int, trace: list[TracePhrase]) -> list[PhrasePair]:
        """Convert a `trace` of `sentence` to phrase pairs, whose positions count from the first of `sentences`."""
        source = self.input.source.tokens
        _, tokens, positions, _ = self.input.sentences.get_source_sentence(sentence)
        offset = int(source.offsets[sentence] - source.offsets[sentences.start])
        return [
            PhrasePair([tokens[k] for k in positions[start:end]], words, [offset + k for k in positions[start:end]])
            for words, start, end in trace
        ]


def find_best_combinations(score_lists: Sequence[Sequence[float]], n_best: int) -> list[tuple[int, ...]]:
    """Find the combinations of one score from each list that have the highest sums.

    Args:
        score_lists: Lists of scores, each in descending order.
        n_best: The maximum number of combinations.

    Returns:
        The index into each list, for each combination, best first.

    Example:
        >>> find_best_combinations([[-1.0, -5.0], [-2.0, -3.0, -9.0]], 4)
        [(0, 0), (0, 1), (1, 0), (1, 1)]
    """
    best: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    for scores in score_lists:
        # At least (i + 1)(j + 1) sums are as high as that of ranks i and j, which bounds the ranks to consider.
        candidates = (
            (total + score, (*ranks, rank))
            for prefix_count, (total, ranks) in enumerate(best, 1)
            for rank, score in enumerate(scores[: n_best // prefix_count])
        )
        best = heapq.nlargest(n_best, candidates, key=lambda candidate: candidate[0])
    return [ranks for _, ranks in best]
