"""Word alignment by the Eflomal model (Östling and Tiedemann 2016), with its priors and its schedule.

`gibbs.py` samples each direction separately. The sweeps run IBM model 1, the HMM and then the fertility model, each
initialised with the previous one's alignment. Several chains run in each direction, and the result is the majority
vote of their last samples.

In this example, the target language has each word in upper case and each sentence reversed:

>>> from itertools import permutations
>>> sentences = list(permutations("abcde", 3))
>>> source = Corpus.from_sentences(sentences)
>>> target = Corpus.from_sentences([word.upper() for word in reversed(words)] for words in sentences)
>>> forward, reverse = align_bidirectional(source, target, seed=1, threads=1, advance=lambda percent: None)
>>> source.get_sentence(0), target.get_sentence(0), forward.format_lines().to_strings()[0]
(['a', 'b', 'c'], ['C', 'B', 'A'], '2-0 1-1 0-2')

An `AlignerModel` stores the counts of that alignment. It aligns a new sentence pair, which alone is too little data:

>>> model = AlignerModel.from_alignments(source, target, forward, reverse)
>>> new_pair = Corpus.from_sentences([["e", "a"]]), Corpus.from_sentences([["A", "E"]])
>>> forward, _ = align_bidirectional(*new_pair, seed=1, threads=1, advance=lambda percent: None, model=model)
>>> forward.format_lines().to_strings()
['1-0 0-1']
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.gibbs import UNALIGNED, SamplingModel, count_alignments, sample_alignments
from moses_integration.alignment.sampler_corpus import (
    N_FERTILITIES,
    N_JUMPS,
    PriorCounts,
    SamplerCorpus,
    sort_by_frequency,
)
from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, WordAlignment
from moses_integration.runtime.jit import kernel, map_in_threads
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes
from moses_integration.text.corpus import Corpus

_MISSING_ID = -1
_CHAINS_PER_DIRECTION = 3
_MAX_VOTING_SWEEPS = 12
_SWEEP_SCALE = 5000  # the fertility model runs for this many sweeps, divided by the square root of the corpus size
_MIN_SWEEPS = 2
_MAX_SWEEPS = 300


class AlignmentCounts(NamedTuple):
    """The counts of one alignment direction. The field names are the tensor names in a saved aligner.

    Word ids index `AlignerModel.vocabularies`, and the id of NULL is the size of the given vocabulary.

    Attributes:
        given: [word pairs], the id of the given word.
        generated: [word pairs], the id of the generated word, in ascending order.
        counts: [word pairs], how often the two words are aligned.
        jumps: [jump distances].
        by_fertility: [given vocabulary, fertilities], how often each word has each fertility.
    """

    given: np.ndarray
    generated: np.ndarray
    counts: np.ndarray
    jumps: np.ndarray
    by_fertility: np.ndarray

    @classmethod
    def from_alignment(cls, given: Corpus, generated: Corpus, alignment: WordAlignment) -> AlignmentCounts:
        """Count a directional alignment.

        Args:
            given: The given side, with frequency ranks as word ids.
            generated: The generated side, with frequency ranks as word ids.
            alignment: (given, generated) points, at most one for each generated token.

        Returns:
            The counts.
        """
        given_positions, generated_positions = alignment.get_corpus_positions(given, generated)
        sample = np.full(len(generated.ids), UNALIGNED, np.int16)
        sample[generated_positions] = alignment.points[:, 0]
        sample_counts = count_alignments(SamplerCorpus.from_corpora(given, generated), sample)

        aligned_ids = np.full(len(generated.ids), len(given.words))
        aligned_ids[generated_positions] = given.ids[given_positions]
        base = len(given.words) + 1
        keys, counts = np.unique(generated.ids.astype(np.int64) * base + aligned_ids, return_counts=True)
        given_ids, generated_ids, counts = np.array([keys % base, keys // base, counts], np.int32)
        return cls(given_ids, generated_ids, counts, sample_counts.jumps, sample_counts.by_fertility)

    def is_valid(self, n_given: int, n_generated: int) -> bool:
        """Test the types, shapes and ranges of the arrays, for vocabularies of `n_given` and `n_generated` words."""
        expected_shapes = [(self.counts.size,)] * 3 + [(N_JUMPS,), (n_given, N_FERTILITIES)]
        has_valid_counts = all(array.dtype.kind == "i" and array.min(initial=0) >= 0 for array in self)
        has_valid_shapes = [array.shape for array in self] == expected_shapes
        has_valid_ids = self.given.max(initial=0) <= n_given and self.generated.max(initial=-1) < n_generated
        return has_valid_counts and has_valid_shapes and has_valid_ids

    def build_prior(self, given_ids: np.ndarray, generated_ids: np.ndarray, n_generated: int) -> PriorCounts:
        """Map the counts to the word ids of a new corpus.

        Args:
            given_ids: For each word of the new given vocabulary, its id in these counts, or -1.
            generated_ids: The same for the new generated vocabulary.
            n_generated: The size of the generated vocabulary of these counts.

        Returns:
            The counts of the words that occur in the new corpus.
        """
        n_given = len(self.by_fertility)
        given_ids = np.append(given_ids, n_given)  # NULL
        new_given = _invert_mapping(given_ids, n_given + 1)[self.given]
        new_generated = _invert_mapping(generated_ids, n_generated)[self.generated]
        rows = np.flatnonzero((new_given != _MISSING_ID) & (new_generated != _MISSING_ID))
        rows = rows[np.argsort(new_generated[rows], kind="stable")]
        # Both arrays get a last row of zeros, which the index `_MISSING_ID` selects.
        word_totals = np.bincount(self.given, self.counts, minlength=n_given + 2).astype(np.int64)
        by_fertility = np.pad(self.by_fertility, ((0, 1), (0, 0))).astype(np.int32)
        return PriorCounts(
            offsets=compute_offsets(np.bincount(new_generated[rows], minlength=len(generated_ids))),
            given=new_given[rows],
            counts=self.counts[rows].astype(np.int64),
            word_totals=word_totals[given_ids],
            jumps=self.jumps.astype(np.int64),
            by_fertility=by_fertility[given_ids[:-1]],
            n_other_words=n_generated - int(np.count_nonzero(generated_ids != _MISSING_ID)),
        )


@dataclass(frozen=True)
class AlignerModel:
    """A trained word aligner: the alignment counts of a corpus in both directions.

    Attributes:
        n_pairs: The number of sentence pairs that were aligned.
        vocabularies: The source and the target vocabulary, each by descending frequency.
        forward: The counts with the source as the given side.
        reverse: The counts with the target as the given side.
    """

    n_pairs: int
    vocabularies: Sequence[Sequence[str]]
    forward: AlignmentCounts
    reverse: AlignmentCounts

    @classmethod
    def from_alignments(
        cls, source: Corpus, target: Corpus, forward: WordAlignment, reverse: WordAlignment
    ) -> AlignerModel:
        """Count the alignments `forward` and `reverse` that `align_bidirectional` gave for `source` and `target`."""
        rows = _find_nonempty_pairs(source, target)
        source, target = (_sort_vocabulary(corpus.select(rows)) for corpus in (source, target))
        return cls(
            n_pairs=len(rows),
            vocabularies=(source.words, target.words),
            forward=AlignmentCounts.from_alignment(source, target, forward.select(rows)),
            reverse=AlignmentCounts.from_alignment(target, source, reverse.select(rows).swap_sides()),
        )

    @property
    def is_valid(self) -> bool:
        """Whether the counts are consistent with the vocabularies, which a corrupt file may violate."""
        n_source, n_target = map(len, self.vocabularies)
        return self.forward.is_valid(n_source, n_target) and self.reverse.is_valid(n_target, n_source)

    def get_word_counts(self) -> list[dict[str, int]]:
        """Return the word frequencies of the source and of the target side of the training corpus."""
        return [
            dict(zip(vocabulary, counts.by_fertility.sum(axis=1).tolist(), strict=True))
            for vocabulary, counts in zip(self.vocabularies, (self.forward, self.reverse), strict=True)
        ]

    def build_priors(self, source: Corpus, target: Corpus) -> list[PriorCounts]:
        """Return the forward and the reverse prior counts for aligning the new corpus `source` and `target`."""
        source_ids, target_ids = (
            corpus.map_vocabulary(vocabulary, _MISSING_ID)[sort_by_frequency(corpus.ids)]
            for corpus, vocabulary in zip((source, target), self.vocabularies, strict=True)
        )
        n_source, n_target = map(len, self.vocabularies)
        return [
            self.forward.build_prior(source_ids, target_ids, n_target),
            self.reverse.build_prior(target_ids, source_ids, n_source),
        ]


class _SamplingSchedule(NamedTuple):
    """The model of each sweep, and the number of final sweeps whose samples vote."""

    models: list[SamplingModel]
    voting_sweeps: int

    @classmethod
    def from_corpus_size(cls, n_pairs: int) -> _SamplingSchedule:
        """Return the schedule for a corpus of `n_pairs` sentence pairs."""
        sweeps = round(_SWEEP_SCALE / math.sqrt(max(1, n_pairs)))
        sweeps = min(max(sweeps, _MIN_SWEEPS), _MAX_SWEEPS)
        models = [SamplingModel.IBM1] * max(2, sweeps // 4)
        models += [SamplingModel.HMM] * max(1, sweeps // 4)
        models += [SamplingModel.FERTILITY] * sweeps
        return cls(models, voting_sweeps=min(_MAX_VOTING_SWEEPS, sweeps * 2 // 3))


def align_bidirectional(
    source: Corpus,
    target: Corpus,
    seed: int,
    threads: int,
    advance: Callable[[int], object],
    model: AlignerModel | None = None,
) -> tuple[WordAlignment, WordAlignment]:
    """Word-align a parallel corpus in both directions.

    Args:
        source: The source side, with at most `MAX_ALIGNED_TOKENS` tokens in a sentence.
        target: The target side, with the same limit.
        seed: The random seed.
        threads: The number of threads, which does not affect the result.
        advance: Called after each sweep with the increase in progress, in percent.
        model: A trained aligner. The corpus is then sampled as if it were appended to the model's training corpus,
            whose alignment stays fixed.

    Returns:
        The forward alignment, with at most one point for each target word, and the reverse alignment, with at most
        one for each source word. Both have (source, target) points.
    """
    rows = _find_nonempty_pairs(source, target)
    sides = source.select(rows), target.select(rows)
    corpora = [SamplerCorpus.from_corpora(given, generated) for given, generated in (sides, sides[::-1])]
    priors = model.build_priors(*sides) if model else list(map(PriorCounts.create_empty, corpora))
    schedule = _SamplingSchedule.from_corpus_size(len(rows) + (model.n_pairs if model else 0))
    samples_by_direction = _collect_samples(corpora, priors, schedule, seed, threads, advance)
    forward, reverse = (
        _to_word_alignment(_compute_majority_vote(samples), corpus, rows, len(source))
        for corpus, samples in zip(corpora, samples_by_direction, strict=True)
    )
    return forward, reverse.swap_sides()


def _find_nonempty_pairs(source: Corpus, target: Corpus) -> np.ndarray:
    """Return the indexes of the sentence pairs that have tokens on both sides."""
    return np.flatnonzero((source.lengths > 0) & (target.lengths > 0))


def _sort_vocabulary(corpus: Corpus) -> Corpus:
    """Return `corpus` with frequency ranks as word ids, as in a `SamplerCorpus`."""
    vocabulary = [corpus.words[k] for k in sort_by_frequency(corpus.ids).tolist()]
    return Corpus(vocabulary, corpus.map_vocabulary(vocabulary)[corpus.ids], corpus.offsets)


def _invert_mapping(ids: np.ndarray, size: int) -> np.ndarray:
    """Return the index in `ids` of each id below `size`, or `_MISSING_ID`."""
    indexes = np.full(size, _MISSING_ID, np.int64)
    indexes[ids[ids != _MISSING_ID]] = np.flatnonzero(ids != _MISSING_ID)
    return indexes


def _collect_samples(
    corpora: list[SamplerCorpus],
    priors: list[PriorCounts],
    schedule: _SamplingSchedule,
    seed: int,
    threads: int,
    advance: Callable[[int], object],
) -> list[np.ndarray]:
    """Run all chains in lockstep, and return each direction's last samples, int16 [samples, generated tokens]."""
    chains = [
        sample_alignments(
            corpus, prior, schedule.models, np.random.default_rng([seed, direction * _CHAINS_PER_DIRECTION + chain])
        )
        for direction, (corpus, prior) in enumerate(zip(corpora, priors, strict=True))
        for chain in range(_CHAINS_PER_DIRECTION)
    ]
    sample_count = schedule.voting_sweeps * _CHAINS_PER_DIRECTION
    samples = [np.empty((sample_count, len(corpus.occurrences)), np.int16) for corpus in corpora]
    sweep_count = len(schedule.models)
    for sweep in range(sweep_count):
        first_row = sweep % schedule.voting_sweeps * _CHAINS_PER_DIRECTION  # a ring buffer
        for index, sample in enumerate(map_in_threads(next, chains, threads)):
            direction, chain = divmod(index, _CHAINS_PER_DIRECTION)
            samples[direction][first_row + chain] = sample
        advance(100 * (sweep + 1) // sweep_count - 100 * sweep // sweep_count)
    return samples


def _to_word_alignment(sample: np.ndarray, corpus: SamplerCorpus, rows: np.ndarray, n_sentences: int) -> WordAlignment:
    """Convert `sample` to (given, generated) points. `rows` has the original index of each sentence of `corpus`."""
    aligned_positions = np.flatnonzero(sample != UNALIGNED)
    sentence_indexes = compute_row_indexes(corpus.generated_offsets)[aligned_positions]
    points = np.column_stack(
        [sample[aligned_positions], aligned_positions - corpus.generated_offsets[sentence_indexes]]
    )
    return WordAlignment.from_points(rows[sentence_indexes], points, n_sentences)


@kernel
def _compute_majority_vote(samples: np.ndarray) -> np.ndarray:
    """Return each token's most frequent position in int16 [samples, tokens]. In a tie, the first to lead is kept."""
    best_positions = samples[0].copy()
    votes = np.zeros(MAX_ALIGNED_TOKENS + 1, np.int64)  # the last element counts `UNALIGNED`
    for token in range(samples.shape[1]):
        for k in range(len(samples)):
            position = samples[k, token]
            votes[position] += 1
            if votes[position] > votes[best_positions[token]]:
                best_positions[token] = position
        for k in range(len(samples)):
            votes[samples[k, token]] = 0
    return best_positions
