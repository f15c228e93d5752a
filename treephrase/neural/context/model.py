"""A trained context model: its file format, and its predictions for one source sentence.

Tensor shapes use the symbols of `treephrase.neural.context.network`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from parser.common.devices import use_torch_threads
from parser.serialization import dump_tensors, open_tensors
from treephrase.errors import ValidationError
from treephrase.neural.context.dictionary import NULL_WORD_ID, DictionaryEntries, TranslationDictionary
from treephrase.neural.context.network import CandidateWords, ContextNetwork, WordHead
from treephrase.neural.context.oov_substitution import OovSubstitution
from treephrase.neural.context.settings import ContextArchitecture
from treephrase.neural.context.word_features import WordFeatureVocabulary

FORMAT_VERSION = 1

MIN_LOG_PROBABILITY = -14.0
"""The floor of the scores, since the network does not learn to distinguish very unlikely from impossible events."""

_FILE_TYPE = "context model"
_MAX_CANDIDATES = 1_024


class TargetWords(NamedTuple):
    """Embedded target words.

    Attributes:
        ids: [words], their ids in the dictionary.
        embeddings: [words, E], their vectors.
    """

    ids: np.ndarray
    embeddings: Tensor

    def select(self, indices: np.ndarray) -> TargetWords:
        """Return the words at `indices`."""
        return TargetWords(self.ids[indices], self.embeddings[indices])


@dataclass(frozen=True)
class ContextModel:
    """A network with its vocabularies.

    Attributes:
        architecture: The network's hyperparameters.
        dictionary: The word vocabularies and the translation counts.
        source_features: The feature vocabulary of the source language.
        target_features: The feature vocabulary of the target language.
        network: The network.
        oov_substitution: Replaces unknown source words, if the training corpus showed a need for that.
    """

    architecture: ContextArchitecture
    dictionary: TranslationDictionary
    source_features: WordFeatureVocabulary
    target_features: WordFeatureVocabulary
    network: ContextNetwork
    oov_substitution: OovSubstitution | None = None

    def to_bytes(self) -> bytes:
        """Return the content of the model file, with the weights in half precision."""
        header = {
            "architecture": asdict(self.architecture),
            "words": [self.dictionary.source_words, self.dictionary.target_words],
            "features": [self.source_features.features, self.target_features.features],
            "stand-ins": self.oov_substitution and vars(self.oov_substitution),
        }
        tensors = {name: weight.half() for name, weight in self.network.state_dict().items()}
        tensors |= {name: torch.from_numpy(array) for name, array in self.dictionary.entries._asdict().items()}
        return dump_tensors(_FILE_TYPE, header, tensors, FORMAT_VERSION)

    @classmethod
    def read(cls, path: Path) -> ContextModel:
        """Load a model for inference.

        Args:
            path: A file with the content of `to_bytes`.

        Returns:
            The model, on the CPU and in evaluation mode.

        Raises:
            ValueError: The file is corrupt, is not a context model, or has a newer format version.
        """
        with open_tensors(path, _FILE_TYPE, FORMAT_VERSION) as (header, tensors):
            architecture = ContextArchitecture(**header["architecture"])
            source_words, target_words = header["words"]
            entries = DictionaryEntries(*(tensors.pop(name).numpy() for name in DictionaryEntries._fields))
            if len(entries.offsets) != len(source_words) + 2 or entries.targets.max() >= len(target_words):
                raise ValidationError(f"{path} is corrupt: its dictionary does not match its vocabularies")
            source_features, target_features = map(WordFeatureVocabulary, header["features"])
            network = ContextNetwork(architecture, len(source_features), len(target_features))
            network.load_state_dict(tensors)
            network.eval().requires_grad_(False)
            oov_substitution = OovSubstitution(**header["stand-ins"]) if header.get("stand-ins") else None
        dictionary = TranslationDictionary(source_words, target_words, entries)
        return cls(architecture, dictionary, source_features, target_features, network, oov_substitution)

    def select_candidates(self, source_ids: np.ndarray, required_ids: np.ndarray) -> np.ndarray:
        """Select the target words that each sentence's softmax runs over.

        Args:
            source_ids: [B, S], the word ids of the source sentences.
            required_ids: [B, T], the target word ids that the candidates must include.

        Returns:
            Target word ids, [B, C].
        """
        frequent_word_count = self.architecture.common_words
        candidate_count = min(
            frequent_word_count + self.architecture.candidates_per_word * source_ids.shape[1], _MAX_CANDIDATES
        )
        return self.dictionary.select_candidates(
            source_ids,
            required_ids,
            frequent_word_count,
            max(candidate_count, frequent_word_count + required_ids.shape[1]),
        )

    def get_substitutes(self, word: str) -> tuple[str, ...]:
        """Return the known words to translate instead of an unknown source word.

        Args:
            word: A source token.

        Returns:
            An empty tuple if `word` has no substitutes, or if it or all of them are usually copied, as names are.
        """
        if not self.oov_substitution or self.is_usually_copied(word):
            return ()
        substitutes = self.oov_substitution.get_substitutes(word)
        return () if all(map(self.is_usually_copied, substitutes)) else substitutes

    def is_usually_copied(self, word: str) -> bool:
        """Return whether `word` is its own most frequent translation, or is only in the target vocabulary."""
        if word not in self._source_ids:
            return word in self._target_ids
        entries = self.dictionary.entries
        return self.dictionary.target_words[entries.targets[entries.offsets[self._source_ids[word]]]] == word

    def get_source_ids(self, words: Sequence[str]) -> np.ndarray:
        """Return the dictionary ids of the source `words`: int64 [words]."""
        return _look_up_ids(self._source_ids, words)

    def embed_target_words(self, words: Sequence[str]) -> TargetWords:
        """Return the ids and the embeddings of the target `words`, which may be unknown."""
        feature_ids = torch.from_numpy(self.target_features.encode(words))
        return TargetWords(_look_up_ids(self._target_ids, words), self.network.target_embedding(feature_ids))

    @cached_property
    def target_vocabulary(self) -> TargetWords:
        """All target words of the dictionary, in the order of their ids."""
        return self.embed_target_words(self.dictionary.target_words)

    @cached_property
    def _source_ids(self) -> dict[str, int]:
        return {word: word_id for word_id, word in enumerate(self.dictionary.source_words)}

    @cached_property
    def _target_ids(self) -> dict[str, int]:
        return {word: word_id for word_id, word in enumerate(self.dictionary.target_words)}


def _look_up_ids(ids_by_word: dict[str, int], words: Sequence[str]) -> np.ndarray:
    """Return the id of each of `words`. An unknown word's id is the size of the vocabulary."""
    return np.array([ids_by_word.get(word, len(ids_by_word)) for word in words], np.int64)


@contextmanager
def inference_context() -> Iterator[None]:
    """Disable autograd, and limit torch to one thread, since a sentence is too small to parallelize."""
    with torch.inference_mode(), use_torch_threads(1):
        yield


class EncodedSource:
    """Encoder states of one source sentence, with its lexical, fertility and distortion distributions.

    The network reads the sentence in input order, even if it is pre-ordered, and all results are in that order.

    No score depends on other sentences, or on which words are queried: the softmax runs over the sentence's own
    candidates, and any other word is scored as if it were the only addition to them.

    Args:
        model: The context model.
        sentence: The tokens in input order.
        permutation: If the sentence is pre-ordered, the position in `sentence` of each token that the decoder reads.

    Attributes:
        model: The context model.
        states: [1, S, N], the encoder states, including those of both sentence boundaries.
        input_positions: [S], the index into S of each of the decoder's positions, including both boundaries.
    """

    def __init__(self, model: ContextModel, sentence: Sequence[str], permutation: Sequence[int] | None = None) -> None:
        tokens = ["", *sentence, ""]
        self.model = model
        self.input_positions = np.array([-1, *(permutation or range(len(sentence))), len(sentence)]) + 1
        self._source_ids = model.get_source_ids(tokens)[None]
        self.states = model.network.encode(torch.from_numpy(model.source_features.encode(tokens))[None])
        self._candidate_ids = model.select_candidates(self._source_ids, np.empty((1, 0), np.int64))[0]
        logits = model.network.lexical(self.states, self._build_softmax_candidates())[0]
        self._lexical_normalizers = logits.logsumexp(dim=1, keepdim=True)
        self._deletion_scores = (logits[:, NULL_WORD_ID] - self._lexical_normalizers[:, 0]).clamp(
            min=MIN_LOG_PROBABILITY
        )

    def score_words(self, words: TargetWords) -> np.ndarray:
        """Return log P(target word | source position) for each of `words`: [S, words]."""
        logits = self.model.network.lexical(self.states, self._build_candidates(words))[0]
        return self._normalize_logits(logits, self._lexical_normalizers, words)

    def get_deletion_scores(self) -> np.ndarray:
        """Return log P(empty word | source position): [S]."""
        return self._deletion_scores.numpy()

    def score_fertilities(self) -> np.ndarray:
        """Return log P(fertility | source position): [S, `MAX_FERTILITY` + 1]."""
        return self.model.network.fertility(self.states)[0].log_softmax(dim=-1).numpy()

    def score_jumps(self) -> np.ndarray:
        """Return log P(next source position | source position): [S, S]."""
        return self.model.network.score_jumps(self.states)[0].clamp(min=MIN_LOG_PROBABILITY).numpy()

    def predict_words(self, head: WordHead, states: Tensor, positions: Tensor, words: TargetWords) -> np.ndarray:
        """Score target words with any word head.

        Args:
            head: A word head of the model's network.
            states: [1, T, N], the head's inputs.
            positions: [1, T], the source position of each input, which determines the prior.
            words: The target words to score.

        Returns:
            Log probabilities, [T, words].
        """
        softmax_logits = head(states, self._build_softmax_candidates().select_positions(positions))[0]
        normalizers = softmax_logits.logsumexp(dim=1, keepdim=True)
        logits = head(states, self._build_candidates(words).select_positions(positions))[0]
        return self._normalize_logits(logits, normalizers, words)

    def _normalize_logits(self, logits: Tensor, normalizers: Tensor, words: TargetWords) -> np.ndarray:
        """Convert the `logits` of `words` to log probabilities, given the log-sum-exp of the softmax candidates."""
        is_candidate = torch.from_numpy(np.isin(words.ids, self._candidate_ids, kind="table"))
        log_ratios = logits - normalizers
        log_probabilities = torch.where(is_candidate, log_ratios, functional.logsigmoid(log_ratios))
        return log_probabilities.clamp(min=MIN_LOG_PROBABILITY).numpy()

    def _build_softmax_candidates(self) -> CandidateWords:
        """Return the sentence's candidates. They are not cached, since they are ten times the size of this object."""
        return self._build_candidates(self.model.target_vocabulary.select(self._candidate_ids))

    def _build_candidates(self, words: TargetWords) -> CandidateWords:
        dictionary = self.model.dictionary
        return CandidateWords.from_counts(
            words.embeddings[None],
            torch.from_numpy(dictionary.base_probabilities[words.ids])[None],
            torch.from_numpy(dictionary.get_counts(self._source_ids, words.ids[None])),
            torch.from_numpy(dictionary.count_translations(self._source_ids)),
        )
