"""Pretrained static embeddings: a Hugging Face model's subword embeddings, and word vectors in text format.

The subword embeddings stay frozen, and the parser learns a linear projection of them. What it learns about one subword
therefore generalises to similar ones, in any language. After training, the projected vectors become ordinary rows of
the parser's embedding, so only training needs the pretrained model.

GloVe or word2vec vectors initialise the embeddings of whole words (section 3.5).
"""

import json
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor, nn

from parser.modules.pretrained import PretrainedEncoder
from parser.modules.vocabulary import PADDING_ID

_MAX_SUBWORDS = 44_000
_UNKNOWN_SUBWORD = "<unk>"


class PretrainedSubwords(NamedTuple):
    """A subset of a pretrained model's vocabulary.

    Attributes:
        subwords: The subwords.
        tokenizer_json: A serialised tokeniser with only these subwords.
        vectors: [subwords, hidden size], their embeddings, standardised in each dimension.
    """

    subwords: list[str]
    tokenizer_json: str
    vectors: Tensor


def load_pretrained_subwords(model_name: str, word_counts: Mapping[str, int]) -> PretrainedSubwords:
    """Select the subwords of a pretrained model that are most frequent in a corpus. Single characters come first.

    Args:
        model_name: The repository name or directory of a Hugging Face model.
        word_counts: The frequency of each word in the corpus.

    Returns:
        The subwords with their embeddings.

    Raises:
        ValueError: The model cannot be loaded, or has no SentencePiece unigram vocabulary.
    """
    encoder = PretrainedEncoder.from_pretrained(model_name, fine_tune=False)
    tokenizer_model = json.loads(encoder.description["tokenizer"])["model"]
    if tokenizer_model["type"] != "Unigram":
        raise ValueError(
            "`pieces_from` must be a model with a SentencePiece unigram vocabulary, such as xlm-roberta-base, "
            f"got {model_name!r}"
        )
    subword_counts: Counter[int] = Counter()
    for word, count in word_counts.items():
        for subword_id in encoder.tokenize_word(word):
            subword_counts[subword_id] += count
    del subword_counts[encoder.description["unknown"]]
    vocabulary = tokenizer_model["vocab"]  # (subword, log probability) by ID
    ids = sorted(subword_counts, key=lambda k: (len(vocabulary[k][0]) > 1, -subword_counts[k]))[:_MAX_SUBWORDS]

    entries = [(vocabulary[k][0], round(vocabulary[k][1], 2)) for k in ids]
    tokenizer = Tokenizer(models.Unigram([(_UNKNOWN_SUBWORD, 0.0), *entries], unk_id=0))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    vectors = encoder.model.get_input_embeddings().weight[ids]
    return PretrainedSubwords(
        [subword for subword, _ in entries], tokenizer.to_str(), (vectors - vectors.mean(0)) / vectors.std(0)
    )


class ProjectedSubwordEmbedding(nn.Module):
    """Replaces the encoder's embedding during training. The submodule `own` embeds the features that are not subwords.

    Args:
        embedding: The embedding to replace. Its last rows are those of the subwords.
        vectors: [subwords, hidden size], the frozen pretrained vectors.
    """

    def __init__(self, embedding: nn.EmbeddingBag, vectors: Tensor) -> None:
        super().__init__()
        self.own = _build_embedding_bag(embedding.weight.data[: -len(vectors)].clone())
        self.projection = nn.Linear(vectors.shape[1], embedding.embedding_dim, bias=False)
        self.vectors: Tensor
        scaled_vectors = (
            vectors / vectors.shape[1] ** 0.5
        )  # or each update of the projection would move all of them far
        self.register_buffer("vectors", nn.functional.pad(scaled_vectors, (0, 0, 1, 0)), persistent=False)
        nn.init.normal_(self.projection.weight, std=0.1)

    def forward(self, features: Tensor) -> Tensor:
        """Return the summed embeddings [words, embedding_size] of `features` [words, max features]."""
        subword_ids = (features - self.own.num_embeddings + 1).clamp(min=0)
        subword_sums = nn.functional.embedding_bag(subword_ids, self.vectors, mode="sum", padding_idx=0)
        return self.own(features.masked_fill(subword_ids > 0, PADDING_ID)) + self.projection(subword_sums)

    def to_embedding_bag(self) -> nn.EmbeddingBag:
        """Return an ordinary embedding that computes the same sums."""
        return _build_embedding_bag(torch.cat([self.own.weight, self.projection(self.vectors[1:])]).detach())


def _build_embedding_bag(weight: Tensor) -> nn.EmbeddingBag:
    return nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", padding_idx=PADDING_ID)


def read_word_vectors(
    lines: Iterable[str], vocabulary: Container[str], file_name: str = "vectors"
) -> dict[str, np.ndarray]:
    """Read word vectors in the text format of GloVe or word2vec. The header line of word2vec is skipped.

    Args:
        lines: The lines of the file.
        vocabulary: The words whose vectors are kept.
        file_name: The file's name, for error messages.

    Returns:
        The first vector of each word of `vocabulary` that has one.

    Raises:
        ValueError: A line is malformed, or no word of `vocabulary` has a vector.
    """
    vectors: dict[str, np.ndarray] = {}
    dimension = 0
    for line_number, line in enumerate(lines, 1):
        line = line.rstrip().replace("\t", " ")
        if not line or (line_number == 1 and line.count(" ") == 1 and line.replace(" ", "").isdecimal()):
            continue
        dimension = dimension or line.count(" ")
        if line.count(" ") < max(dimension, 1):
            raise ValueError(f"{file_name}, line {line_number}: expected a word and {dimension or 'its'} numbers")
        if line.partition(" ")[0] in vocabulary:
            word, *values = line.rsplit(" ", dimension)  # some of GloVe's words contain spaces
            try:
                vector = np.array(values, np.float32)
            except ValueError:
                vector = np.array([np.nan])
            if not np.isfinite(vector).all():
                raise ValueError(f"{file_name}, line {line_number}: expected a word and {dimension} numbers")
            vectors.setdefault(word, vector)
    if not vectors:
        raise ValueError(f"{file_name} has no vector for any word of the treebank")
    return vectors
