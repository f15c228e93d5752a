"""The arc-hybrid transition system for projective dependency trees (Kuhlmann et al. 2011).

The parser has a stack, which initially holds the first word, and a buffer, whose front is the next word:

- ``SHIFT`` pushes the next word onto the stack.
- A left arc pops the top word, and attaches it to the next word.
- A right arc pops the top word, and attaches it to the word below it.

A sentence of n words takes 2n - 2 steps, and the remaining word is the root. One more ``SHIFT`` ends the sequence.
Every sequence of valid actions is a tree. Tensor shapes are named as in `base`.

In *the vote ends*, each word depends on the next:

>>> to_actions(heads=[1, 2, -1], relations=[7, 5, 0]) == [encode_left_arc(7), SHIFT, encode_left_arc(5), SHIFT, SHIFT]
True
"""

from collections.abc import Sequence
from typing import override

import numpy as np
import torch
from torch import Tensor

from parser.common.jit import kernel
from parser.config import Architecture
from parser.decoders.base import IGNORE_INDEX, MASKED_SCORE, sum_cross_entropy
from parser.decoders.transition_system import StackDecoder, StackSystem, gather_stack_entries
from parser.modules.batching import RaggedTensor
from parser.modules.vocabulary import ParserVocabulary
from parser.trees.bracket_writer import Constituents, add_node, allocate_constituents
from parser.trees.dependencies import ROOT_RELATION, to_dependency_tree
from parser.trees.tree import Tree

SHIFT, _FIRST_LEFT_ARC, _FIRST_RIGHT_ARC = range(3)
"""Action IDs. After ``SHIFT``, the left and right arcs of the relations alternate."""


def encode_left_arc(relation_id: int) -> int:
    """Return the action ID of the left arc with `relation_id`."""
    return _FIRST_LEFT_ARC + 2 * relation_id


def encode_right_arc(relation_id: int) -> int:
    """Return the action ID of the right arc with `relation_id`."""
    return _FIRST_RIGHT_ARC + 2 * relation_id


def to_actions(heads: Sequence[int], relations: Sequence[int]) -> list[int]:
    """Compute the oracle actions, which attach each word as soon as it has all its dependents.

    Args:
        heads: The head of each word of a projective tree.
        relations: The relation ID of each word.

    Returns:
        The action IDs, with the final ``SHIFT``.
    """
    last_dependent = {head: word for word, head in enumerate(heads)}
    actions = []
    stack = [0]
    next_word = 1
    while next_word < len(heads) or len(stack) > 1:
        if stack and heads[stack[-1]] == next_word:
            actions.append(encode_left_arc(relations[stack.pop()]))
        elif len(stack) > 1 and heads[stack[-1]] == stack[-2] and last_dependent.get(stack[-1], 0) < next_word:
            actions.append(encode_right_arc(relations[stack.pop()]))
        else:
            actions.append(SHIFT)
            stack.append(next_word)
            next_word += 1
    return [*actions, SHIFT]


@kernel
def to_constituents(actions: np.ndarray, lengths: np.ndarray, root_relation_id: int) -> Constituents:
    """Execute action sequences.

    Args:
        actions: [R, S].
        lengths: [R], the sentence lengths.
        root_relation_id: The label of the root's constituent.

    Returns:
        The tree of each row, with a node for each word's subtree, labelled with the word's relation ID.
    """
    constituents = allocate_constituents(len(lengths), lengths.max())
    starts = np.zeros(lengths.max(), np.int64)  # the start of the subtree of each word on the stack
    for row, length in enumerate(lengths):
        depth = 1
        next_word = 1
        next_start = 1  # the start of the next word's subtree, which is the end of the top word's
        for action in actions[row, : 2 * length - 2]:
            if action == SHIFT:
                starts[depth] = next_start
                depth += 1
                next_word += 1
                next_start = next_word
                continue
            relation_id, is_right_arc = divmod(action - _FIRST_LEFT_ARC, 2)
            depth -= 1
            add_node(constituents, row, relation_id, starts[depth], next_start)
            if not is_right_arc:
                next_start = starts[depth]
        add_node(constituents, row, root_relation_id, 0, length)
    return constituents


class ArcHybridSystem(StackSystem):
    """The arc-hybrid parser's state. Positions count from 1. A word's label is the last arc that gave it a dependent.

    The features are the positions of the next word and of the top two words of the stack, and then their labels.

    Args:
        lengths: [R], the sentence length of each hypothesis.
        max_length: An upper bound on `lengths`.
    """

    def __init__(self, lengths: Tensor, max_length: int) -> None:
        self.min_steps = self.max_steps = max(1, 2 * max_length - 2)
        self.lengths = lengths
        self.depth = torch.ones_like(lengths)
        self.next_word = self.depth + 1
        self.next_label = torch.zeros_like(lengths)
        self.stack_words = lengths.new_zeros(len(lengths), max_length + 2)
        self.stack_words[:, 1] = 1
        self.stack_labels = torch.zeros_like(self.stack_words)

    @override
    def get_features(self) -> Tensor:
        depths = self.depth, self.depth - 1
        positions = [gather_stack_entries(self.stack_words, depth) for depth in depths]
        labels = [gather_stack_entries(self.stack_labels, depth) for depth in depths]
        return torch.stack([self.next_word, *positions, self.next_label, *labels], dim=-1)

    @override
    def mask_scores(self, scores: Tensor) -> Tensor:
        is_buffer_empty = self.next_word > self.lengths
        scores[:, _FIRST_LEFT_ARC::2].masked_fill_((is_buffer_empty | (self.depth == 0))[:, None], MASKED_SCORE)
        scores[:, _FIRST_RIGHT_ARC::2].masked_fill_((self.depth < 2)[:, None], MASKED_SCORE)
        scores[:, SHIFT].masked_fill_(is_buffer_empty & (self.depth > 1), MASKED_SCORE)
        return scores

    @override
    def apply_actions(self, actions: Tensor) -> None:
        is_arc = actions != SHIFT
        is_shift = ~is_arc & (self.next_word <= self.lengths)
        is_left_arc = actions % 2 == _FIRST_LEFT_ARC
        # Every row writes above the top of its stack, but only a shift extends the stack to that entry.
        # A right arc writes its label to the head's entry instead.
        above_top = self.depth + 1
        self.stack_words.scatter_(1, above_top[:, None], self.next_word[:, None])
        label_depth = torch.where(is_arc & ~is_left_arc, self.depth - 1, above_top)
        self.stack_labels.scatter_(1, label_depth[:, None], torch.where(is_arc, actions, self.next_label)[:, None])
        self.next_label = torch.where(is_left_arc, actions, self.next_label * is_arc)
        self.depth = self.depth + torch.where(is_arc, -1, is_shift)
        self.next_word = self.next_word + is_shift

    @override
    def is_finished(self) -> Tensor:
        return (self.next_word > self.lengths) & (self.depth == 1)


class ArcHybridDecoder(StackDecoder):
    """The stack decoder for dependency trees. Its input and output trees are encoded by `to_constituency_tree`.

    Args:
        architecture: The layer sizes.
        vocabulary: Its labels are the relations to predict.
        dropout: The encoder's dropout rate.
    """

    def __init__(self, architecture: Architecture, vocabulary: ParserVocabulary, dropout: float) -> None:
        labels = {label for chain in (*vocabulary.node_labels, *vocabulary.word_labels) for label in chain}
        relations = sorted(labels - {ROOT_RELATION}) or [ROOT_RELATION]
        n_actions = encode_left_arc(len(relations))  # the first unused ID
        super().__init__(architecture, n_actions, 0, dropout)
        self.chains = [(relation,) for relation in (*relations, ROOT_RELATION)]
        self._relation_ids = {relation: k for k, relation in enumerate(relations)}

    @override
    def build_targets(self, trees: Sequence[Tree], device: torch.device) -> list[RaggedTensor]:
        actions = RaggedTensor.from_sequences(list(map(self._compute_oracle_actions, trees)), IGNORE_INDEX, device)
        return [actions, self.compute_oracle_features(actions, np.array([len(tree.words) for tree in trees]))]

    def _compute_oracle_actions(self, tree: Tree) -> list[int]:
        sentence = to_dependency_tree(tree)
        return to_actions(sentence.heads, [self._relation_ids.get(relation, 0) for relation in sentence.relations])

    @override
    def compute_loss(
        self, encoder_states: Tensor, lengths: Tensor, targets: Sequence[Tensor], label_smoothing: float
    ) -> Tensor:
        actions, features = targets
        scores, _ = self.score_with_teacher_forcing(encoder_states, lengths, features)
        return sum_cross_entropy(scores, actions, label_smoothing)

    @override
    def create_transition_system(self, lengths: Tensor, max_length: int, length_control: bool) -> ArcHybridSystem:
        return ArcHybridSystem(lengths, max_length)

    @override
    def get_position_states(self, encoder_states: Tensor) -> Tensor:
        return encoder_states

    @override
    def build_constituents(self, actions: np.ndarray, word_labels: np.ndarray, lengths: np.ndarray) -> Constituents:
        return to_constituents(actions, lengths, len(self.chains) - 1)
