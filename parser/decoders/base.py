"""The interface of a parser's decoder, for training and for beam search.

In tensor shapes, B is the number of sentences, T the maximum sentence length, and S the number of steps. R is the
number of hypotheses, B times the beam width. The hypotheses of one sentence are in consecutive rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from parser.modules.batching import RaggedTensor
from parser.trees.bracket_writer import Constituents
from parser.trees.tree import Tree, UnaryChain

IGNORE_INDEX = -100
"""The padding of targets, which the loss ignores."""

MASKED_SCORE = -1e4
"""The score of an invalid action. It is finite in every precision."""


class TransitionSystem(ABC):
    """The symbolic state of each hypothesis, such as its stack.

    The first dimension of every tensor attribute is R. No method synchronises the device with the host.

    Attributes:
        min_steps: A lower bound on the steps of the longest sentence.
        max_steps: An upper bound on the steps of any hypothesis.
    """

    min_steps: int
    max_steps: int

    @abstractmethod
    def mask_scores(self, scores: Tensor) -> Tensor:
        """Mask the actions that lead to no tree in `scores` [R, actions], in place. A finished row keeps one action."""

    @abstractmethod
    def apply_actions(self, actions: Tensor) -> None:
        """Advance each hypothesis by its entry of `actions` [R]."""

    @abstractmethod
    def is_finished(self) -> Tensor:
        """Return whether each hypothesis is complete, as bool [R]."""

    def select_rows(self, rows: Tensor) -> Self:
        """Return a copy with the hypotheses at the indices `rows`."""
        selected = copy(self)
        vars(selected).update({name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)})
        return selected


class ParserDecoder(nn.Module, ABC):
    """A network that scores the actions of a transition system.

    Attributes:
        chains: The unary chain for each chain ID in the result of `build_constituents`.
    """

    chains: Sequence[UnaryChain]

    @abstractmethod
    def build_targets(self, trees: Sequence[Tree], device: torch.device) -> list[RaggedTensor]:
        """Precompute on `device` all that `compute_loss` needs of the cleaned `trees`, once for a training run."""

    @abstractmethod
    def compute_loss(
        self, encoder_states: Tensor, lengths: Tensor, targets: Sequence[Tensor], label_smoothing: float
    ) -> Tensor:
        """Compute the training loss under teacher forcing.

        Args:
            encoder_states: [T + 2, B, 2 * encoder_size].
            lengths: [B], the sentence lengths.
            targets: The padded, time-major batch of each result of `build_targets`.
            label_smoothing: The label smoothing of the cross-entropy.

        Returns:
            The loss, summed over the batch.
        """

    @abstractmethod
    def create_transition_system(self, lengths: Tensor, max_length: int, length_control: bool) -> TransitionSystem:
        """Create the initial symbolic state.

        Args:
            lengths: [R], the sentence length of each hypothesis.
            max_length: An upper bound on `lengths`, which is known without reading the device.
            length_control: Whether to mask the actions that lead to no tree. A stack decoder always does.

        Returns:
            The state before the first action.
        """

    @abstractmethod
    def initialize_state(
        self, encoder_states: Tensor, lengths: Tensor, beam_width: int
    ) -> tuple[Any, tuple[Tensor, ...]]:
        """Prepare the decoding of a batch.

        Args:
            encoder_states: [T + 2, B, 2 * encoder_size].
            lengths: [B], the sentence lengths.
            beam_width: The number of hypotheses for each sentence.

        Returns:
            The precomputed tensors that every step reads, and the initial recurrent state, whose tensors have R rows.
        """

    @abstractmethod
    def step(self, precomputed: Any, system: Any, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Run one decoder step.

        Args:
            precomputed: The first result of `initialize_state`.
            system: The transition system of this decoder.
            state: The recurrent state.

        Returns:
            The logits [R, actions] of the next action, and the new recurrent state.
        """

    def score_word_labels(self, state: tuple[Tensor, ...], actions: Tensor) -> Tensor | None:
        """Score the unary chains over the current word. They do not affect the search.

        Args:
            state: The recurrent state that `step` returned.
            actions: [R], the selected actions.

        Returns:
            The logits [R, word labels], or None if the actions alone determine the tree.
        """
        return None

    @abstractmethod
    def build_constituents(self, actions: np.ndarray, word_labels: np.ndarray, lengths: np.ndarray) -> Constituents:
        """Return the trees that `actions` and `word_labels`, both [R, S], build over sentences of `lengths` [R]."""


def sum_cross_entropy(scores: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
    """Return the summed cross-entropy of the logits `scores` [S, B, N] for `targets` [S, B], with `label_smoothing`."""
    return nn.functional.cross_entropy(
        scores.flatten(0, 1),
        targets.flatten(),
        ignore_index=IGNORE_INDEX,
        reduction="sum",
        label_smoothing=label_smoothing,
    )
