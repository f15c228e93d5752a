"""The hyperparameters of a context model's network and of its training."""

from dataclasses import dataclass

from parser.config import OptimizerName

_MAX_TOKENS_BY_EPOCH_COUNT = {4: 500_000, 3: 900_000, 2: 10_000_000}
"""The size of the largest corpus, in target tokens, that is trained for each number of epochs by default."""


@dataclass(frozen=True)
class ContextArchitecture:
    """The hyperparameters of the network. The field names are stored in model files.

    Attributes:
        embedding_size: The size of a word vector, which is the sum of the embeddings of the word's form and affixes.
        encoder_size: The hidden size of each direction of the encoder's LSTM.
        encoder_layers: The number of layers of that LSTM.
        state_size: The size of the encoder state of a source position.
        decoder_size: The hidden size of the joint head's LSTM.
        pointer_size: The size of the keys and queries that select the next source position.
        min_count: The minimum corpus frequency of a form or affix that has an embedding.
        max_features: The maximum number of forms and affixes with an embedding, per language.
        common_words: The number of most frequent target words that every sentence's softmax includes.
        candidates_per_word: The number of further words in that softmax for each source token.
        prior: Whether a word's score starts from its count as a translation of the source word.
    """

    embedding_size: int = 128
    encoder_size: int = 128
    encoder_layers: int = 1
    state_size: int = 192
    decoder_size: int = 192
    pointer_size: int = 32
    min_count: int = 3
    max_features: int = 20_000
    common_words: int = 128
    candidates_per_word: int = 8
    prior: bool = True


@dataclass(frozen=True)
class ContextTrainingSettings:
    """The hyperparameters of training. The field names are hashed into the fingerprint of a checkpoint.

    Attributes:
        architecture: The hyperparameters of the network.
        epochs: The number of epochs, or None to derive it from the corpus size.
        batch_words: The approximate number of target tokens in each of the two micro-batches of an update. It is
            reduced for a tiny corpus, and increased for a huge one.
        optimizer: The name of the optimizer.
        learning_rate: The peak learning rate.
        weight_decay: The optimizer's weight decay.
        dropout: The dropout probability.
        seed: The random seed.
    """

    architecture: ContextArchitecture = ContextArchitecture()
    epochs: int | None = None
    batch_words: int = 1_000
    optimizer: OptimizerName = "soap"
    learning_rate: float = 4e-3
    weight_decay: float = 0.05
    dropout: float = 0.05
    seed: int = 1

    def get_epoch_count(self, token_count: int) -> int:
        """Return `epochs` if it is set, or else the default for a corpus of `token_count` target tokens.

        >>> [ContextTrainingSettings().get_epoch_count(size) for size in (15_000, 1_250_000, 20_000_000)]
        [4, 2, 1]
        """
        return self.epochs or next(
            (epochs for epochs, max_tokens in _MAX_TOKENS_BY_EPOCH_COUNT.items() if token_count <= max_tokens), 1
        )
