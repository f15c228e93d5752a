"""The encoder of both presets: a BiLSTM over summed feature embeddings.

Tensors are time-major. T is the maximum sentence length of a batch, and B its number of sentences.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn

from parser.config import Architecture
from parser.modules.pretrained import PretrainedEncoder
from parser.modules.vocabulary import PADDING_ID, ParserVocabulary


class EncoderInputs(NamedTuple):
    """A batch of sentences.

    Attributes:
        features: [T + 2, B, max features], the feature IDs of each word, with a boundary before and after a sentence.
        lengths: [B], the sentence lengths without the boundaries.
        sentences: The tokens, which only a pretrained encoder reads.
    """

    features: Tensor
    lengths: Tensor
    sentences: Sequence[Sequence[str]]


class SharedDropout(nn.Dropout):
    """Variational dropout: all time steps use one mask, which also needs far fewer random numbers."""

    @override
    def forward(self, values: Tensor) -> Tensor:
        return values * super().forward(torch.ones_like(values[0])) if self.training else values


class ParserEncoder(nn.Module):
    """The feature embeddings and the BiLSTM. `rightward` has its forward layers, and `leftward` its backward ones.

    Args:
        architecture: The layer sizes.
        vocabulary: The word features.
        dropout: The dropout rate before each layer and after the last.
        pretrained: A pretrained encoder, whose vectors are concatenated with the word embeddings.
    """

    def __init__(
        self,
        architecture: Architecture,
        vocabulary: ParserVocabulary,
        dropout: float,
        pretrained: PretrainedEncoder | None,
    ) -> None:
        super().__init__()
        self.embedding: Any = nn.EmbeddingBag(
            len(vocabulary.features), architecture.embedding_size, mode="sum", padding_idx=PADDING_ID
        )
        is_fast = architecture.decoder == "fast"
        self.norm = nn.LayerNorm(architecture.embedding_size) if is_fast else nn.Identity()
        nn.init.normal_(self.embedding.weight, std=0.05 if is_fast else 0.4)
        self.embedding.weight.data[PADDING_ID] = 0
        if architecture.unknown_bias:  # it is added to each word several times, and would dominate the embeddings
            self.embedding.weight.data[vocabulary.unknown_id] = 0
        self.pretrained = pretrained
        first_input_size = architecture.embedding_size + (pretrained.hidden_size if pretrained else 0)
        input_sizes = [first_input_size] + [2 * architecture.encoder_size] * (architecture.encoder_layers - 1)
        # With one LSTM for each direction, both read the padding after the words. Packed sequences would have the same
        # effect, but have no fused kernel on the CPU.
        self.rightward = nn.ModuleList(nn.LSTM(size, architecture.encoder_size) for size in input_sizes)
        self.leftward = nn.ModuleList(nn.LSTM(size, architecture.encoder_size) for size in input_sizes)
        self.dropout = SharedDropout(dropout) if is_fast else nn.Dropout(dropout)

    def forward(self, inputs: EncoderInputs) -> Tensor:
        """Return the states [T + 2, B, 2 * encoder_size] for `inputs`, with the forward direction first."""
        features, lengths, sentences = inputs
        step_count, batch_size = features.shape[:2]
        steps = torch.arange(step_count, device=features.device)[:, None]
        reversed_steps = torch.where(steps <= lengths + 1, lengths + 1 - steps, steps)
        reversed_rows = (reversed_steps * batch_size + torch.arange(batch_size, device=features.device)).flatten()

        def reverse_sentences(values: Tensor) -> Tensor:
            return values.flatten(0, 1).index_select(0, reversed_rows).view_as(values)

        states = self.norm(self.embedding(features.flatten(0, 1))).view(step_count, batch_size, -1)
        if self.pretrained:
            states = torch.cat([states, self.pretrained(sentences).to(states.dtype)], dim=-1)
        for forward_lstm, backward_lstm in zip(self.rightward, self.leftward, strict=True):
            states = self.dropout(states)
            states = torch.cat(
                [forward_lstm(states)[0], reverse_sentences(backward_lstm(reverse_sentences(states))[0])], dim=-1
            )
        return self.dropout(states)
