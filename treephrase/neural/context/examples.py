"""The context model's training examples, and their conversion to batches of tensors.

Each target token is tied to exactly one source token, its *affiliation* (Devlin et al. 2014).

In array shapes, B is the number of sentences, S of source positions, T of target tokens, C of a sentence's candidate
words and V of the distinct candidate words of a batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.runtime.ragged import compute_row_indexes
from moses_integration.text.corpus import Corpus
from parser.modules.batching import to_device
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.neural.context.dictionary import NULL_WORD_ID, renumber_by_frequency
from treephrase.neural.context.model import ContextModel

MAX_TRAINING_TOKENS = 200
_LENGTH_JITTER = 4.0  # in tokens; varies the batches between epochs, and adds little padding


def compute_affiliations(source: Corpus, target: Corpus, alignment: WordAlignment) -> np.ndarray:
    """Affiliate each target token with one source token.

    Among the source tokens that a target token is aligned to, the one with the highest P(target word | source word) is
    chosen. An unaligned token inherits the affiliation of the next aligned token, or else of the last one.

    >>> source = Corpus.from_sentences([["green", "house"]])
    >>> target = Corpus.from_sentences([["la", "casa", "verde", "."]])
    >>> alignment = WordAlignment.from_points(np.zeros(2), np.array([[1, 1], [0, 2]]), 1)
    >>> compute_affiliations(source, target, alignment).tolist()
    [1, 1, 0, 0]

    Args:
        source: The source side of the corpus.
        target: The target side.
        alignment: Their word alignment. Every sentence pair must have an alignment point.

    Returns:
        For each target token of the corpus, a 0-based position in its source sentence.
    """
    source_positions, target_positions = alignment.get_corpus_positions(source, target)
    source_ids = source.ids[source_positions]
    pair_keys = source_ids.astype(np.int64) * len(target.words) + target.ids[target_positions]
    _, pair_by_point, pair_counts = np.unique(pair_keys, return_inverse=True, return_counts=True)
    probabilities = pair_counts[pair_by_point] / np.bincount(source.ids)[source_ids]

    point_order = np.lexsort((-probabilities, target_positions))
    aligned_positions, first_indices = np.unique(target_positions[point_order], return_index=True)
    affiliations = alignment.points[point_order[first_indices], Side.SOURCE]

    next_aligned = np.searchsorted(aligned_positions, np.arange(len(target.ids)))
    last_aligned = np.searchsorted(aligned_positions, target.offsets[1:]) - 1
    return affiliations[np.minimum(next_aligned, last_aligned[compute_row_indexes(target.offsets)])]


@dataclass(frozen=True)
class TrainingExamples:
    """The sentence pairs that a context model is trained on.

    Attributes:
        source: The source side, after `renumber_by_frequency`.
        target: The target side, likewise.
        affiliations: The result of `compute_affiliations`.
    """

    source: Corpus
    target: Corpus
    affiliations: np.ndarray

    @classmethod
    def from_corpus(cls, source: Corpus, target: Corpus, alignment: WordAlignment) -> TrainingExamples:
        """Select the sentence pairs that have an alignment point and at most `MAX_TRAINING_TOKENS` tokens per side.

        Args:
            source: The source side of the corpus.
            target: The target side.
            alignment: Their word alignment.

        Returns:
            The selected pairs, in corpus order.

        Raises:
            ValidationError: No sentence pair qualifies.
        """
        is_short = np.maximum(source.lengths, target.lengths) <= MAX_TRAINING_TOKENS
        usable_indices = np.flatnonzero(is_short & (np.diff(alignment.offsets) > 0))
        if not len(usable_indices):
            raise ValidationError(
                f"cannot train a context model: none of the {len(source):,} sentence pairs has "
                f"an alignment point and at most {MAX_TRAINING_TOKENS} tokens per side"
            )
        source = renumber_by_frequency(source.select(usable_indices))
        target = renumber_by_frequency(target.select(usable_indices))
        return cls(source, target, compute_affiliations(source, target, alignment.select(usable_indices)))

    def build_batches(self, indices: np.ndarray, batch_tokens: int, rng: np.random.Generator) -> list[list[int]]:
        """Group sentence pairs into batches whose source sentences have equal length, and so need no padding.

        Args:
            indices: The indices of the sentence pairs to use.
            batch_tokens: The approximate number of target tokens in a batch.
            rng: Randomizes the grouping and the order.

        Returns:
            The sentence pair indices of each batch, with the batches in random order.
        """
        source_lengths = self.source.lengths[indices]
        target_lengths = self.target.lengths[indices]
        order = np.lexsort((target_lengths + _LENGTH_JITTER * rng.random(len(indices)), source_lengths))
        batches = []
        for bucket in np.split(order, np.flatnonzero(np.diff(source_lengths[order])) + 1):
            batch_count = min(-(-target_lengths[bucket].sum() // batch_tokens), len(bucket))
            batches += [indices[batch].tolist() for batch in np.array_split(bucket, batch_count)]
        return [batches[index] for index in rng.permutation(len(batches))]


class ContextBatch(NamedTuple):
    """All inputs of a training step, precomputed so that the step never synchronizes with a GPU.

    Attributes:
        source_ids: [B, S], the source word ids, with the empty word at both boundaries.
        translation_counts: [B, S], the number of distinct translations of each source word.
        vocabulary: [V], the target word ids of all candidates.
        candidates: [B, C], each sentence's candidates as indices into `vocabulary`.
        pair_counts: [B, S, C], the dictionary's counts without those of the sentence pair itself (leave-one-out), so
            that they resemble the counts of an unseen sentence.
        target_columns: [B, T], the index of each target token among its sentence's candidates, padded with 0.
        affiliations: [B, T], the affiliation of each target token as an index into S, padded with 0.
        target_lengths: [B], the number of target tokens.
    """

    source_ids: Tensor
    translation_counts: Tensor
    vocabulary: Tensor
    candidates: Tensor
    pair_counts: Tensor
    target_columns: Tensor
    affiliations: Tensor
    target_lengths: Tensor


def build_batch(
    examples: TrainingExamples, indices: np.ndarray, model: ContextModel, device: torch.device
) -> ContextBatch:
    """Convert sentence pairs to tensors.

    Args:
        examples: The training corpus.
        indices: The indices of sentence pairs whose source sentences have equal length.
        model: Supplies the dictionary and selects the candidate words.
        device: The device of the tensors.

    Returns:
        The batch, with a row for each of `indices`.
    """
    source = examples.source
    target = examples.target
    source_ids = np.pad(source.select(indices).ids.reshape(len(indices), -1), [(0, 0), (1, 1)]).astype(np.int64)
    target_lengths = target.offsets[indices + 1] - target.offsets[indices]
    is_token = np.arange(target_lengths.max()) < target_lengths[:, None]
    target_positions = np.where(is_token, target.offsets[indices, None] + np.arange(target_lengths.max()), 0)
    target_ids = np.where(is_token, target.ids[target_positions], NULL_WORD_ID).astype(np.int64)
    affiliations = np.where(is_token, examples.affiliations[target_positions] + 1, 0).astype(np.int64)

    candidate_ids = model.select_candidates(source_ids, target_ids)
    target_columns = (target_ids[:, :, None] == candidate_ids[:, None, :]).argmax(axis=2)
    vocabulary, candidates = np.unique(candidate_ids, return_inverse=True)

    pair_counts = model.dictionary.get_counts(source_ids, candidate_ids)
    sentences = np.arange(len(indices))[:, None]
    is_deleted = np.ones(source_ids.shape, bool)
    is_deleted[sentences, affiliations] = False
    pair_counts[:, :, NULL_WORD_ID] -= is_deleted
    np.subtract.at(pair_counts, (sentences, affiliations, target_columns), np.float32(1))
    np.maximum(pair_counts, 0, out=pair_counts)  # the boundaries and pruned translations had no count to subtract from

    translation_counts = model.dictionary.count_translations(source_ids)
    arrays = (
        source_ids,
        translation_counts,
        vocabulary,
        candidates.reshape(candidate_ids.shape),
        pair_counts,
        target_columns,
        affiliations,
        target_lengths,
    )
    return ContextBatch(*(to_device(array, device) for array in arrays))
