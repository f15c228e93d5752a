"""The context model's network: an encoder of the source sentence, and four heads that predict its translation.

In tensor shapes, B is the number of sentences, S of source positions, T of target steps and C of candidate words.
E is the size of an embedding, N of an encoder state and H of a state of the joint head's LSTM.

A source sentence has the empty word at both boundaries, so its tokens have the positions 1 to S - 2. A *jump* leads
from the source position of one target token to that of the next.

The names of the attributes that hold parameters or submodules are stored in model files.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from parser.modules.batching import to_device
from treephrase.neural.context.settings import ContextArchitecture

MAX_FERTILITY = 3
_MAX_JUMP_DISTANCE = 8  # longer jumps share the bias of this distance
_DISTANCE_BUCKET_COUNT = 2 * _MAX_JUMP_DISTANCE + 1
_EMBEDDING_INIT_SCALE = 0.05


class CandidateWords(NamedTuple):
    """The target words of a softmax, with their prior probabilities.

    Attributes:
        vectors: [B, C, E + 1], each word's embedding followed by the logarithm of its base probability.
        prior_log_ratios: [B, S, C], what the dictionary's counts add to that logarithm at each source position.
    """

    vectors: Tensor
    prior_log_ratios: Tensor

    @classmethod
    def from_counts(
        cls, embeddings: Tensor, base_probabilities: Tensor, pair_counts: Tensor, translation_counts: Tensor
    ) -> CandidateWords:
        """Compute the priors by Witten-Bell smoothing: P(t | s) ∝ base(t) + count(s, t) / translations(s).

        Args:
            embeddings: [B, C, E], the embeddings of the candidates.
            base_probabilities: [B, C], base(t).
            pair_counts: [B, S, C], count(s, t).
            translation_counts: [B, S], translations(s), the number of distinct translations of s.

        Returns:
            The candidates, with priors for all source positions.
        """
        vectors = torch.cat([embeddings, base_probabilities.log()[..., None]], dim=-1)
        return cls(
            vectors, torch.log1p(pair_counts / (translation_counts[:, :, None] * base_probabilities[:, None, :]))
        )

    def select_positions(self, positions: Tensor) -> CandidateWords:
        """Return the candidates with `prior_log_ratios` [B, T, C] for the source `positions` [B, T]."""
        return CandidateWords(self.vectors, _gather_positions(self.prior_log_ratios, positions))


def _gather_positions(values: Tensor, positions: Tensor) -> Tensor:
    """Return the rows `positions` [B, T] of each sentence of `values` [B, S, width]: [B, T, width]."""
    sentence_count, length, width = values.shape
    rows = positions + length * torch.arange(sentence_count, device=positions.device)[:, None]
    return values.reshape(-1, width).index_select(0, rows.flatten()).view(sentence_count, -1, width)


class SentenceDropout(NamedTuple):
    """Dropout with one mask per sentence, since drawing a mask per token is slow on a CPU.

    Attributes:
        rate: The dropout probability.
        rng: Draws the masks. None disables dropout.
    """

    rate: float = 0.0
    rng: np.random.Generator | None = None

    def __call__(self, values: Tensor) -> Tensor:
        """Return `values` [B, steps, width] after dropout."""
        if self.rng is None:
            return values
        keep_mask = self.rng.random((values.shape[0], 1, values.shape[2])) >= self.rate
        return values * (to_device(keep_mask, values.device).to(values.dtype) / (1 - self.rate))


NO_DROPOUT = SentenceDropout()


class WordEmbedding(nn.Module):
    """Embeds a word as the sum of the embeddings of its features.

    Args:
        feature_count: The size of the feature vocabulary.
        embedding_size: E.
    """

    def __init__(self, feature_count: int, embedding_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(feature_count, embedding_size) * _EMBEDDING_INIT_SCALE)

    def forward(self, feature_ids: Tensor) -> Tensor:
        """Return the vectors [words, E] for `feature_ids` [words, `FEATURES_PER_WORD`]."""
        return self.weight.index_select(0, feature_ids.flatten()).unflatten(0, feature_ids.shape).sum(dim=1)


class WordHead(nn.Module):
    """Scores candidate words. It is initialized to the dictionary's prior, and learns to weight both of its terms.

    Args:
        input_size: The size of the states that it reads.
        architecture: The network's hyperparameters.
    """

    def __init__(self, input_size: int, architecture: ContextArchitecture) -> None:
        super().__init__()
        self.query = nn.Linear(input_size, architecture.embedding_size + 2)  # the last two outputs weight the prior
        self.uses_prior = architecture.prior
        with torch.no_grad():
            self.query.weight[-2:] = 0
            self.query.bias[-2:] = 1

    def forward(self, states: Tensor, candidates: CandidateWords) -> Tensor:
        """Return the logits [B, T, C] of `candidates`, which must have a prior for each of `states` [B, T, N]."""
        query = self.query(states)
        logits = query[..., :-1] @ candidates.vectors.mT
        return logits + query[..., -1:] * candidates.prior_log_ratios if self.uses_prior else logits.float()


class JumpPointer(nn.Module):
    """A pointer network that selects the next source position by its state, its distance and its coverage.

    Args:
        input_size: The size of the queries.
        architecture: The network's hyperparameters.
    """

    def __init__(self, input_size: int, architecture: ContextArchitecture) -> None:
        super().__init__()
        self.key = nn.Linear(architecture.state_size, architecture.pointer_size)
        self.query = nn.Linear(input_size, architecture.pointer_size)
        self.by_jump = nn.Linear(input_size, 2 * _DISTANCE_BUCKET_COUNT)  # a bias per distance and coverage

    def forward(self, queries: Tensor, states: Tensor, start_positions: Tensor, is_covered: Tensor | bool) -> Tensor:
        """Score the jumps to all source positions.

        Args:
            queries: [B, T, `input_size`], the state before each jump.
            states: [B, S, N], the encoder states.
            start_positions: [B, T], the source position that each jump starts from.
            is_covered: bool [B, T, S], whether a position was visited before the jump, or False to ignore coverage.

        Returns:
            Log probabilities [B, T, S].
        """
        distances = torch.arange(states.shape[1], device=states.device) - start_positions[..., None]
        buckets = (
            distances.clamp(-_MAX_JUMP_DISTANCE, _MAX_JUMP_DISTANCE)
            + _MAX_JUMP_DISTANCE
            + _DISTANCE_BUCKET_COUNT * is_covered
        )
        logits = self.query(queries) @ self.key(states).mT + self.by_jump(queries).gather(2, buckets)
        return logits.float().log_softmax(dim=-1)


class JointHead(nn.Module):
    """An LSTM over the target prefix that predicts the next token's source position, and then the token.

    Its input is the previous token and the encoder state of that token's affiliation. No prediction is fed back, so
    training processes a whole sentence in one fused LSTM call.

    Args:
        architecture: The network's hyperparameters.
    """

    def __init__(self, architecture: ContextArchitecture) -> None:
        super().__init__()
        self.word_input = nn.LayerNorm(architecture.embedding_size)
        self.source_input = nn.Linear(architecture.state_size, architecture.embedding_size)
        self.lstm = nn.LSTM(2 * architecture.embedding_size, architecture.decoder_size, batch_first=True)
        self.pointer = JumpPointer(architecture.decoder_size, architecture)
        self.from_history = nn.Linear(architecture.decoder_size, architecture.state_size)
        self.from_source = nn.Linear(architecture.state_size, architecture.state_size, bias=False)
        self.words = WordHead(architecture.state_size, architecture)

    def encode_history(
        self, states: Tensor, embeddings: Tensor, positions: Tensor, dropout: SentenceDropout = NO_DROPOUT
    ) -> Tensor:
        """Run the LSTM over target sentences.

        Args:
            states: [B, S, N], the encoder states.
            embeddings: [B, T, E], the target tokens.
            positions: [B, T], their affiliations.
            dropout: Applied to the LSTM's input and output.

        Returns:
            The LSTM state after each token, [B, T, H].
        """
        inputs = torch.cat(
            [self.word_input(embeddings), _gather_positions(self.source_input(states), positions)], dim=-1
        )
        return dropout(self.lstm(dropout(inputs))[0])

    def encode_prefix_tree(
        self,
        states: Tensor,
        embeddings: Tensor,
        word_indices: Tensor,
        positions: Tensor,
        parents: Tensor,
        level_offsets: list[int],
    ) -> Tensor:
        """Compute `encode_history` for all hypotheses of one sentence, and process each shared prefix once.

        Args:
            states: [1, S, N], the encoder states.
            embeddings: [words, E], the distinct target words.
            word_indices: [nodes], each prefix tree node's index into `embeddings`.
            positions: [nodes], each node's affiliation.
            parents: [nodes], each node's parent. The root is its own parent.
            level_offsets: The nodes at depth d are ``level_offsets[d]:level_offsets[d + 1]``.

        Returns:
            The LSTM state after each node, [nodes, H].
        """
        input_weights, recurrent_weights, input_bias, recurrent_bias = self.lstm.parameters()
        word_weights, source_weights = input_weights.chunk(2, dim=1)
        word_inputs = functional.linear(self.word_input(embeddings), word_weights, input_bias)
        position_inputs = functional.linear(self.source_input(states[0]), source_weights, recurrent_bias)
        inputs = word_inputs[word_indices] + position_inputs[positions]
        recurrence = recurrent_weights.T.contiguous()
        hidden, cell = torch.zeros(2, len(word_indices), self.lstm.hidden_size)
        for start, end in pairwise(level_offsets):
            previous = parents[start:end]
            gates = torch.addmm(inputs[start:end], hidden[previous], recurrence)
            input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, dim=1)
            cell[start:end] = forget_gate.sigmoid() * cell[previous] + input_gate.sigmoid() * cell_gate.tanh()
            hidden[start:end] = output_gate.sigmoid() * cell[start:end].tanh()
        return hidden

    def compute_word_states(self, history: Tensor, states: Tensor, positions: Tensor) -> Tensor:
        """Compute the input from which the submodule `words` predicts the next token.

        Args:
            history: [B, T, H], the LSTM state before each token.
            states: [B, S, N], the encoder states.
            positions: [B, T], the affiliation of each token.

        Returns:
            States with shape [B, T, N].
        """
        return functional.gelu(self.from_history(history) + _gather_positions(self.from_source(states), positions))


class ContextNetwork(nn.Module):
    """A bidirectional LSTM encoder with four heads.

    Args:
        architecture: The hyperparameters.
        source_feature_count: The size of the source language's feature vocabulary.
        target_feature_count: The size of the target language's.

    Attributes:
        lexical: The head that predicts a source token's translations from the source alone.
        fertility: The head that predicts how many they are.
        order: The head that predicts which source token is translated next, from the source alone.
        joint: The head that also conditions on the target prefix.
    """

    def __init__(self, architecture: ContextArchitecture, source_feature_count: int, target_feature_count: int) -> None:
        super().__init__()
        self.source_embedding = WordEmbedding(source_feature_count, architecture.embedding_size)
        self.target_embedding = WordEmbedding(target_feature_count, architecture.embedding_size)
        self.source_input = nn.LayerNorm(architecture.embedding_size)
        self.encoder = nn.LSTM(
            architecture.embedding_size,
            architecture.encoder_size,
            architecture.encoder_layers,
            batch_first=True,
            bidirectional=True,
        )
        self.mixer = nn.Linear(2 * architecture.encoder_size + architecture.embedding_size, architecture.state_size)
        self.lexical = WordHead(architecture.state_size, architecture)
        self.fertility = nn.Linear(architecture.state_size, MAX_FERTILITY + 1)
        self.order = JumpPointer(architecture.state_size, architecture)
        self.joint = JointHead(architecture)

    def encode(self, feature_ids: Tensor, dropout: SentenceDropout = NO_DROPOUT) -> Tensor:
        """Encode source sentences of equal length.

        Args:
            feature_ids: [B, S, `FEATURES_PER_WORD`], the features of their tokens.
            dropout: Applied to the output of each layer.

        Returns:
            The encoder states, [B, S, N].
        """
        embeddings = self.source_embedding(feature_ids.flatten(0, 1)).unflatten(0, feature_ids.shape[:2])
        embeddings = dropout(self.source_input(embeddings))
        lstm_outputs = dropout(self.encoder(embeddings)[0])
        return dropout(functional.gelu(self.mixer(torch.cat([lstm_outputs, embeddings], dim=-1))))

    def score_jumps(self, states: Tensor) -> Tensor:
        """Return the order head's log P(next position | position), [B, S, S], for the encoder `states` [B, S, N]."""
        start_positions = torch.arange(states.shape[1], device=states.device).expand(states.shape[:2])
        return self.order(states, states, start_positions, False)
