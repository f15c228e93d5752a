"""The training data, loss and dev score of a parser and of a reranker.

Both tasks implement `TrainingTask` and `CudaGraphTask` of `treephrase.neural.trainer`. All trees are cleaned and
non-empty. *Silver* trees are the output of a stronger parser.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from parser.config import Preset
from parser.decoders.base import IGNORE_INDEX
from parser.inference import NeuralParser
from parser.metrics.attachment import score_attachments
from parser.metrics.evalb import score_trees
from parser.modules.batching import RaggedTensor, SimpleIndexedText, split_into_batches, to_device
from parser.modules.encoder import EncoderInputs
from parser.modules.pretrained import PretrainedEncoder
from parser.modules.pretrained_embeddings import ProjectedSubwordEmbedding, load_pretrained_subwords
from parser.modules.vocabulary import BOUNDARY_ID, PADDING_ID, WORD_FEATURE_PREFIX, ParserVocabulary
from parser.network import EncodedText, ParserNetwork
from parser.reranker import Reranker
from parser.trees.dependencies import to_dependency_tree
from parser.trees.tree import Tree


class _TreeTask:
    """The sampling and batching of trees. A batch has indices into the gold trees followed by the silver trees."""

    def __init__(self, gold: Sequence[Tree], silver: Sequence[Tree], preset: Preset) -> None:
        self._trees = [*gold, *silver]
        self._n_gold = len(gold)
        self._preset = preset
        self._lengths = [len(tree.words) for tree in self._trees]

    def build_batches(self, rng: np.random.Generator) -> list[list[int]]:
        """Return all gold trees and a sample of the silver ones in batches of similar length, shuffled by `rng`."""
        silver_indices = self._n_gold + rng.permutation(len(self._trees) - self._n_gold)
        indices = np.append(np.arange(self._n_gold), silver_indices[: round(self._n_gold * self._preset.silver_ratio)])
        order = indices[np.argsort(np.take(self._lengths, indices) + rng.random(len(indices)), kind="stable")]
        batches = split_into_batches(
            order.tolist(), self._lengths, self._preset.batch_words, self._preset.batch_sentences
        )
        return [batches[k] for k in rng.permutation(len(batches))]


class ParsingTask(_TreeTask):
    """Trains a parser with teacher forcing.

    Args:
        gold: The gold training trees.
        silver: The silver training trees.
        dev: The trees that select the best epoch.
        language: The language whose tokenisation the trees have.
        preset: The architecture and training settings.
        vectors: Initial embeddings by word. Their dimension overrides that of `preset`.
        device: The device to train on.

    Attributes:
        model: The network in training.
    """

    def __init__(
        self,
        gold: Sequence[Tree],
        silver: Sequence[Tree],
        dev: Sequence[Tree],
        language: str,
        preset: Preset,
        vectors: Mapping[str, np.ndarray],
        device: torch.device,
    ) -> None:
        if vectors:
            preset = preset.with_overrides(embedding_size=len(next(iter(vectors.values()))))
        super().__init__(gold, silver, preset)
        architecture = preset.architecture
        self._dev = dev
        pretrained = None
        if architecture.encoder:
            pretrained = PretrainedEncoder.from_pretrained(architecture.encoder, architecture.fine_tune)
            pretrained.sentence_cache = {}
        vocabulary = ParserVocabulary.from_trees(self._trees, architecture)
        pretrained_subwords = None
        if preset.pieces_from:
            word_counts = Counter(word for tree in self._trees for word in tree.words)
            pretrained_subwords = load_pretrained_subwords(preset.pieces_from, word_counts)
            vocabulary = vocabulary.with_subwords(pretrained_subwords.subwords, pretrained_subwords.tokenizer_json)
        self.model = ParserNetwork(preset, vocabulary, language, pretrained)
        encoder = self.model.encoder
        for word, vector in vectors.items():
            if (feature := WORD_FEATURE_PREFIX + word) in vocabulary.feature_ids:
                encoder.embedding.weight.data[vocabulary.feature_ids[feature]] = torch.from_numpy(vector)
        if pretrained_subwords:
            encoder.embedding = ProjectedSubwordEmbedding(encoder.embedding, pretrained_subwords.vectors)
        self.model.to(device)
        text = _append_lowercased_copy(SimpleIndexedText.from_sentences([tree.words for tree in self._trees]))
        self._text = EncodedText(self.model, text, self.model.encode_words(text.words))
        self._targets = self.model.build_targets(self._trees)

    def compute_loss(self, batch: list[int], rng: np.random.Generator) -> Tensor:
        """Return the mean loss of the trees at the indices `batch`. `rng` selects the sentences to lowercase."""
        inputs, targets = self._build_batch(batch, rng, round_length=False)
        # A frozen pretrained encoder always reads the original case, so that it encodes each sentence only once.
        if inputs.sentences and not self._preset.architecture.fine_tune:
            inputs = inputs._replace(sentences=[self._trees[k].words for k in batch])
        return self._compute_mean_loss(inputs, targets)

    @property
    def supports_cuda_graph(self) -> bool:
        """Whether the loss depends only on tensors. A pretrained encoder reads strings."""
        return not self.model.encoder.pretrained

    def build_tensors(self, batch: list[int], rng: np.random.Generator) -> list[Tensor]:
        """Return the inputs and targets of `batch` with rounded lengths. `rng` selects the sentences to lowercase."""
        inputs, targets = self._build_batch(batch, rng, round_length=True)
        return [inputs.features, inputs.lengths, *targets]

    def compute_loss_from_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the mean loss for `tensors`, a result of `build_tensors`."""
        features, lengths, *targets = tensors
        return self._compute_mean_loss(EncoderInputs(features, lengths, []), targets)

    def _build_batch(
        self, batch: list[int], rng: np.random.Generator, round_length: bool
    ) -> tuple[EncoderInputs, list[Tensor]]:
        """Return the padded inputs and targets of `batch`."""
        indices = np.array(batch)
        is_lowercased = rng.random(len(batch)) < self._preset.lowercase_rate
        inputs = self._text.build_batch(indices + is_lowercased * len(self._trees), round_length)
        return inputs, [targets.pad_batch(indices, round_length=round_length) for targets in self._targets]

    def _compute_mean_loss(self, inputs: EncoderInputs, targets: Sequence[Tensor]) -> Tensor:
        """Apply word dropout, and return the loss per word, or per sentence for the paper's SGD."""
        features, lengths, sentences = inputs
        is_dropped = (torch.rand_like(features, dtype=torch.float32) < self._preset.word_dropout) & (
            features != BOUNDARY_ID
        )
        noisy_inputs = EncoderInputs(features.masked_fill(is_dropped, PADDING_ID), lengths, sentences)
        loss = self.model.compute_loss(noisy_inputs, targets)
        return loss / (len(lengths) if self._preset.optimizer == "sgd" else lengths.sum())

    def export_network(self) -> ParserNetwork:
        """Convert the network to its stored form, and return it. Training cannot continue afterwards."""
        if isinstance(self.model.encoder.embedding, ProjectedSubwordEmbedding):
            self.model.encoder.embedding = self.model.encoder.embedding.to_embedding_bag()
        return self.model

    def compute_dev_score(self) -> float:
        """Return the bracket F1 of a greedy search, or its labelled attachment score for dependencies."""
        predictions = NeuralParser([self.model], beam=1, length_control=True).parse([tree.words for tree in self._dev])
        if self._preset.architecture.dependencies:
            return score_attachments(map(to_dependency_tree, self._dev), map(to_dependency_tree, predictions)).las
        return score_trees(self._dev, predictions).all.f1


def _append_lowercased_copy(text: SimpleIndexedText) -> SimpleIndexedText:
    """Return the sentences of `text`, followed by the same sentences in lower case."""
    return SimpleIndexedText(
        words=[*text.words, *map(str.lower, text.words)],
        ids=np.append(text.ids, text.ids + len(text.words)),
        offsets=np.append(text.offsets, text.offsets[1:] + len(text.ids)),
    )


class RerankingTask(_TreeTask):
    """Trains a reranker as a language model of linearised trees.

    Args:
        gold: The gold training trees.
        silver: The silver training trees.
        dev: The trees that select the best epoch.
        preset: The training settings.
        device: The device to train on.

    Attributes:
        model: The reranker in training.
    """

    supports_cuda_graph = True

    def __init__(
        self, gold: Sequence[Tree], silver: Sequence[Tree], dev: Sequence[Tree], preset: Preset, device: torch.device
    ) -> None:
        super().__init__(gold, silver, preset)
        self.model: Reranker = Reranker.from_trees(self._trees, preset.dropout).to(device)
        self._dev = dev
        self._targets = RaggedTensor.from_sequences(list(map(self.model.linearize, self._trees)), IGNORE_INDEX, device)

    def compute_loss(self, batch: list[int], rng: np.random.Generator) -> Tensor:
        """Return the loss per word of the trees at the indices `batch`. `rng` is unused."""
        return self.compute_loss_from_tensors(self._build_batch(batch, round_length=False))

    def build_tensors(self, batch: list[int], rng: np.random.Generator) -> list[Tensor]:
        """Return the symbols of `batch`, padded to a rounded length, and its sentence lengths. `rng` is unused."""
        return self._build_batch(batch, round_length=True)

    def compute_loss_from_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the loss per word for `tensors`, a result of `build_tensors`."""
        targets, lengths = tensors
        return -self.model(targets).sum() / lengths.sum()

    def _build_batch(self, batch: list[int], round_length: bool) -> list[Tensor]:
        targets = self._targets.pad_batch(np.array(batch), round_length=round_length)
        return [targets, to_device(np.array([self._lengths[k] for k in batch]), targets.device)]

    def compute_dev_score(self) -> float:
        """Return the negative perplexity per word, so that higher is better."""
        return -math.exp(-sum(self.model.score_trees(self._dev)) / sum(len(tree.words) for tree in self._dev))
