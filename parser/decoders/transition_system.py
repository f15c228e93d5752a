"""The decoder of the `fast` preset: an LSTM over transitions, whose input is a few features of the parser's stack.

The features are three positions in the sentence, at which it reads the encoder, and three labels. There is no input
feeding, so training scores all steps in one fused LSTM call. `in_order` has the transition system for constituents, and
`arc_hybrid` that for dependencies. Tensor shapes are named as in `base`.
"""

from abc import abstractmethod
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn

from parser.config import Architecture
from parser.decoders.base import ParserDecoder, TransitionSystem
from parser.modules.batching import RaggedTensor, split_into_batches, to_device
from parser.modules.encoder import SharedDropout

SLOT_COUNT = 3
"""The number of position features, and of label features."""

_ORACLE_BATCH_WORDS = 200_000


class StackSystem(TransitionSystem):
    """A transition system whose state includes a stack."""

    @abstractmethod
    def get_features(self) -> Tensor:
        """Return the decoder's input [R, 2 * SLOT_COUNT]: positions in the sentence, then IDs of earlier actions."""


class FeatureTable(NamedTuple):
    """A vector for each value of each feature slot. Features select the rows ``first_rows + features * strides``.

    Attributes:
        table: [rows, context_size], the label embeddings and then the projected encoder states.
        first_rows: [R, 2 * SLOT_COUNT], the row for the value 0 of each slot.
        strides: [2 * SLOT_COUNT], the distance between the rows of consecutive values.
    """

    table: Tensor
    first_rows: Tensor
    strides: Tensor


class SteppingLstm(nn.LSTM):
    """A single-layer LSTM that can also run one time step."""

    def step(self, inputs: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Return the (hidden state, cell) that follows `state` on `inputs` [R, input_size]."""
        return torch.lstm_cell(inputs, state, *self.all_weights[0])


class StackDecoder(ParserDecoder):
    """The network that both stack-based transition systems use.

    Its recurrent state is the LSTM's hidden state and cell and, after a step, the logits of the word labels.

    Args:
        architecture: The layer sizes.
        n_actions: The number of actions.
        n_word_labels: The number of unary chains over one word, which are scored beside the actions.
        dropout: The encoder's dropout rate. The decoder uses two thirds of it.
    """

    def __init__(self, architecture: Architecture, n_actions: int, n_word_labels: int, dropout: float) -> None:
        super().__init__()
        self.n_actions = n_actions
        self.positions = nn.Linear(2 * architecture.encoder_size, SLOT_COUNT * architecture.context_size)
        self.labels = nn.Parameter(0.1 * torch.randn(SLOT_COUNT * n_actions, architecture.context_size))
        self.lstm = SteppingLstm(architecture.context_size, architecture.decoder_size)
        self.hidden = nn.Linear(architecture.context_size + architecture.decoder_size, architecture.output_size)
        self.output = nn.Linear(architecture.output_size, n_actions + n_word_labels)
        self.dropout = SharedDropout(dropout * 2 / 3)

    @override
    @abstractmethod
    def create_transition_system(self, lengths: Tensor, max_length: int, length_control: bool) -> StackSystem: ...

    @abstractmethod
    def get_position_states(self, encoder_states: Tensor) -> Tensor:
        """Return `encoder_states` indexed by the system's positions, as [positions, B, 2 * encoder_size]."""

    @override
    def initialize_state(
        self, encoder_states: Tensor, lengths: Tensor, beam_width: int
    ) -> tuple[FeatureTable, tuple[Tensor, ...]]:
        # Each position is projected once for each slot, so that a step only sums six rows of the table.
        n_sentences = len(lengths)
        positions = self.positions(self.get_position_states(encoder_states)).view(-1, self.labels.shape[1])
        table = torch.cat([self.labels.to(positions.dtype), positions])
        slots = torch.arange(SLOT_COUNT, device=lengths.device)
        sentence_indices = torch.arange(n_sentences * beam_width, device=lengths.device)[:, None] // beam_width
        position_rows = len(self.labels) + SLOT_COUNT * sentence_indices + slots
        label_rows = (slots * self.n_actions).expand_as(position_rows)
        strides = torch.cat([torch.full_like(slots, SLOT_COUNT * n_sentences), torch.ones_like(slots)])
        zeros = table.new_zeros(len(sentence_indices), self.lstm.hidden_size)
        return FeatureTable(table, torch.cat([position_rows, label_rows], dim=1), strides), (zeros, zeros)

    @override
    def step(
        self, precomputed: FeatureTable, system: StackSystem, state: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        context = self._embed_features(precomputed, system.get_features())
        hidden, cell = self.lstm.step(context, state[:2])
        scores, label_scores = self._compute_scores(context, hidden)
        return scores, (hidden, cell, label_scores)

    def compute_oracle_features(self, actions: RaggedTensor, lengths: np.ndarray) -> RaggedTensor:
        """Return the features before each of the gold `actions`, for sentences of the given `lengths`."""
        features = actions.values.new_zeros(len(actions.values), 2 * SLOT_COUNT, dtype=torch.int16)
        order = np.argsort(lengths).tolist()
        for batch in map(np.array, split_into_batches(order, lengths.tolist(), _ORACLE_BATCH_WORDS, len(order))):
            system = self.create_transition_system(
                to_device(lengths[batch], features.device), int(lengths[batch].max()), True
            )
            for indices in actions.get_padded_indices(batch):
                features[indices] = system.get_features().short()
                system.apply_actions(actions.values[indices].clamp(min=0))
        features[-1] = 0  # finished sentences have overwritten the padding row
        return RaggedTensor(features, actions.starts, actions.lengths)

    def score_with_teacher_forcing(
        self, encoder_states: Tensor, lengths: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Score all steps at once.

        Args:
            encoder_states: [T + 2, B, 2 * encoder_size].
            lengths: [B], the sentence lengths.
            features: [S, B, 2 * SLOT_COUNT], the oracle features.

        Returns:
            The logits of the actions [S, B, n_actions] and of the word labels [S, B, n_word_labels].
        """
        feature_table, _ = self.initialize_state(encoder_states, lengths, 1)
        context = self.dropout(self._embed_features(feature_table, features))
        return self._compute_scores(context, self.lstm(context)[0])

    def _embed_features(self, feature_table: FeatureTable, features: Tensor) -> Tensor:
        """Return the LSTM's input [..., context_size]: the rectified sum of the vectors of `features`."""
        rows = feature_table.first_rows + features * feature_table.strides
        total = nn.functional.embedding_bag(rows.view(-1, 2 * SLOT_COUNT), feature_table.table, mode="sum")
        return total.relu().view(*features.shape[:-1], -1)

    def _compute_scores(self, context: Tensor, lstm_output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the actions and of the word labels."""
        hidden = self.hidden(torch.cat([context, lstm_output], dim=-1)).relu()
        scores = self.output(self.dropout(hidden))
        return scores[..., : self.n_actions], scores[..., self.n_actions :]


def gather_stack_entries(stacks: Tensor, depths: Tensor) -> Tensor:
    """Return each row's entry of `stacks` [R, max depth + 1] at `depths` [R]. Depths below 1 read the empty entry 0."""
    return stacks.gather(1, depths.clamp(min=0)[:, None])[:, 0]
