"""An LSTM language model of linearised trees with their words, for reranking (Choe and Charniak 2016)."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from parser.decoders.attention import END, BracketVocabulary
from parser.decoders.base import IGNORE_INDEX
from parser.modules.batching import RaggedTensor
from parser.modules.encoder import SharedDropout
from parser.modules.vocabulary import compute_word_shape
from parser.trees.tree import Tree

_HIDDEN_SIZE = 256
_MAX_VOCABULARY_WORDS = 10_000
_BATCH_SYMBOLS = 4_000  # bounds memory: each symbol has a row of logits over the whole vocabulary
_UNKNOWN_WORD = " "  # no word contains a space


def _get_unknown_word_class(word: str) -> str:
    """Return the vocabulary entry that replaces a rare `word`: the start of its shape, and its suffix."""
    return f"{_UNKNOWN_WORD}{compute_word_shape(word)[:2]} {word[-2:].lower()}"


class Reranker(nn.Module):
    """A two-layer LSTM language model with tied input and output embeddings.

    Args:
        labels: The constituent labels.
        words: The vocabulary, which includes classes of rare words. Its first entry is the unknown word.
        dropout: The dropout rate.
    """

    def __init__(self, labels: Sequence[str], words: Sequence[str], dropout: float = 0.0) -> None:
        super().__init__()
        self.labels = labels
        self.words = words
        self._word_ids = {word: k for k, word in enumerate(words)}
        self._symbols = BracketVocabulary(labels, len(words))
        self.embedding = nn.Embedding(self._symbols.size, _HIDDEN_SIZE)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.layers = nn.ModuleList(nn.LSTM(_HIDDEN_SIZE, _HIDDEN_SIZE) for _ in range(2))
        self.bias = nn.Parameter(torch.zeros(self._symbols.size))
        self.dropout = SharedDropout(dropout)

    @classmethod
    def from_trees(cls, trees: Sequence[Tree], dropout: float) -> Reranker:
        """Return an untrained model with the labels and words of `trees`, and the rate `dropout`."""
        word_counts = Counter(word for tree in trees for word in tree.words)
        words = {word for word, count in word_counts.most_common(_MAX_VOCABULARY_WORDS) if count > 1}
        class_counts = Counter(_get_unknown_word_class(word) for word in word_counts if word not in words)
        word_classes = sorted(word_class for word_class, count in class_counts.items() if count > 2)
        vocabulary = [_UNKNOWN_WORD, *sorted(words), *word_classes]
        return cls(sorted({label for tree in trees for label, _, _ in tree.spans}), vocabulary, dropout)

    def linearize(self, tree: Tree) -> list[int]:
        """Return the symbol IDs of the brackets and words of a cleaned `tree`."""
        word_ids = self._word_ids
        word_symbols = [word_ids.get(word) or word_ids.get(_get_unknown_word_class(word), 0) for word in tree.words]
        return self._symbols.linearize(tree, word_symbols)

    def forward(self, targets: Tensor) -> Tensor:
        """Return the log probabilities [trees] of `targets` [steps, trees], which are padded with `IGNORE_INDEX`."""
        states = self.embedding(torch.cat([torch.full_like(targets[:1], END), targets[:-1].clamp(min=END)]))
        for layer in self.layers:
            states = layer(self.dropout(states))[0]
        scores = nn.functional.linear(self.dropout(states), self.embedding.weight, self.bias).flatten(0, 1).float()
        losses = nn.functional.cross_entropy(scores, targets.flatten(), ignore_index=IGNORE_INDEX, reduction="none")
        return -losses.view_as(targets).sum(dim=0)

    @torch.inference_mode()
    def score_trees(self, trees: Sequence[Tree]) -> list[float]:
        """Switch to evaluation mode, and return the log probability of each of the cleaned `trees`."""
        self.eval()
        sequences = RaggedTensor.from_sequences(list(map(self.linearize, trees)), IGNORE_INDEX, self.bias.device)
        batch_size = max(1, _BATCH_SYMBOLS // sequences.lengths.max())
        batches = np.split(np.arange(len(trees)), range(batch_size, len(trees), batch_size))
        return torch.cat([self(sequences.pad_batch(batch)) for batch in batches]).tolist()
