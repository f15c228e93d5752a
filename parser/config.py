"""A parser's architecture, training and search settings. Section numbers refer to Suzuki et al. (2018)."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

Precision = Literal["auto", "float32", "bfloat16", "float16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
TreeFormat = Literal["brackets", "conllu"]
TREE_FORMATS: tuple[TreeFormat, ...] = get_args(TreeFormat)
PresetName = Literal["fast", "paper"]
"""The name of a preset, and of its decoder."""
OptimizerName = Literal["adamw", "soap", "sgd"]

MAX_BEAM = 1_000
MAX_PARSE_TOKENS = 5_000
MULTILINGUAL = "mul"
"""The language code of a parser trained on several languages, which therefore has no tokeniser."""

UNIVERSAL_ENCODER = "FacebookAI/xlm-roberta-base"
ENCODER_REVISIONS = {UNIVERSAL_ENCODER: "e73636d4f797dec63c3081bb6ed5c7b0bb3f2089"}
"""The pinned commit of each encoder on the Hugging Face hub that a parser file may name instead of containing it."""

_POSITIVE_FIELDS = (
    *("epochs", "batch_words", "batch_sentences", "learning_rate", "silver_ratio"),
    *("embedding_size", "encoder_size", "encoder_layers", "context_size", "decoder_size", "output_size"),
)
_PROBABILITY_FIELDS = ("dropout", "word_dropout", "lowercase_rate", "label_smoothing")


@dataclass(frozen=True)
class Architecture:
    """The settings that a parser file stores, under these field names.

    A word's embedding is the sum of its features' embeddings.

    Attributes:
        decoder: ``fast`` for the transition-based decoder, or ``paper`` for the attention decoder.
        affixes: Whether a word's shape, prefixes and suffixes are features.
        subwords: Whether its BPE subwords are features (section 3.1).
        unknown_bias: Whether the unknown-word embedding is added to each feature's embedding (section 3.2).
        min_count: The minimum frequency of a feature in the vocabulary.
        max_features: The maximum number of features in the vocabulary.
        embedding_size: The dimension of the feature embeddings.
        encoder_size: The hidden size of each direction of the BiLSTM.
        encoder_layers: The number of BiLSTM layers.
        context_size: The input size of the ``fast`` decoder's LSTM.
        decoder_size: The hidden size of the decoder's LSTM.
        output_size: The size of the ``fast`` decoder's last hidden layer.
        encoder: The name of a Hugging Face encoder, whose vectors are concatenated with the word embeddings.
        fine_tune: Whether `encoder` is trained too.
        beam: The default beam width.
        length_control: Whether the search masks invalid brackets by default (section 3.4).
        dependencies: Whether the trees encode dependencies. The ``fast`` decoder then uses arc-hybrid transitions.
    """

    decoder: PresetName = "fast"
    affixes: bool = True
    subwords: bool = False
    unknown_bias: bool = False
    min_count: int = 2
    max_features: int = 19_000
    embedding_size: int = 128
    encoder_size: int = 192
    encoder_layers: int = 2
    context_size: int = 256
    decoder_size: int = 128
    output_size: int = 192
    encoder: str | None = None
    fine_tune: bool = False
    beam: int = 1
    length_control: bool = True
    dependencies: bool = False


@dataclass(frozen=True)
class Preset:
    """An architecture with its training settings.

    Attributes:
        architecture: The settings that the parser file stores.
        epochs: The number of passes over the gold trees.
        batch_words: The maximum number of tokens in a padded batch.
        batch_sentences: The maximum number of sentences in a batch.
        optimizer: ``adamw`` or ``soap``, whose learning rate warms up and then decays to 0, or the paper's ``sgd``.
            Its rate decays by a factor of 0.9 per epoch over the second half of 100 epochs, and by the same total over
            the second half of any other number.
        learning_rate: The peak learning rate.
        encoder_learning_rate: The peak learning rate of a fine-tuned encoder.
        weight_decay: The optimiser's weight decay.
        dropout: The dropout rate of the network's layers.
        word_dropout: The probability of dropping each feature of a word.
        lowercase_rate: The probability of lowercasing a training sentence, since corpora are often lowercased.
        label_smoothing: The label smoothing of the cross-entropy loss.
        pos_task: Whether POS tagging is an auxiliary task that trains the rest of the network (section 3.3).
        silver_ratio: The number of silver trees, which a stronger parser produced, per gold tree in each epoch.
        pieces_from: A Hugging Face model whose subwords become features, with a trained projection of their embeddings.

    Raises:
        ValueError: A field of the preset or of its architecture is invalid.
    """

    architecture: Architecture = Architecture()
    epochs: int = 40
    batch_words: int = 1200
    batch_sentences: int = 1200
    optimizer: OptimizerName = "adamw"
    learning_rate: float = 4e-3
    encoder_learning_rate: float = 5e-5
    weight_decay: float = 0.1
    dropout: float = 0.3
    word_dropout: float = 0.15
    lowercase_rate: float = 0.1
    label_smoothing: float = 0.05
    pos_task: bool = True
    silver_ratio: float = 2.0
    pieces_from: str | None = None

    def __post_init__(self) -> None:
        values = vars(self) | vars(self.architecture)
        for name in _POSITIVE_FIELDS:
            if not values[name] > 0:
                raise ValueError(f"`{name}` must be above 0, got {values[name]}")
        for name in _PROBABILITY_FIELDS:
            if not 0 <= values[name] <= 1:
                raise ValueError(f"`{name}` must be between 0 and 1, got {values[name]}")
        for name, valid_values in (("decoder", get_args(PresetName)), ("optimizer", get_args(OptimizerName))):
            if values[name] not in valid_values:
                raise ValueError(f"`{name}` must be one of {', '.join(valid_values)}, got {values[name]!r}")
        if self.architecture.fine_tune and not self.architecture.encoder:
            raise ValueError("`fine_tune` requires a pretrained `encoder`")

    def with_overrides(self, **overrides: Any) -> Preset:
        """Return a copy with `overrides`, whose keys are fields of `Preset` or of `Architecture`."""
        architecture_overrides = {
            field.name: overrides.pop(field.name) for field in fields(Architecture) if field.name in overrides
        }
        return replace(self, architecture=replace(self.architecture, **architecture_overrides), **overrides)


PRESETS = {
    "fast": Preset(),
    "paper": Preset(
        Architecture(
            decoder="paper",
            affixes=False,
            subwords=True,
            unknown_bias=True,
            min_count=5,
            max_features=1_000_000,
            embedding_size=300,
            encoder_size=200,
            decoder_size=200,
            beam=5,
        ),
        epochs=100,
        batch_words=100_000,
        batch_sentences=16,
        optimizer="sgd",
        learning_rate=1.0,
        weight_decay=0.0,
        word_dropout=0.0,
        lowercase_rate=0.0,
        label_smoothing=0.0,
    ),
}
PRESET_FIELDS = frozenset(field.name for field in (*fields(Preset), *fields(Architecture))) - {"architecture"}
"""The keywords of `Preset.with_overrides`."""
RERANKER_PRESET = Preset(epochs=20, batch_words=400, dropout=0.35)
