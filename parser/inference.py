"""Parsing tokenised text: batching by length, beam search on several threads, and reranking."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from parser.beam_search import SearchResult, is_valid_hypothesis, run_beam_search
from parser.common.devices import disable_tf32, use_torch_threads
from parser.config import MAX_BEAM
from parser.modules.batching import IndexedText, SimpleIndexedText, get_sentence, split_into_batches
from parser.network import EncodedText, ParserNetwork
from parser.reranker import Reranker
from parser.trees.bracket_writer import BracketStrings, Constituents, write_trees
from parser.trees.tree import Tree

_BATCH_WORDS = {"cpu": 8_000, "cuda": 200_000}
_PRETRAINED_BATCH_DIVISOR = 4
_MAX_GPU_THREADS = 2  # one formats trees while the other feeds the device; more would only wait for the GIL
_EMPTY_TREE = Tree([], [], [])


class _ParsedBatch(NamedTuple):
    """The best tree of each sentence of a batch. `tags` is [sentences, max length]."""

    sentence_indices: np.ndarray
    lengths: np.ndarray
    constituents: Constituents
    tags: np.ndarray


@dataclass(frozen=True)
class NeuralParser:
    """One network or an ensemble, with its search settings.

    Attributes:
        networks: The networks, which must have the same decoder, language, tags and labels.
        beam: The beam width, or None for that of the first network.
        length_control: Whether to mask the actions that lead to no tree, or None for the first network's setting.
        reranker: A model that rescores the trees of the beam.
        rerank_weight: The interpolation weight of the reranker's log probability. The networks have the remainder.

    Raises:
        ValueError: The networks are incompatible, or a setting is out of range.
    """

    networks: Sequence[ParserNetwork]
    beam: int | None = None
    length_control: bool | None = None
    reranker: Reranker | None = None
    rerank_weight: float = 1.0

    def __post_init__(self) -> None:
        if any(_get_output_space(network) != _get_output_space(self.networks[0]) for network in self.networks):
            raise ValueError("the parsers of an ensemble must be trained with one preset on the same treebanks")
        if not 1 <= self.beam_width <= MAX_BEAM:
            raise ValueError(f"`beam` must be between 1 and {MAX_BEAM}, got {self.beam_width}")
        if self.reranker and self.beam_width == 1:
            raise ValueError("`reranker` requires a `beam` above 1, such as 20, got 1")
        if not 0 <= self.rerank_weight <= 1:
            raise ValueError(f"`rerank_weight` must be between 0 and 1, got {self.rerank_weight}")

    @property
    def language(self) -> str:
        """The language whose tokenisation the parser was trained on."""
        return self.networks[0].language

    @property
    def device(self) -> torch.device:
        """The device of the networks."""
        return self.networks[0].device

    @property
    def tags(self) -> Sequence[str]:
        """The POS tag set."""
        return self.networks[0].vocabulary.tags

    @property
    def is_dependency_parser(self) -> bool:
        """Whether the trees encode dependencies."""
        return self.networks[0].architecture.dependencies

    @property
    def beam_width(self) -> int:
        """The effective beam width."""
        return self.networks[0].architecture.beam if self.beam is None else self.beam

    def parse(self, sentences: Sequence[Sequence[str]], threads: int = 1) -> list[Tree]:
        """Parse tokenised sentences.

        Args:
            sentences: The tokens of each sentence.
            threads: The number of batches that run concurrently.

        Returns:
            One tree for each sentence, over exactly its tokens.

        Raises:
            MemoryError: A single sentence does not fit in the device's memory.
        """

        def build_trees(batch: _ParsedBatch) -> list[Tree]:
            return [
                self._build_tree(sentences[sentence_index], batch.tags[k], batch.constituents, k)
                for k, sentence_index in enumerate(batch.sentence_indices)
            ]

        text = SimpleIndexedText.from_sentences(sentences)
        return self._parse_in_batches(text, self.encode_words(text), threads, build_trees, _EMPTY_TREE)

    def encode_words(self, text: IndexedText) -> list[np.ndarray]:
        """Return each network's feature IDs for the vocabulary of `text`. This can run while the device parses."""
        return [network.encode_words(text.words) for network in self.networks]

    def parse_to_lines(self, text: IndexedText, threads: int = 1, features: Sequence[np.ndarray] = ()) -> bytes:
        """Parse to bracketed text, which is much faster than formatting the result of `parse`.

        Args:
            text: The tokenised sentences.
            threads: The number of batches that run concurrently.
            features: The result of `encode_words`, if the caller has it.

        Returns:
            One UTF-8 line for each sentence.

        Raises:
            MemoryError: A single sentence does not fit in the device's memory.
        """
        network = self.networks[0]
        strings = BracketStrings.from_vocabularies(text.words, network.vocabulary.tags, network.decoder.chains)

        def format_trees(batch: _ParsedBatch) -> list[bytes]:
            token_indices = text.offsets[batch.sentence_indices, None] + np.arange(batch.tags.shape[1])
            word_ids = text.ids.take(token_indices, mode="clip")
            lines = write_trees(batch.constituents, word_ids, batch.tags, batch.lengths, strings)
            return lines.tobytes().split(b"\n")[:-1]

        trees = self._parse_in_batches(
            text, features or self.encode_words(text), threads, format_trees, str(_EMPTY_TREE).encode()
        )
        return b"\n".join([*trees, b""])

    def _parse_in_batches[Result](
        self,
        text: IndexedText,
        features: Sequence[np.ndarray],
        threads: int,
        convert_batch: Callable[[_ParsedBatch], list[Result]],
        empty_result: Result,
    ) -> list[Result]:
        """Return the result of `convert_batch` for each sentence of `text`, or `empty_result` for an empty one."""
        architecture = self.networks[0].architecture
        length_control = architecture.length_control if self.length_control is None else self.length_control
        encoded_texts = [
            EncodedText(network.eval(), text, word_features)
            for network, word_features in zip(self.networks, features, strict=True)
        ]
        lengths = np.diff(text.offsets)
        order = np.argsort(lengths, kind="stable")[np.count_nonzero(lengths == 0) :]
        divisor = max(self.beam_width // 2, _PRETRAINED_BATCH_DIVISOR if architecture.encoder else 1)
        batches = split_into_batches(
            order.tolist(), lengths.tolist(), _BATCH_WORDS[self.device.type] // divisor, len(order)
        )
        max_batch_size = len(order)  # reduced whenever the device runs out of memory

        def parse_batch(indices: np.ndarray) -> list[Result]:
            nonlocal max_batch_size
            half_size = (len(indices) + 1) // 2
            if len(indices) <= max_batch_size:
                try:
                    hypotheses = run_beam_search(
                        self.networks,
                        [encoded_text.build_batch(indices) for encoded_text in encoded_texts],
                        self.beam_width,
                        length_control,
                    )
                    return convert_batch(self._select_trees(hypotheses, text, indices, lengths[indices]))
                except torch.OutOfMemoryError:
                    if len(indices) == 1:
                        raise MemoryError from None
                    max_batch_size = half_size
            return parse_batch(indices[:half_size]) + parse_batch(indices[half_size:])

        results = [empty_result] * len(lengths)
        if self.device.type == "cuda":
            threads = min(threads, _MAX_GPU_THREADS)
        with disable_tf32(self.device), _open_thread_pool(threads, self.device) as pool:
            for batch, batch_results in zip(batches, pool.map(parse_batch, map(np.array, batches)), strict=True):
                for sentence_index, result in zip(batch, batch_results, strict=True):
                    results[sentence_index] = result
        return results

    def _select_trees(
        self, hypotheses: SearchResult, text: IndexedText, sentence_indices: np.ndarray, lengths: np.ndarray
    ) -> _ParsedBatch:
        """Select the best of each sentence's `hypotheses`, after reranking if there is a reranker."""
        decoder = self.networks[0].decoder
        actions, word_labels, scores, tags = (tensor.contiguous().numpy(force=True) for tensor in hypotheses)
        best_ranks = np.zeros(len(sentence_indices), np.int64)
        if self.reranker:
            for k, sentence_index in enumerate(sentence_indices):
                n_trees = max(1, sum(map(is_valid_hypothesis, scores[k])))
                constituents = decoder.build_constituents(actions[k], word_labels[k], lengths[k].repeat(n_trees))
                words = get_sentence(text, sentence_index)
                trees = [self._build_tree(words, tags[k], constituents, rank) for rank in range(n_trees)]
                reranker_scores = np.array(self.reranker.score_trees(trees))
                best_ranks[k] = np.argmax(
                    self.rerank_weight * reranker_scores + (1 - self.rerank_weight) * scores[k, :n_trees]
                )
        selected = np.arange(len(sentence_indices)), best_ranks
        best_constituents = decoder.build_constituents(actions[selected], word_labels[selected], lengths)
        return _ParsedBatch(sentence_indices, lengths, best_constituents, tags)

    def _build_tree(
        self, words: Sequence[str], tag_ids: np.ndarray, constituents: Constituents, tree_index: int
    ) -> Tree:
        network = self.networks[0]
        tags = [network.vocabulary.tags[tag_id] for tag_id in tag_ids[: len(words)].tolist()]
        return Tree(words, tags, constituents.get_spans(tree_index, len(words), network.decoder.chains))


def _get_output_space(network: ParserNetwork) -> object:
    """Return the properties of `network` that must be equal within an ensemble."""
    vocabulary = network.vocabulary
    return type(network.decoder), network.language, vocabulary.tags, vocabulary.node_labels, vocabulary.word_labels


@contextmanager
def _open_thread_pool(threads: int, device: torch.device) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool whose threads each parse whole batches.

    A decoder step is too small for intra-op parallelism, and this way the trees do not depend on `threads`.
    """
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def initialize_thread() -> None:
        torch.set_num_threads(1)
        if stream is not None:  # on another stream, a batch could be read before the caller's kernels have written it
            torch.cuda.set_stream(stream)

    with use_torch_threads(1):
        pool = ThreadPoolExecutor(threads, initializer=initialize_thread)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
