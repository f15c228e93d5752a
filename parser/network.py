"""A parser's network: the encoder, one decoder, and a POS tagger.

In tensor shapes, B is the number of sentences and T the maximum sentence length.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from parser.config import Preset
from parser.decoders.arc_hybrid import ArcHybridDecoder
from parser.decoders.attention import AttentionDecoder
from parser.decoders.base import IGNORE_INDEX, ParserDecoder, sum_cross_entropy
from parser.decoders.in_order import InOrderDecoder
from parser.decoders.transition_system import StackDecoder
from parser.modules.batching import IndexedText, RaggedTensor, get_sentence, to_device
from parser.modules.encoder import EncoderInputs, ParserEncoder
from parser.modules.pretrained import PretrainedEncoder
from parser.modules.quantization import quantize_layers
from parser.modules.vocabulary import PADDING_ID, ParserVocabulary
from parser.trees.tree import Tree

_TAG_LOSS_WEIGHT = 0.5


class ParserNetwork(nn.Module):
    """All parameters of one parser.

    Args:
        preset: The architecture, and the settings of the loss.
        vocabulary: The word features, tags and labels.
        language: The language whose tokenisation the parser is trained on.
        pretrained: A pretrained encoder, whose vectors are concatenated with the word embeddings.
    """

    def __init__(
        self, preset: Preset, vocabulary: ParserVocabulary, language: str, pretrained: PretrainedEncoder | None = None
    ) -> None:
        super().__init__()
        self.preset = preset
        self.vocabulary = vocabulary
        self.language = language
        architecture = self.architecture = preset.architecture
        self.encoder = ParserEncoder(architecture, vocabulary, preset.dropout, pretrained)
        self.tagger = nn.Linear(2 * architecture.encoder_size, len(vocabulary.tags))
        self._tag_ids = {tag: k for k, tag in enumerate(vocabulary.tags)}
        self.word_tags: nn.EmbeddingBag | None = None
        self.decoder: ParserDecoder
        if architecture.decoder == "fast" and architecture.dependencies:
            self.decoder = ArcHybridDecoder(architecture, vocabulary, preset.dropout)
        elif architecture.decoder == "fast":
            self.decoder = InOrderDecoder(architecture, vocabulary, preset.dropout)
        else:
            self.decoder = AttentionDecoder(architecture, vocabulary, preset.dropout, preset.pos_task)
            # The tagger's loss does not train this encoder, so the tagger also reads the word's features directly.
            self.word_tags = nn.EmbeddingBag(
                len(vocabulary.features), len(vocabulary.tags), mode="sum", padding_idx=PADDING_ID
            )
            nn.init.zeros_(self.word_tags.weight)

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return self.tagger.weight.device

    def quantize(self) -> None:
        """Convert a float32 network to int8, for inference. Pretrained encoders and attention decoders stay float32."""
        quantize_layers(self.encoder.rightward)
        quantize_layers(self.encoder.leftward)
        if isinstance(self.decoder, StackDecoder):
            quantize_layers(self.decoder)

    def encode_words(self, words: Sequence[str]) -> np.ndarray:
        """Return the feature IDs [1 + words, max features] of the sentence boundary and of each of `words`."""
        return self.vocabulary.encode_words(words, self.architecture)

    def build_targets(self, trees: Sequence[Tree]) -> list[RaggedTensor]:
        """Return the tag IDs of the cleaned `trees`, followed by the decoder's targets."""
        tag_ids = [[self._tag_ids[tag] for tag in tree.tags] for tree in trees]
        return [
            RaggedTensor.from_sequences(tag_ids, IGNORE_INDEX, self.device),
            *self.decoder.build_targets(trees, self.device),
        ]

    def score_tags(self, inputs: EncoderInputs, encoder_states: Tensor) -> Tensor:
        """Return the POS tag logits [T, B, tags] of the batch `inputs`, given its `encoder_states`."""
        scores = self.tagger(encoder_states[1:-1])
        if self.word_tags:
            scores = scores + self.word_tags(inputs.features[1:-1].flatten(0, 1)).view_as(scores)
        return scores

    def compute_loss(self, inputs: EncoderInputs, targets: Sequence[Tensor]) -> Tensor:
        """Compute the training loss. The tagger's gradient reaches the encoder only in a fast parser with `pos_task`.

        Args:
            inputs: The batch.
            targets: The padded, time-major batch of each result of `build_targets`.

        Returns:
            The loss of the decoder and the tagger, summed over the batch.
        """
        encoder_states = self.encoder(inputs)
        label_smoothing = self.preset.label_smoothing
        is_multitask = self.preset.pos_task and self.architecture.decoder == "fast"
        tag_scores = self.score_tags(inputs, encoder_states if is_multitask else encoder_states.detach())
        tag_loss = sum_cross_entropy(tag_scores, targets[0], label_smoothing)
        decoder_loss = self.decoder.compute_loss(encoder_states, inputs.lengths, targets[1:], label_smoothing)
        return decoder_loss + _TAG_LOSS_WEIGHT * tag_loss


class EncodedText:
    """A text as feature IDs on the device of one network.

    Args:
        network: The network that will read the text.
        text: The sentences.
        features: The result of ``network.encode_words(text.words)``.
    """

    def __init__(self, network: ParserNetwork, text: IndexedText, features: np.ndarray) -> None:
        self._text = text if network.encoder.pretrained else None
        self._features = to_device(features, network.device)
        feature_rows = np.append(text.ids.astype(np.int64) + 1, 0)  # row 0, the sentence boundary, is the padding
        self._feature_rows = RaggedTensor(
            to_device(feature_rows, network.device), text.offsets[:-1], np.diff(text.offsets)
        )

    def build_batch(self, indices: np.ndarray, round_length: bool = False) -> EncoderInputs:
        """Return the batch of the sentences at `indices`. `round_length` is as for `RaggedTensor.pad_batch`."""
        features = nn.functional.embedding(self._feature_rows.pad_batch(indices, 1, round_length), self._features)
        lengths = to_device(self._feature_rows.lengths[indices], features.device)
        sentences = [get_sentence(self._text, index) for index in indices] if self._text else []
        return EncoderInputs(features, lengths, sentences)
