"""Batching sentences of similar length, and building a batch's tensors without a Python loop over its sentences."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


def split_into_batches(
    order: Iterable[int], lengths: Sequence[int], max_words: int, max_sentences: int
) -> list[list[int]]:
    """Split sentences into consecutive batches.

    Args:
        order: The sentence indices, sorted by increasing length.
        lengths: The length of each sentence, by index.
        max_words: The maximum size of a batch of several sentences, including padding and two boundaries for each.
        max_sentences: The maximum number of sentences in a batch.

    Returns:
        The sentence indices of each batch.
    """
    batches: list[list[int]] = []
    for k in order:
        if not batches or (len(batches[-1]) + 1) * (lengths[k] + 2) > max_words or len(batches[-1]) == max_sentences:
            batches.append([])
        batches[-1].append(k)
    return batches


def pad_sequences(sequences: Sequence[Sequence[int]]) -> Tensor:
    """Return `sequences` as the columns of a CPU tensor, padded with 0."""
    return RaggedTensor.from_sequences(sequences, 0, torch.device("cpu")).pad_batch(np.arange(len(sequences)))


@dataclass(frozen=True)
class RaggedTensor:
    """Sequences of different lengths in one tensor.

    Attributes:
        values: The concatenated sequences, followed by one row of padding.
        starts: The offset of each sequence in `values`.
        lengths: The number of rows of each sequence.
    """

    values: Tensor
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_sequences(cls, sequences: Sequence[Sequence[int]], padding: int, device: torch.device) -> RaggedTensor:
        """Concatenate `sequences` and the value `padding` on `device`."""
        lengths = np.fromiter(map(len, sequences), np.int64)
        values = np.fromiter(chain(*sequences, [padding]), np.int64)
        return cls(torch.from_numpy(values).to(device), np.cumsum(lengths) - lengths, lengths)

    def get_padded_indices(self, batch: np.ndarray, margin: int = 0, round_length: bool = False) -> Tensor:
        """Return the indices into `values` that `pad_batch` reads for the same `batch`, `margin` and `round_length`."""
        lengths = self.lengths[batch]
        max_length = _round_up_length(int(lengths.max())) if round_length else lengths.max()
        steps = np.arange(-margin, max_length + margin)[:, None]
        indices = np.where((steps >= 0) & (steps < lengths), self.starts[batch] + steps, len(self.values) - 1)
        return to_device(indices, self.values.device)

    def pad_batch(self, batch: np.ndarray, margin: int = 0, round_length: bool = False) -> Tensor:
        """Gather some sequences into a padded, time-major tensor.

        Args:
            batch: The indices of the sequences.
            margin: The number of padding rows before and after the longest sequence.
            round_length: Whether to round the length up, so that training needs CUDA graphs for only a few shapes.

        Returns:
            A tensor [max length + 2 * margin, len(batch), ...].
        """
        return self.values[self.get_padded_indices(batch, margin, round_length)]


def _round_up_length(length: int) -> int:
    """Round `length` up to one of at most four values between consecutive powers of 2.

    >>> [_round_up_length(length) for length in (1, 9, 16, 33, 100)]
    [4, 12, 16, 40, 112]
    """
    step = max(4, 1 << length.bit_length() >> 3)
    return -(-length // step) * step


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without waiting for the device's queued kernels."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class IndexedText(Protocol):
    """Tokenised sentences as indices into a vocabulary."""

    @property
    def words(self) -> Sequence[str]:
        """The vocabulary."""

    @property
    def ids(self) -> np.ndarray:
        """The index in `words` of each token of the concatenated sentences."""

    @property
    def offsets(self) -> np.ndarray:
        """The sentence boundaries: sentence k is ``ids[offsets[k]:offsets[k + 1]]``."""


@dataclass(frozen=True)
class SimpleIndexedText:
    """A minimal implementation of `IndexedText`, which documents the attributes."""

    words: Sequence[str]
    ids: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_sentences(cls, sentences: Sequence[Sequence[str]]) -> SimpleIndexedText:
        """Index the tokens of `sentences` in order of first occurrence."""
        word_ids: defaultdict[str, int] = defaultdict(lambda: len(word_ids))
        ids = np.fromiter(map(word_ids.__getitem__, chain.from_iterable(sentences)), np.int32)
        return cls(list(word_ids), ids, np.cumsum([0, *map(len, sentences)]))


def get_sentence(text: IndexedText, index: int) -> list[str]:
    """Return the tokens of the sentence `index` of `text`."""
    return [text.words[word_id] for word_id in text.ids[text.offsets[index] : text.offsets[index + 1]].tolist()]
