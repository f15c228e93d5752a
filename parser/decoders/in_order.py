"""A shortened in-order transition system for constituency trees (Liu and Zhang 2017).

Constituents with the same span form one node, labelled with their unary chain, so each node has at least two children.
The parser always holds one complete item, a word or a node. Each action says which child of its parent that item is:

- ``OPEN + label``: the first. Open the parent, and read the next word.
- ``SHIFT``: a middle one. Read the next word.
- ``REDUCE``: the last. Close the parent, which becomes the item.

At the last word only ``REDUCE`` is valid, so the sequence ends after its first step there. A unary chain over a single
word is not an action but that word's label. A sentence of n words takes fewer than 2n steps, and every sequence of
valid actions is a tree. Tensor shapes are named as in `base`.

In ``(S (NP the vote) ends)``, *the* opens the NP, *vote* closes it, the NP opens the S, and *ends* is last:

>>> tree = Tree(["the", "vote", "ends"], ["D", "N", "V"], [("ROOT", 0, 3), ("S", 0, 3), ("NP", 0, 2)])
>>> to_actions(tree, {("NP",): 0, ("S",): 1}) == [OPEN + 0, REDUCE, OPEN + 1, REDUCE]
True
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn

from parser.common.jit import kernel
from parser.config import Architecture
from parser.decoders.base import IGNORE_INDEX, MASKED_SCORE, sum_cross_entropy
from parser.decoders.transition_system import StackDecoder, StackSystem, gather_stack_entries
from parser.modules.batching import RaggedTensor
from parser.modules.vocabulary import ParserVocabulary
from parser.trees.bracket_writer import Constituents, add_node, allocate_constituents
from parser.trees.tree import Tree, UnaryChain, get_unary_chains

REDUCE, SHIFT, OPEN = range(3)


class _OracleNode(NamedTuple):
    start: int
    end: int
    chain_id: int


def to_actions(tree: Tree, chain_ids: Mapping[UnaryChain, int]) -> list[int]:
    """Return the oracle actions of a cleaned `tree`. `chain_ids` has the ID of each chain over several words."""
    unopened: list[list[_OracleNode]] = [[] for _ in tree.words]  # by start position, the innermost last
    for (start, end), chain in get_unary_chains(tree).items():
        if end - start > 1:
            unopened[start].append(_OracleNode(start, end, chain_ids[chain]))
    actions: list[int] = []
    parents: list[_OracleNode] = []
    item_start = 0
    item_end = 1
    while item_end < len(tree.words):
        if unopened[item_start]:
            parents.append(unopened[item_start].pop())
            actions.append(OPEN + parents[-1].chain_id)
        else:
            actions.append(REDUCE if parents[-1].end == item_end else SHIFT)
        if actions[-1] == REDUCE:
            item_start = parents.pop().start
        else:
            item_start = item_end
            item_end += 1
    return [*actions, REDUCE]


@kernel
def to_constituents(actions: np.ndarray, word_chains: np.ndarray, lengths: np.ndarray) -> Constituents:
    """Execute action sequences.

    Args:
        actions: [R, S].
        word_chains: [R, S], the chain ID of the item at each step. It is read only where the item is a word.
        lengths: [R], the sentence lengths.

    Returns:
        The tree of each row.
    """
    constituents = allocate_constituents(len(lengths), 2 * lengths.max())
    parent_starts = np.empty(lengths.max(), np.int64)
    parent_chains = np.empty(lengths.max(), np.int64)
    for row, length in enumerate(lengths):
        depth = 0
        item_start = 0
        item_end = 1
        for step, action in enumerate(actions[row]):
            if item_end - item_start == 1:
                add_node(constituents, row, word_chains[row, step], item_start, item_end)
            if item_end == length:
                break
            if action == REDUCE:
                depth -= 1
                item_start = parent_starts[depth]
                add_node(constituents, row, parent_chains[depth], item_start, item_end)
                continue
            if action >= OPEN:
                parent_starts[depth] = item_start
                parent_chains[depth] = action - OPEN
                depth += 1
            item_start = item_end
            item_end += 1
        for level in range(depth - 1, -1, -1):
            add_node(constituents, row, parent_chains[level], parent_starts[level], length)
    return constituents


class InOrderSystem(StackSystem):
    """The in-order parser's state. Positions lie between words. A node's label is the action that opened it, or 0.

    The features are the item's end and start and its parent's start, and then the labels of the item, its parent and
    its grandparent.

    Args:
        lengths: [R], the sentence length of each hypothesis.
        max_length: An upper bound on `lengths`.
    """

    def __init__(self, lengths: Tensor, max_length: int) -> None:
        self.min_steps = max_length
        self.max_steps = 2 * max_length
        self.lengths = lengths
        zeros = torch.zeros_like(lengths)
        self.depth = self.item_start = self.item_label = self.parent_start = self.parent_label = zeros
        self.item_end = zeros + 1
        self.done = zeros.bool()
        self.stack_starts = lengths.new_zeros(len(lengths), max_length + 1)
        self.stack_labels = lengths.new_zeros(len(lengths), max_length + 1)

    @override
    def get_features(self) -> Tensor:
        positions = self.item_end, self.item_start, self.parent_start
        labels = self.item_label, self.parent_label, gather_stack_entries(self.stack_labels, self.depth - 1)
        return torch.stack([*positions, *labels], dim=-1)

    @override
    def mask_scores(self, scores: Tensor) -> Tensor:
        has_no_parent = self.depth == 0
        is_last_word = self.item_end == self.lengths
        scores[:, :OPEN].masked_fill_(has_no_parent[:, None], MASKED_SCORE)
        scores[:, REDUCE].masked_fill_(is_last_word, -MASKED_SCORE)
        return scores

    @override
    def apply_actions(self, actions: Tensor) -> None:
        self.done = self.item_end == self.lengths
        is_reduce = (actions == REDUCE) | self.done
        # Every row writes above the top of its stack, but only an OPEN action extends the stack to that entry.
        above_top = self.depth[:, None] + 1
        self.stack_starts.scatter_(1, above_top, self.item_start[:, None])
        self.stack_labels.scatter_(1, above_top, actions[:, None])
        self.depth = (self.depth + torch.where(is_reduce, -1, actions >= OPEN)).clamp(min=0)
        self.item_start = torch.where(is_reduce, self.parent_start, self.item_end)
        self.item_label = self.parent_label * is_reduce
        self.item_end = self.item_end + ~is_reduce
        self.parent_start = gather_stack_entries(self.stack_starts, self.depth)
        self.parent_label = gather_stack_entries(self.stack_labels, self.depth)

    @override
    def is_finished(self) -> Tensor:
        return self.done


class InOrderDecoder(StackDecoder):
    """The stack decoder for constituency trees.

    Args:
        architecture: The layer sizes.
        vocabulary: The unary chains to predict.
        dropout: The encoder's dropout rate.
    """

    def __init__(self, architecture: Architecture, vocabulary: ParserVocabulary, dropout: float) -> None:
        super().__init__(architecture, OPEN + len(vocabulary.node_labels), len(vocabulary.word_labels), dropout)
        self.chains = [*vocabulary.node_labels, *vocabulary.word_labels]
        self._node_label_ids = {chain: k for k, chain in enumerate(vocabulary.node_labels)}
        self._word_label_ids = {chain: k for k, chain in enumerate(vocabulary.word_labels)}
        self.word_label_bias = nn.Parameter(torch.zeros(self.n_actions, len(vocabulary.word_labels)))

    @override
    def build_targets(self, trees: Sequence[Tree], device: torch.device) -> list[RaggedTensor]:
        actions = RaggedTensor.from_sequences(
            [to_actions(tree, self._node_label_ids) for tree in trees], IGNORE_INDEX, device
        )
        word_labels = RaggedTensor.from_sequences(list(map(self._encode_word_labels, trees)), IGNORE_INDEX, device)
        return [actions, word_labels, self.compute_oracle_features(actions, word_labels.lengths)]

    def _encode_word_labels(self, tree: Tree) -> list[int]:
        """Return the ID of the unary chain over each word of `tree`."""
        chains = get_unary_chains(tree)
        return [self._word_label_ids[chains.get((k, k + 1), ())] for k in range(len(tree.words))]

    @override
    def compute_loss(
        self, encoder_states: Tensor, lengths: Tensor, targets: Sequence[Tensor], label_smoothing: float
    ) -> Tensor:
        actions, word_labels, features = targets
        scores, label_scores = self.score_with_teacher_forcing(encoder_states, lengths, features)
        label_scores = label_scores + nn.functional.embedding(actions.clamp(min=0), self.word_label_bias)

        item_end = features[..., 0].long()
        item_start = features[..., 1].long()
        word_labels = word_labels.gather(0, item_start).masked_fill(item_end - item_start != 1, IGNORE_INDEX)
        actions = actions.masked_fill(item_end == lengths, IGNORE_INDEX)  # the last word has only one valid action
        action_loss = sum_cross_entropy(scores, actions, label_smoothing)
        return action_loss + sum_cross_entropy(label_scores, word_labels, label_smoothing)

    @override
    def create_transition_system(self, lengths: Tensor, max_length: int, length_control: bool) -> InOrderSystem:
        return InOrderSystem(lengths, max_length)

    @override
    def get_position_states(self, encoder_states: Tensor) -> Tensor:
        # The position between two words has the forward state of the first and the backward state of the second.
        forward_states, backward_states = encoder_states.chunk(2, dim=-1)
        return torch.cat([forward_states[:-1], backward_states[1:]], dim=-1)

    @override
    def score_word_labels(self, state: tuple[Tensor, ...], actions: Tensor) -> Tensor:
        return state[2] + nn.functional.embedding(actions, self.word_label_bias)

    @override
    def build_constituents(self, actions: np.ndarray, word_labels: np.ndarray, lengths: np.ndarray) -> Constituents:
        return to_constituents(actions, word_labels + len(self._node_label_ids), lengths)
