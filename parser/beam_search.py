"""Beam search over the valid actions, for a batch of sentences and an ensemble of networks.

Tensor shapes are named as in `parser.decoders.base`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from parser.decoders.base import MASKED_SCORE
from parser.modules.encoder import EncoderInputs
from parser.network import ParserNetwork

_TERMINATION_CHECK_INTERVAL = 4  # in steps; each check synchronises a GPU with the host


class SearchResult(NamedTuple):
    """The hypotheses of each sentence, best first.

    Attributes:
        actions: [B, beam width, S], the action IDs.
        word_labels: [B, beam width, S], the word label that was predicted with each action.
        scores: [B, beam width], the log probabilities. A greedy search leaves them at 0.
        tags: [B, T], the POS tag IDs.
    """

    actions: Tensor
    word_labels: Tensor
    scores: Tensor
    tags: Tensor


def is_valid_hypothesis(score: float) -> bool:
    """Return whether `score` is that of a tree. A beam that exceeds a sentence's number of trees is padded."""
    return score > MASKED_SCORE / 2


def _average_probabilities(ensemble_scores: Sequence[Tensor]) -> Tensor:
    """Return the logarithm of the mean probabilities, given the logits of each network (section 3.6)."""
    log_probabilities = torch.stack([scores.float().log_softmax(dim=-1) for scores in ensemble_scores])
    return log_probabilities.logsumexp(dim=0) - math.log(len(ensemble_scores))


def _select_argmax(ensemble_scores: Sequence[Tensor]) -> Tensor:
    """Return the most probable class, given the logits of each network."""
    scores = ensemble_scores[0] if len(ensemble_scores) == 1 else _average_probabilities(ensemble_scores)
    return scores.max(dim=-1).indices


class BeamSearch:
    """The state of a search. A finished hypothesis continues with a single action of probability 1.

    Args:
        networks: The ensemble.
        inputs: The batch, in the features of each network.
        beam_width: The number of hypotheses for each sentence.
        length_control: Whether to mask the actions that lead to no tree.

    Attributes:
        system: The symbolic state of the hypotheses.
    """

    def __init__(
        self, networks: Sequence[ParserNetwork], inputs: Sequence[EncoderInputs], beam_width: int, length_control: bool
    ) -> None:
        self._decoders = [network.decoder for network in networks]
        self._beam_width = beam_width
        lengths = inputs[0].lengths
        max_length = len(inputs[0].features) - 2
        encoder_states = [network.encoder(batch) for network, batch in zip(networks, inputs, strict=True)]
        self._tags = _select_argmax(list(map(ParserNetwork.score_tags, networks, inputs, encoder_states, strict=True)))
        initialized = [
            decoder.initialize_state(states, lengths, beam_width)
            for decoder, states in zip(self._decoders, encoder_states, strict=True)
        ]
        self._precomputed = [precomputed for precomputed, _ in initialized]
        self._states = [state for _, state in initialized]
        self.system = self._decoders[0].create_transition_system(
            lengths.repeat_interleave(beam_width), max_length, length_control
        )
        self._scores = torch.zeros(len(lengths), beam_width, device=lengths.device)
        self._scores[:, 1:] = MASKED_SCORE
        self._first_rows = beam_width * torch.arange(len(lengths), device=lengths.device)[:, None]
        self._history: list[Tensor] = []  # [2, R] for each step: the actions and the word labels
        self._backpointers: list[Tensor] = []

    def step(self) -> None:
        """Extend each hypothesis by one action, without synchronising with the device."""
        scores = []
        for k, decoder in enumerate(self._decoders):
            logits, self._states[k] = decoder.step(self._precomputed[k], self.system, self._states[k])
            scores.append(self.system.mask_scores(logits))
        actions = _select_argmax(scores) if self._beam_width == 1 else self._prune_beam(_average_probabilities(scores))
        optional_scores = [
            decoder.score_word_labels(state, actions)
            for decoder, state in zip(self._decoders, self._states, strict=True)
        ]
        label_scores = [logits for logits in optional_scores if logits is not None]
        self._history.append(torch.stack([actions, _select_argmax(label_scores) if label_scores else actions]))
        self.system.apply_actions(actions)

    def _prune_beam(self, log_probabilities: Tensor) -> Tensor:
        """Keep each sentence's best extensions by `log_probabilities` [R, actions], and return their actions [R]."""
        totals = (self._scores.view(-1, 1) + log_probabilities).view(len(self._scores), -1)
        self._scores, top_indices = totals.topk(self._beam_width, dim=-1)
        # A padding hypothesis copies the best one, so that it too takes only valid actions.
        top_indices = torch.where(self._scores > MASKED_SCORE / 2, top_indices, top_indices[:, :1])
        rows = (self._first_rows + top_indices // log_probabilities.shape[1]).flatten()
        self.system = self.system.select_rows(rows)
        self._states = [tuple(tensor[rows] for tensor in state) for state in self._states]
        self._backpointers.append(rows)
        return top_indices.flatten() % log_probabilities.shape[1]

    def backtrack(self) -> SearchResult:
        """Follow the backpointers, and return the action sequence of each current hypothesis."""
        steps = self._history
        if self._backpointers:
            rows = torch.arange(self._scores.numel(), device=self._scores.device)
            steps = []
            for outputs, backpointers in zip(reversed(self._history), reversed(self._backpointers), strict=True):
                steps.insert(0, outputs[:, rows])
                rows = backpointers[rows]
        actions, word_labels = torch.stack(steps, dim=-1).view(2, *self._scores.shape, -1)
        return SearchResult(actions, word_labels, self._scores, self._tags.T)


@torch.inference_mode()
def run_beam_search(
    networks: Sequence[ParserNetwork], inputs: Sequence[EncoderInputs], beam_width: int, length_control: bool
) -> SearchResult:
    """Parse one batch.

    Args:
        networks: The ensemble.
        inputs: The batch, in the features of each network.
        beam_width: The number of hypotheses for each sentence.
        length_control: Whether to mask the actions that lead to no tree.

    Returns:
        The final hypotheses.
    """
    beam = BeamSearch(networks, inputs, beam_width, length_control)
    for step in range(1, beam.system.max_steps + 1):
        beam.step()
        should_check = step >= beam.system.min_steps and step % _TERMINATION_CHECK_INTERVAL == 0
        if should_check and beam.system.is_finished().all():
            break
    return beam.backtrack()
