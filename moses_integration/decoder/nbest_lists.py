"""The `Decoder` protocol, the n-best lists that it returns, and Moses' n-best and trace formats.

A *trace* is a translation with the source span of each target phrase, as ``moses -report-segmentation`` prints it.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from moses_integration.config.reader import MosesConfig, Weights
from moses_integration.decoder.settings import DEFAULT_SEARCH, SearchSettings
from moses_integration.runtime.float_format import format_numbers
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes, take_rows
from moses_integration.text.corpus import Corpus
from moses_integration.text.escapes import escape, split_tokens, unescape

_TRACE_PHRASE_PATTERN = re.compile(r"([^|]*)\|(\d+)-(\d+)[^|]*\|")


class TracePhrase(NamedTuple):
    """One phrase of a translation.

    Attributes:
        words: The target tokens.
        start: The start of the source span that they translate.
        end: The exclusive end of that span.
    """

    words: list[str]
    start: int
    end: int


def format_trace(phrases: Sequence[TracePhrase]) -> str:
    """Return `phrases` in the format of ``moses -report-segmentation``, which has escapes and inclusive span ends."""
    return " ".join(f"{escape(' '.join(words))} |{start}-{end - 1}|" for words, start, end in phrases)


def parse_trace(line: str) -> list[TracePhrase]:
    """Return the phrases of a `line` in the format of `format_trace`, or an empty list if it has no span markers."""
    return [
        TracePhrase(split_tokens(unescape(text)), int(start), int(end) + 1)
        for text, start, end in _TRACE_PHRASE_PATTERN.findall(line)
    ]


@dataclass(frozen=True)
class NBestLists:
    """An n-best list for each sentence of a text. Each list has at least one hypothesis, and its best comes first.

    Attributes:
        text: The target tokens, with a row for each hypothesis.
        offsets: [sentences + 1]. Sentence k has the hypotheses ``offsets[k]:offsets[k + 1]``.
        features: [hypotheses, values] by feature name, for every feature except the unknown word penalty.
        total_scores: [hypotheses], the model score, which includes that penalty.
        spans: int32 [phrases, 3], the source start, the exclusive source end and the target length of each phrase.
        span_offsets: [hypotheses + 1]. Hypothesis h has the phrases ``span_offsets[h]:span_offsets[h + 1]``, in
            target order.
    """

    text: Corpus
    offsets: np.ndarray
    features: Mapping[str, np.ndarray]
    total_scores: np.ndarray
    spans: np.ndarray
    span_offsets: np.ndarray

    @classmethod
    def concatenate(cls, batches: Sequence[NBestLists]) -> NBestLists:
        """Return the lists of all `batches` in order. There must be at least one batch."""
        if len(batches) == 1:
            return batches[0]
        return cls(
            text=Corpus.concatenate([batch.text for batch in batches]),
            offsets=compute_offsets(np.concatenate([np.diff(batch.offsets) for batch in batches])),
            features={name: np.vstack([batch.features[name] for batch in batches]) for name in batches[0].features},
            total_scores=np.concatenate([batch.total_scores for batch in batches]),
            spans=np.vstack([batch.spans for batch in batches]),
            span_offsets=compute_offsets(np.concatenate([np.diff(batch.span_offsets) for batch in batches])),
        )

    def get_best_text(self) -> Corpus:
        """Return the target tokens of each sentence's best hypothesis."""
        return self.text.select(self.offsets[:-1])

    def get_trace(self, hypothesis: int) -> list[TracePhrase]:
        """Return the phrases of the hypothesis with the index `hypothesis`, in target order."""
        words = self.text.get_sentence(hypothesis)
        spans = self.spans[self.span_offsets[hypothesis] : self.span_offsets[hypothesis + 1]]
        phrases = []
        position = 0
        for start, end, target_length in spans.tolist():
            phrases.append(TracePhrase(words[position : position + target_length], start, end))
            position += target_length
        return phrases

    def get_best_traces(self) -> list[list[TracePhrase]]:
        """Return the phrases of each sentence's best hypothesis."""
        return [self.get_trace(hypothesis) for hypothesis in self.offsets[:-1].tolist()]

    def rescore_lists(self, name: str, values: np.ndarray, weights: Sequence[float]) -> NBestLists:
        """Add a feature to the model scores, and rerank each list.

        Args:
            name: The name of the feature.
            values: Its values, [hypotheses, weights].
            weights: Its weights.

        Returns:
            The reranked lists, whose `features` include `values`.
        """
        total_scores = self.total_scores + np.einsum("ij,j->i", values, np.array(weights, np.float64))
        rescored = replace(self, features={**self.features, name: values}, total_scores=total_scores)
        return rescored._select_hypotheses(np.lexsort((-total_scores, compute_row_indexes(self.offsets))), self.offsets)

    def truncate_lists(self, n_best: int) -> NBestLists:
        """Return the first `n_best` hypotheses of each list."""
        ranks = np.arange(len(self.total_scores)) - self.offsets[compute_row_indexes(self.offsets)]
        return self._select_hypotheses(
            np.flatnonzero(ranks < n_best), compute_offsets(np.minimum(np.diff(self.offsets), n_best))
        )

    def _select_hypotheses(self, hypotheses: np.ndarray, offsets: np.ndarray) -> NBestLists:
        """Return the hypotheses with the indices `hypotheses`, grouped into lists by `offsets`."""
        features = {name: values[hypotheses] for name, values in self.features.items()}
        spans, span_offsets = take_rows(self.spans, self.span_offsets, hypotheses)
        text = self.text.select(hypotheses)
        return NBestLists(text, offsets, features, self.total_scores[hypotheses], spans, span_offsets)

    def format_lines(self, first_sentence: int = 0) -> Iterator[str]:
        """Yield a line in Moses' n-best format for each hypothesis, with sentence ids from `first_sentence` on."""
        feature_columns = [
            [f"{name}= {row}" for row in format_numbers(values).to_strings()] for name, values in self.features.items()
        ]
        sentence_ids = (first_sentence + compute_row_indexes(self.offsets)).tolist()
        total_scores = format_numbers(self.total_scores[:, None]).to_strings()
        rows = zip(sentence_ids, self.text.format_lines().to_strings(), total_scores, *feature_columns, strict=True)
        for sentence_id, text, total_score, *features in rows:
            yield f"{sentence_id} ||| {text}  ||| {' '.join(features)} ||| {total_score}"


class Decoder(Protocol):
    """A loaded model that can translate any text under any weights.

    Attributes:
        config: The model's configuration.
    """

    config: MosesConfig

    def translate(
        self,
        text: Corpus,
        search: SearchSettings = DEFAULT_SEARCH,
        *,
        weights: Weights | None = None,
        threads: int = 1,
        advance: Callable[[int], object] | None = None,
    ) -> NBestLists:
        """Translate sentences.

        Args:
            text: A `SourceBatch`, or a plain `Corpus` for unconstrained sentences in input order.
            search: The search settings.
            weights: Weights that override those of `config`.
            threads: The number of threads.
            advance: A callback that receives the number of sentences completed since its last call.

        Returns:
            An n-best list for each sentence. Its spans are in decoding order.
        """
