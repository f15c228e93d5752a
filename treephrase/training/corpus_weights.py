"""Choosing the weight of each training corpus in the phrase table (Sennrich 2012).

The counts of the corpora are summed with these weights. They minimise the cross-entropy of p(f|e) and p(e|f) on the
phrase pairs that are extracted from the dev set.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from moses_integration.alignment.eflomal import AlignerModel
from moses_integration.alignment.symmetrize import symmetrize
from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, WordAlignment
from moses_integration.phrase_table.extraction import extract_phrases
from moses_integration.phrase_table.mixture_weights import DevPairs
from moses_integration.phrase_table.phrase_pairs import N_COUNTS, PAIR_COUNT
from moses_integration.runtime.hashing import build_index, find_rows, hash_pairs, hash_spans
from moses_integration.runtime.jit import make_slices
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes
from moses_integration.text.corpus import Corpus
from treephrase.progress import Progress
from treephrase.treebank.align import align_bidirectionally

type AlignedSentences = tuple[Corpus, Corpus, WordAlignment]

_MAX_PHRASE_LENGTH = 7
_SHARD_SIZE = 10_000  # sentence pairs


def align_dev_set(
    training: AlignedSentences, dev: Sequence[Corpus], heuristic: str, seed: int, threads: int, progress: Progress
) -> AlignedSentences:
    """Align a dev set with the counts of the training corpus as a prior, so that it affects no training alignment.

    Args:
        training: The word-aligned training corpus.
        dev: The source and the target side of the dev set.
        heuristic: The symmetrisation heuristic.
        seed: The random seed.
        threads: The number of threads.
        progress: Receives progress updates.

    Returns:
        The dev pairs that are short enough to align, with their word alignment.
    """
    source, target, alignment = training
    rows = np.flatnonzero(np.maximum(*(side.lengths for side in dev)) <= MAX_ALIGNED_TOKENS)
    dev_source, dev_target = (side.select(rows) for side in dev)
    forward = _select_one_point_per_token(alignment, target, side=1)
    reverse = _select_one_point_per_token(alignment, source, side=0)
    model = AlignerModel.from_alignments(source, target, forward, reverse)
    directions = align_bidirectionally([dev_source, dev_target], seed, threads, progress, model)
    return dev_source, dev_target, symmetrize(*directions, heuristic)


def _select_one_point_per_token(alignment: WordAlignment, corpus: Corpus, side: int) -> WordAlignment:
    """Return a directional alignment, with the first point of each token of `corpus`, the text of `side`."""
    _, indexes = np.unique(alignment.get_side_positions(corpus, side), return_index=True)
    sentence_indexes = compute_row_indexes(alignment.offsets)
    return WordAlignment.from_points(sentence_indexes[indexes], alignment.points[indexes], len(alignment))


def count_dev_pairs(training: AlignedSentences, sizes: Sequence[int], dev: AlignedSentences) -> np.ndarray:
    """Count the dev set's phrase pairs in each training corpus, a shard at a time.

    Args:
        training: The concatenated, word-aligned corpora.
        sizes: The number of sentence pairs of each corpus.
        dev: The word-aligned dev set.

    Returns:
        [dev instances, corpora, (c(e), c(f), c(f,e))].
    """
    dev_hashes = _hash_instances(dev)
    indexes = list(map(build_index, dev_hashes))
    counts = np.zeros((len(dev_hashes[PAIR_COUNT]), len(sizes), N_COUNTS))
    for corpus_index, (start, end) in enumerate(pairwise(compute_offsets(list(sizes)).tolist())):
        corpus = _slice_text(training, slice(start, end))
        for shard in make_slices(end - start, _SHARD_SIZE):
            for column, hashes in enumerate(_hash_instances(_slice_text(corpus, shard))):
                rows = find_rows(indexes[column], hashes)
                counts[:, corpus_index, column] += np.bincount(rows[rows >= 0], minlength=len(counts))
    for column, hashes in enumerate(dev_hashes):  # only the first instance of each phrase or pair has been counted
        counts[:, :, column] = counts[find_rows(indexes[column], hashes), :, column]
    return counts


def _slice_text(text: AlignedSentences, rows: slice) -> AlignedSentences:
    source, target, alignment = text
    return source[rows], target[rows], alignment[rows]


def _hash_instances(text: AlignedSentences) -> list[np.ndarray]:
    """Extract the instances of `text`, and return the hashes of their target phrases, source phrases and pairs."""
    instances = extract_phrases(*text, _MAX_PHRASE_LENGTH)
    hashes = []
    for side, corpus in enumerate(text[:2]):
        starts = instances.get_start_offsets(side, corpus)
        hashes.append(hash_spans(corpus.hash_tokens(), starts, starts + instances.get_lengths(side)))
    return [*reversed(hashes), hash_pairs(*hashes)]


def choose_weights(counts: np.ndarray) -> list[float]:
    """Find the weights that minimise the cross-entropy of the dev set's phrase pairs.

    Args:
        counts: The result of `count_dev_pairs`.

    Returns:
        The weight of each corpus relative to the first, to three significant digits. Without any dev pair, all are 1.
    """
    weights = DevPairs.from_counts(counts, np.ones(len(counts))).optimize_weights()
    return [float(f"{weight:.3g}") for weight in weights / weights[0]]
