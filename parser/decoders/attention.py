"""The decoder of the `paper` preset: a two-layer LSTM with global attention and input feeding (Luong et al. 2015).

It generates a tree as a sequence of labelled brackets and word symbols (Vinyals et al. 2015).

In tensor shapes, H is the hidden size, B the number of sentences, R the number of hypotheses, T the number of encoder
states, and S the number of steps.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn

from parser.config import Architecture
from parser.decoders.base import IGNORE_INDEX, MASKED_SCORE, ParserDecoder, TransitionSystem, sum_cross_entropy
from parser.modules.batching import RaggedTensor
from parser.modules.quantization import update_lstm_state
from parser.modules.vocabulary import ParserVocabulary
from parser.trees.bracket_writer import Constituents, allocate_constituents
from parser.trees.tree import PUNCTUATION_TAGS, ROOT, Tree

END = 0
"""The end-of-sequence symbol, which is also the input of the first step."""

# These bound the opening brackets of a tree, well above any treebank's, so that every search terminates.
_MAX_OPENS_PER_WORD = 2
_MAX_EXTRA_OPENS = 8


class AttentionWeights(NamedTuple):
    """The constant operands of a decoder step. All are contiguous, or a product with few rows takes 50% longer.

    Attributes:
        lower: [2H, 4H], the lower LSTM layer's weights for the attentional vector and its hidden state.
        upper: [2H, 4H], the upper layer's weights for the lower layer's output and its hidden state.
        upper_bias: [4H].
        keys: [B, H, T], the projected encoder states.
        padding_mask: [B, 1, T], added to the attention scores to exclude the states after a sentence's end.
        values: [B, T, H], the encoder states, multiplied in advance by their block of the combining layer, because a
            sentence has far fewer words than steps.
        combine: [H, H], that layer's block for the decoder's hidden state.
    """

    lower: Tensor
    upper: Tensor
    upper_bias: Tensor
    keys: Tensor
    padding_mask: Tensor
    values: Tensor
    combine: Tensor


class AttentionState(NamedTuple):
    """The recurrent state. All tensors are [R, H].

    Attributes:
        lower: The lower LSTM layer's hidden state.
        lower_cell: Its cell.
        upper: The upper layer's hidden state.
        upper_cell: Its cell.
        attentional: The attentional vector, which is fed to the next step.
    """

    lower: Tensor
    lower_cell: Tensor
    upper: Tensor
    upper_cell: Tensor
    attentional: Tensor


class _PrecomputedTensors(NamedTuple):
    """What every step reads. `symbol_gates` [symbols, 4H] is each input symbol's term of the lower layer's gates."""

    symbol_gates: Tensor
    weights: AttentionWeights


def _run_step(
    weights: AttentionWeights, symbol_gates: Tensor, state: AttentionState, masks: Sequence[Tensor] = ()
) -> AttentionState:
    """Compute the recurrent state after one decoder step.

    Args:
        weights: The matrices and encoder states of the batch.
        symbol_gates: [R, 4H], the contribution of the previous symbol and the biases to the lower layer's gates.
        state: The recurrent state before the step.
        masks: In training, the dropout masks [R, H] of the lower layer's output and of the attentional vector.

    Returns:
        The new recurrent state.
    """
    lower_gates = torch.addmm(symbol_gates, torch.cat([state.attentional, state.lower], dim=1), weights.lower)
    lower, lower_cell = _apply_lstm_gates(lower_gates, state.lower_cell)
    upper_inputs = torch.cat([lower * masks[0] if masks else lower, state.upper], dim=1)
    upper_gates = torch.addmm(weights.upper_bias, upper_inputs, weights.upper)
    upper, upper_cell = _apply_lstm_gates(upper_gates, state.upper_cell)

    queries = upper.view(len(weights.keys), -1, upper.shape[1])
    attention = torch.baddbmm(weights.padding_mask, queries, weights.keys).softmax(dim=2)
    context = torch.bmm(attention, weights.values).view_as(upper)
    attentional = torch.addmm(context, upper, weights.combine).tanh()
    return AttentionState(lower, lower_cell, upper, upper_cell, attentional * masks[1] if masks else attentional)


def _apply_lstm_gates(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return an LSTM's new hidden state and cell, from its gate pre-activations [R, 4H] and its `cell` [R, H]."""
    if gates.is_cpu and not gates.requires_grad:  # inference on a CPU takes one fused kernel
        state_array, cell_array = update_lstm_state(gates.float().numpy(), cell.float().numpy())
        return torch.from_numpy(state_array).to(cell.dtype), torch.from_numpy(cell_array).to(cell.dtype)
    input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, dim=1)
    new_cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), cell_gate.tanh())
    return output_gate.sigmoid() * new_cell.tanh(), new_cell


@torch.autocast("cpu", enabled=False)
def _run_teacher_forcing(
    weights: AttentionWeights, symbol_gates: Tensor, state: AttentionState, masks: Tensor
) -> Tensor:
    """Run all steps in float32, also under mixed precision.

    Args:
        weights: The matrices and encoder states of the batch.
        symbol_gates: [S, B, 4H], the contribution of each previous gold symbol to the lower layer's gates.
        state: The initial recurrent state.
        masks: [S, 2, B, H], the dropout masks.

    Returns:
        The attentional vectors [S, B, H].
    """
    weights = AttentionWeights(*map(Tensor.float, weights))
    state = AttentionState(*map(Tensor.float, state))
    outputs = []
    for step_gates, step_masks in zip(symbol_gates.float(), masks.float(), strict=True):
        state = _run_step(weights, step_gates, state, step_masks.unbind())
        outputs.append(state.attentional)
    return torch.stack(outputs)


class BracketVocabulary:
    """The symbols of linearised trees: `END`, then the word symbols, the opening brackets and the closing brackets.

    Args:
        labels: The constituent labels. ``ROOT`` is added.
        n_word_symbols: The number of distinct symbols for words.

    Attributes:
        labels: The sorted labels.
        first_open: The symbol of the opening bracket of ``labels[0]``.
        first_close: The symbol of its closing bracket.
        size: The number of symbols.
    """

    def __init__(self, labels: Iterable[str], n_word_symbols: int) -> None:
        self.labels = sorted({*labels, ROOT})
        self._label_ids = {label: k for k, label in enumerate(self.labels)}
        self.first_open = 1 + n_word_symbols
        self.first_close = self.first_open + len(self.labels)
        self.size = self.first_close + len(self.labels)

    def linearize(self, tree: Tree, word_symbols: Sequence[int]) -> list[int]:
        """Convert a tree to a sequence of symbols.

        Args:
            tree: A cleaned tree.
            word_symbols: The index of each word's symbol, from 0 to ``n_word_symbols - 1``.

        Returns:
            The symbols, ending in `END`. Unknown labels are omitted, and so is a ``ROOT`` with one child constituent.
        """
        is_root_unary = len(tree.spans) > 1 and tree.spans[1][1:] == tree.spans[0][1:]
        symbols_by_word = [[1 + symbol] for symbol in word_symbols]
        for label, start, end in reversed(tree.spans[is_root_unary:]):
            if label in self._label_ids:
                symbols_by_word[start].insert(0, self.first_open + self._label_ids[label])
                symbols_by_word[end - 1].append(self.first_close + self._label_ids[label])
        return [*(symbol for symbols in symbols_by_word for symbol in symbols), END]

    def to_nodes(self, symbols: Iterable[int], length: int) -> list[tuple[int, int, int]]:
        """Convert any sequence of symbols to a tree, repairing it if necessary.

        Unclosed brackets close at the end, after any missing words. An unopened bracket starts at position 0. Surplus
        words and empty constituents are dropped.

        Args:
            symbols: The sequence, which is read up to the first `END`.
            length: The number of words of the sentence.

        Returns:
            The (label ID, start, end) of each node but ``ROOT``, children before their parents.
        """
        nodes: list[tuple[int, int, int]] = []
        stack: list[tuple[int, int]] = []
        position = 0
        for symbol in symbols:
            if symbol == END:
                break
            if symbol < self.first_open:
                position = min(position + 1, length)
            elif symbol < self.first_close:
                stack.append((symbol - self.first_open, position))
            else:
                label, start = stack.pop() if stack else (symbol - self.first_close, 0)
                nodes.append((label, start, position))
        nodes += [(label, start, length) for label, start in reversed(stack)]
        return [(label, start, end) for label, start, end in nodes if start < end and self.labels[label] != ROOT]


class BracketSystem(TransitionSystem):
    """Output length control (section 3.4): counts of words and brackets determine which symbols are masked.

    Args:
        lengths: [R], the sentence length of each hypothesis.
        max_length: An upper bound on `lengths`.
        symbols: The output vocabulary.
        length_control: Whether to mask invalid symbols. Otherwise a hypothesis ends at `END` or at its step limit.
    """

    def __init__(self, lengths: Tensor, max_length: int, symbols: BracketVocabulary, length_control: bool) -> None:
        self.min_steps = max_length
        self.max_steps = max_length + 2 * (_MAX_OPENS_PER_WORD * max_length + _MAX_EXTRA_OPENS)
        self.symbols = symbols
        self.length_control = length_control
        self.remaining_words = lengths
        self.remaining_opens = _MAX_OPENS_PER_WORD * lengths + _MAX_EXTRA_OPENS
        self.depth = torch.zeros_like(lengths)
        self.previous_symbol = torch.full_like(lengths, END)
        self.remaining_steps = lengths + 2 * self.remaining_opens
        self.done = torch.zeros_like(lengths, dtype=torch.bool)

    @override
    def mask_scores(self, scores: Tensor) -> Tensor:
        if self.length_control:
            is_top_level = self.depth == 0
            is_exhausted = self.remaining_words == 0
            # If no more brackets may be opened, the outermost one must stay open for the remaining words.
            must_stay_open = (self.depth == 1) & (self.remaining_opens == 0) & ~is_exhausted
            masks = (
                (slice(END, END + 1), ~self.done),
                (slice(END + 1, self.symbols.first_open), is_top_level | is_exhausted),
                (slice(self.symbols.first_open, self.symbols.first_close), is_exhausted | (self.remaining_opens == 0)),
                (slice(self.symbols.first_close, None), is_top_level | must_stay_open),
            )
            for symbol_range, is_masked in masks:
                scores[:, symbol_range].masked_fill_(is_masked[:, None], MASKED_SCORE)
        scores[:, END].masked_fill_(self.done, -MASKED_SCORE)
        return scores

    @override
    def apply_actions(self, actions: Tensor) -> None:
        is_close = actions >= self.symbols.first_close
        is_open = (actions >= self.symbols.first_open) & ~is_close
        self.remaining_words = self.remaining_words - ((actions > END) & (actions < self.symbols.first_open)).long()
        self.remaining_opens = self.remaining_opens - is_open.long()
        self.remaining_steps = self.remaining_steps - 1
        self.depth = self.depth + is_open.long() - is_close.long()
        self.previous_symbol = actions
        is_complete = (self.depth == 0) & (self.remaining_words == 0) if self.length_control else actions == END
        self.done = self.done | is_complete | (self.remaining_steps == 0)

    @override
    def is_finished(self) -> Tensor:
        return self.done


class AttentionDecoder(ParserDecoder):
    """Generates linearised trees, in which each word is the symbol ``XX``, except that punctuation keeps its tag.

    Args:
        architecture: The layer sizes.
        vocabulary: The labels and tags to predict.
        dropout: The dropout rate.
        pos_task: Whether a second output layer is trained on the linearisation with all POS tags (section 3.3).
    """

    def __init__(
        self, architecture: Architecture, vocabulary: ParserVocabulary, dropout: float, pos_task: bool
    ) -> None:
        super().__init__()
        labels = {label for chain in (*vocabulary.node_labels, *vocabulary.word_labels) for label in chain}
        self._punctuation_ids = {tag: 1 + k for k, tag in enumerate(sorted(PUNCTUATION_TAGS & {*vocabulary.tags}))}
        self._tag_ids = {tag: k for k, tag in enumerate(vocabulary.tags)}
        self.symbols = BracketVocabulary(labels, 1 + len(self._punctuation_ids))
        self.tagged_symbols = BracketVocabulary(labels, len(self._tag_ids))
        self.chains = [(label,) for label in self.symbols.labels]
        self.pos_task = pos_task
        hidden_size = architecture.decoder_size
        self.embedding = nn.Embedding(self.symbols.size, architecture.embedding_size)
        self.lower = nn.LSTMCell(architecture.embedding_size + hidden_size, hidden_size)
        self.upper = nn.LSTMCell(hidden_size, hidden_size)
        self.bridge = nn.Linear(2 * architecture.encoder_size, 2 * hidden_size)  # computes the initial cells
        self.keys = nn.Linear(2 * architecture.encoder_size, hidden_size, bias=False)
        self.combine = nn.Linear(2 * architecture.encoder_size + hidden_size, hidden_size, bias=False)
        self.output = nn.Linear(hidden_size, self.symbols.size)
        self.tagged_output = nn.Linear(hidden_size, self.tagged_symbols.size)
        self.dropout = nn.Dropout(dropout)
        # The paper specifies no initialisation. With smaller weights, the loss barely falls for thousands of updates.
        for layer in (self.keys, self.combine, self.output, self.tagged_output):
            nn.init.xavier_uniform_(layer.weight, gain=2)

    @override
    def build_targets(self, trees: Sequence[Tree], device: torch.device) -> list[RaggedTensor]:
        untagged = [
            self.symbols.linearize(tree, [self._punctuation_ids.get(tag, 0) for tag in tree.tags]) for tree in trees
        ]
        tagged = [self.tagged_symbols.linearize(tree, [self._tag_ids[tag] for tag in tree.tags]) for tree in trees]
        return [
            RaggedTensor.from_sequences(untagged, IGNORE_INDEX, device),
            RaggedTensor.from_sequences(tagged, IGNORE_INDEX, device),
        ]

    @override
    def compute_loss(
        self, encoder_states: Tensor, lengths: Tensor, targets: Sequence[Tensor], label_smoothing: float
    ) -> Tensor:
        symbols, tagged = targets
        precomputed, state = self.initialize_state(encoder_states, lengths, 1)
        previous_symbols = torch.cat([torch.full_like(symbols[:1], END), symbols[:-1].clamp(min=END)])
        masks = self.dropout(state.lower.new_ones(len(symbols), 2, *state.lower.shape))
        symbol_gates = nn.functional.embedding(previous_symbols, precomputed.symbol_gates)
        hidden = _run_teacher_forcing(precomputed.weights, symbol_gates, state, masks)
        loss = sum_cross_entropy(self.output(hidden), symbols, label_smoothing)
        return loss + sum_cross_entropy(self.tagged_output(hidden), tagged, label_smoothing) if self.pos_task else loss

    @override
    def create_transition_system(self, lengths: Tensor, max_length: int, length_control: bool) -> BracketSystem:
        return BracketSystem(lengths, max_length, self.symbols, length_control)

    @override
    def initialize_state(
        self, encoder_states: Tensor, lengths: Tensor, beam_width: int
    ) -> tuple[_PrecomputedTensors, AttentionState]:
        forward_states, backward_states = encoder_states.chunk(2, dim=-1)
        last_states = forward_states[lengths + 1, torch.arange(len(lengths), device=lengths.device)]
        cells = self.bridge(torch.cat([last_states, backward_states[0]], dim=-1)).repeat_interleave(beam_width, dim=0)
        lower, upper = (cell.contiguous() for cell in cells.chunk(2, dim=-1))
        state = AttentionState(lower.tanh(), lower, upper.tanh(), upper, torch.zeros_like(upper))
        return self._precompute_tensors(encoder_states, lengths), state

    def _precompute_tensors(self, encoder_states: Tensor, lengths: Tensor) -> _PrecomputedTensors:
        """Compute all products that do not depend on the recurrent state."""
        symbol_weight, feed_weight = self.lower.weight_ih.split(
            [self.embedding.embedding_dim, self.lower.hidden_size], 1
        )
        context_weight, state_weight = self.combine.weight.split([encoder_states.shape[-1], self.upper.hidden_size], 1)
        batch_major_states = encoder_states.transpose(0, 1).contiguous()
        is_padding = torch.arange(len(encoder_states), device=lengths.device) > lengths[:, None, None] + 1
        weights = AttentionWeights(
            lower=torch.cat([feed_weight.T, self.lower.weight_hh.T]),
            upper=torch.cat([self.upper.weight_ih.T, self.upper.weight_hh.T]),
            upper_bias=self.upper.bias_ih + self.upper.bias_hh,
            keys=self.keys(batch_major_states).mT.contiguous(),
            padding_mask=is_padding.to(encoder_states.dtype) * MASKED_SCORE,
            values=nn.functional.linear(batch_major_states, context_weight),
            combine=state_weight.T.contiguous(),
        )
        lower_bias = self.lower.bias_ih + self.lower.bias_hh
        return _PrecomputedTensors(nn.functional.linear(self.embedding.weight, symbol_weight, lower_bias), weights)

    @override
    def step(
        self, precomputed: _PrecomputedTensors, system: BracketSystem, state: tuple[Tensor, ...]
    ) -> tuple[Tensor, AttentionState]:
        symbol_gates = nn.functional.embedding(system.previous_symbol, precomputed.symbol_gates)
        new_state = _run_step(precomputed.weights, symbol_gates, AttentionState(*state))
        return self.output(new_state.attentional), new_state

    @override
    def build_constituents(self, actions: np.ndarray, word_labels: np.ndarray, lengths: np.ndarray) -> Constituents:
        constituents = allocate_constituents(len(lengths), actions.shape[1])
        for row, length in enumerate(lengths.tolist()):
            nodes = self.symbols.to_nodes(actions[row].tolist(), length)
            constituents.nodes[row, : len(nodes)] = np.reshape(nodes, (-1, 3))
            constituents.counts[row] = len(nodes)
        return constituents
