"""The context model's scores: phrase-level features for the search, and sentence-level features for rescoring.

Phrase-level features depend on the source sentence but on no other phrase pair. For rescoring, an n-best list is
converted to a prefix tree, so that the network reads each shared prefix once.

In array shapes, S is the number of source positions, including both sentence boundaries. A target token's *affiliation*
is the source position within its phrase that most probably generated it. A *jump* leads from one affiliation to the
next.
"""

from itertools import pairwise
from typing import NamedTuple, override

import numpy as np
import torch

from moses_integration.decoder.nbest_lists import NBestLists
from moses_integration.decoder.source import SourceBatch
from moses_integration.decoder.translation_options import TranslationOptions
from moses_integration.runtime.jit import inline_kernel, kernel, map_in_threads
from moses_integration.runtime.ragged import compute_row_indexes
from moses_integration.text.corpus import Corpus
from treephrase.neural.component import TextScorer
from treephrase.neural.context.model import (
    MIN_LOG_PROBABILITY,
    ContextModel,
    EncodedSource,
    TargetWords,
    inference_context,
)

_PHRASE_SCORE_COUNT = 4
_HYPOTHESIS_SCORE_COUNT = 3
_MAX_JUMPS_PER_BATCH = 4_000_000  # bounds the memory for a very long sentence


class ContextScorer(TextScorer):
    """Scores one text, and caches each sentence's encoder states and phrase-level features.

    Args:
        model: The trained context model.
        source: The text. The network reads its sentences in input order, even if they are pre-ordered.
    """

    def __init__(self, model: ContextModel, source: SourceBatch) -> None:
        self._model = model
        self._source = source
        self._encoded_sources: dict[int, EncodedSource] = {}
        self._option_scores: dict[int, np.ndarray] = {}

    @override
    def score_options(self, options: TranslationOptions) -> np.ndarray:
        sentences, starts = np.unique(options.sentences, return_index=True)
        ranges = zip(sentences.tolist(), pairwise([*starts, len(options)]), strict=True)
        unscored = {sentence: slice(*rows) for sentence, rows in ranges if sentence not in self._option_scores}
        if unscored:
            spans = np.column_stack([options.starts, options.ends])
            with inference_context():
                vocabulary = self._model.embed_target_words(options.targets.words)
                for sentence, rows in unscored.items():
                    encoded = self._encode_sentence(sentence)
                    targets = options.targets.select(options.pair_indices[rows])
                    self._option_scores[sentence] = score_phrase_pairs(encoded, spans[rows], targets, vocabulary)
        return np.vstack([self._option_scores[sentence] for sentence in sentences.tolist()])

    @override
    def score_hypotheses(self, nbest_lists: NBestLists, threads: int) -> np.ndarray:
        def score_list(sentence: int) -> np.ndarray:
            list_start, list_end = nbest_lists.offsets[sentence : sentence + 2]
            scores = []
            with inference_context():
                encoded = self._encode_sentence(sentence)
                batch_size = max(1, _MAX_JUMPS_PER_BATCH // encoded.states.shape[1] ** 2)
                for start in range(list_start, list_end, batch_size):
                    end = min(start + batch_size, list_end)
                    phrases = nbest_lists.spans[nbest_lists.span_offsets[start] : nbest_lists.span_offsets[end]]
                    scores.append(score_nbest_list(encoded, nbest_lists.text[start:end], phrases))
            return np.vstack(scores)

        scores = map_in_threads(score_list, range(len(self._source)), threads)
        return np.vstack([np.empty((0, _HYPOTHESIS_SCORE_COUNT)), *scores])

    def _encode_sentence(self, index: int) -> EncodedSource:
        if index not in self._encoded_sources:
            sentence = self._source.get_source_sentence(index)
            self._encoded_sources[index] = EncodedSource(self._model, sentence.original, sentence.permutation)
        return self._encoded_sources[index]


def score_phrase_pairs(
    encoded: EncodedSource, spans: np.ndarray, targets: Corpus, vocabulary: TargetWords
) -> np.ndarray:
    """Compute the phrase-level features of phrase pairs in one sentence.

    With L(i, t) = log P(target word t | source position i), the features are:

    0. the sum over the target tokens t of the maximum L(i, t) in the span, whose i is the token's affiliation;
    1. the sum over the span's positions i of the maximum L(i, t) among the target tokens and the empty word;
    2. the log probability of each position's fertility, which is its number of affiliated tokens;
    3. the log probability of the jumps within the phrase.

    Args:
        encoded: The source sentence.
        spans: [pairs, (start, end)], each pair's source span in the decoder's token order, counting from 0.
        targets: Each pair's target phrase.
        vocabulary: The embedded ``targets.words``.

    Returns:
        The features, float32 [pairs, 4].
    """
    used_ids, word_indices = np.unique(targets.ids, return_inverse=True)
    lexical_scores = encoded.score_words(vocabulary.select(used_ids))
    shifted_spans = spans.astype(np.int64) + 1  # position 0 is the sentence boundary
    input_positions = encoded.input_positions
    jump_scores = encoded.score_jumps()[np.ix_(input_positions, input_positions)]
    return _compute_phrase_features(
        shifted_spans,
        word_indices,
        targets.offsets,
        lexical_scores[input_positions],
        encoded.get_deletion_scores()[input_positions],
        encoded.score_fertilities()[input_positions],
        jump_scores,
    )


@inline_kernel
def _find_affiliation(lexical_scores: np.ndarray, word_index: int, start: int, end: int) -> int:
    """Return the position in ``start:end`` where the column `word_index` of `lexical_scores` [S, words] is highest."""
    best_position = start
    for position in range(start + 1, end):
        if lexical_scores[position, word_index] > lexical_scores[best_position, word_index]:
            best_position = position
    return best_position


@kernel
def _compute_phrase_features(
    spans: np.ndarray,
    word_indices: np.ndarray,
    offsets: np.ndarray,
    lexical_scores: np.ndarray,
    deletion_scores: np.ndarray,
    fertility_scores: np.ndarray,
    jump_scores: np.ndarray,
) -> np.ndarray:
    """Implement `score_phrase_pairs`. Pair p has the target phrase ``word_indices[offsets[p]:offsets[p + 1]]``."""
    features = np.zeros((len(spans), _PHRASE_SCORE_COUNT), np.float32)
    fertilities = np.zeros(len(lexical_scores), np.int64)
    for pair in range(len(spans)):
        start, end = spans[pair]
        phrase = word_indices[offsets[pair] : offsets[pair + 1]]
        fertilities[start:end] = 0
        previous_position = -1
        for word_index in phrase:
            position = _find_affiliation(lexical_scores, word_index, start, end)
            features[pair, 0] += lexical_scores[position, word_index]
            fertilities[position] += 1
            if previous_position >= 0:
                features[pair, 3] += jump_scores[previous_position, position]
            previous_position = position
        for position in range(start, end):
            best_score = deletion_scores[position]
            for word_index in phrase:
                best_score = max(best_score, lexical_scores[position, word_index])
            features[pair, 1] += best_score
            features[pair, 2] += fertility_scores[position, min(fertilities[position], fertility_scores.shape[1] - 1)]
    return features


class PrefixTree(NamedTuple):
    """A trie of hypotheses, in which a node extends its parent by one affiliated token. Node 0 is the empty prefix.

    Attributes:
        word_indices: [nodes], each node's target word.
        positions: [nodes], the affiliation of that word.
        parents: [nodes], each node's parent.
        level_offsets: The nodes at depth d are ``level_offsets[d]:level_offsets[d + 1]``.
        is_covered: bool [nodes, S], the source positions on the path from the root to each node.
        token_nodes: [tokens], the node of every token of every hypothesis.
        final_nodes: [hypotheses], the node of each complete hypothesis.
    """

    word_indices: np.ndarray
    positions: np.ndarray
    parents: np.ndarray
    level_offsets: np.ndarray
    is_covered: np.ndarray
    token_nodes: np.ndarray
    final_nodes: np.ndarray


@kernel
def build_prefix_tree(
    word_indices: np.ndarray, positions: np.ndarray, offsets: np.ndarray, null_word_index: int, position_count: int
) -> PrefixTree:
    """Merge the common prefixes of hypotheses.

    >>> tree = build_prefix_tree(np.array([7, 8, 7, 9]), np.array([1, 2, 1, 2]), np.array([0, 2, 4]), 0, 4)
    >>> tree.word_indices.tolist(), tree.parents.tolist(), tree.final_nodes.tolist()
    ([0, 7, 8, 9], [0, 0, 1, 1], [2, 3])

    Args:
        word_indices: [tokens], the target words of all hypotheses.
        positions: [tokens], their affiliations.
        offsets: Hypothesis h has the tokens ``offsets[h]:offsets[h + 1]``.
        null_word_index: The word of the root, whose position is 0.
        position_count: S.

    Returns:
        The tree, with its nodes in breadth-first order.
    """
    lengths = offsets[1:] - offsets[:-1]
    node_words, node_positions, parents = np.zeros((3, len(word_indices) + 1), np.int64)
    node_words[0] = null_word_index
    last_child, previous_sibling = np.zeros((2, len(word_indices) + 1), np.int64)  # linked lists, terminated by 0
    level_offsets = np.zeros(lengths.max() + 2, np.int64)
    token_nodes = np.empty(len(word_indices), np.int64)
    final_nodes = np.zeros(len(lengths), np.int64)
    node_count = level_offsets[1] = 1
    for depth in range(lengths.max()):
        for hypothesis in np.flatnonzero(lengths > depth):
            token = offsets[hypothesis] + depth
            parent = final_nodes[hypothesis]
            node = last_child[parent]
            while node and (node_words[node] != word_indices[token] or node_positions[node] != positions[token]):
                node = previous_sibling[node]
            if not node:
                node = node_count
                node_count += 1
                node_words[node] = word_indices[token]
                node_positions[node] = positions[token]
                parents[node] = parent
                previous_sibling[node] = last_child[parent]
                last_child[parent] = node
            token_nodes[token] = final_nodes[hypothesis] = node
        level_offsets[depth + 2] = node_count

    is_covered = np.zeros((node_count, position_count), np.bool_)
    for node in range(node_count):
        for position in range(position_count):
            is_covered[node, position] = is_covered[parents[node], position] or position == node_positions[node]
    return PrefixTree(
        node_words[:node_count],
        node_positions[:node_count],
        parents[:node_count],
        level_offsets,
        is_covered,
        token_nodes,
        final_nodes,
    )


def score_nbest_list(encoded: EncodedSource, hypotheses: Corpus, phrases: np.ndarray) -> np.ndarray:
    """Compute the rescoring features of hypotheses of one sentence.

    Args:
        encoded: The source sentence.
        hypotheses: The target tokens of each hypothesis.
        phrases: [phrases, (source start, source end, target length)], the phrases of all hypotheses in target order.

    Returns:
        Log probabilities [hypotheses, 3]: of the jumps under the order head, of the jumps under the joint head, and of
        the tokens under the joint head.
    """
    used_ids, word_indices = np.unique(hypotheses.ids, return_inverse=True)
    words = encoded.model.embed_target_words([*(hypotheses.words[word_id] for word_id in used_ids.tolist()), ""])
    lexical_scores = encoded.score_words(words)[encoded.input_positions]
    positions = encoded.input_positions[_find_affiliations(phrases.astype(np.int64), word_indices, lexical_scores)]
    position_count = encoded.states.shape[1]
    tree = build_prefix_tree(word_indices, positions, hypotheses.offsets, len(used_ids), position_count)
    joint_jump_scores, joint_word_scores = _score_prefix_tree(encoded, tree, words)

    def sum_node_scores(node_scores: np.ndarray) -> np.ndarray:
        """Sum `node_scores` [nodes] over the tokens of each hypothesis."""
        return np.bincount(compute_row_indexes(hypotheses.offsets), node_scores[tree.token_nodes], len(hypotheses))

    def sum_jump_scores(jump_scores: np.ndarray) -> np.ndarray:
        """Sum `jump_scores` [nodes, S] over the jumps of each hypothesis, including that to the sentence end."""
        final_jump_scores = jump_scores[tree.final_nodes, position_count - 1]
        return sum_node_scores(jump_scores[tree.parents, tree.positions]) + final_jump_scores

    return np.column_stack(
        [
            sum_jump_scores(encoded.score_jumps()[tree.positions]),
            sum_jump_scores(joint_jump_scores),
            sum_node_scores(joint_word_scores),
        ]
    )


def _score_prefix_tree(encoded: EncodedSource, tree: PrefixTree, words: TargetWords) -> tuple[np.ndarray, np.ndarray]:
    """Return the joint head's log probabilities of the jumps from each node [nodes, S], and of its word [nodes]."""
    head = encoded.model.network.joint
    states = encoded.states
    word_indices, positions, parents, is_covered = map(
        torch.from_numpy, (tree.word_indices, tree.positions, tree.parents, tree.is_covered)
    )
    history = head.encode_prefix_tree(
        states, words.embeddings, word_indices, positions, parents, tree.level_offsets.tolist()
    )
    jump_scores = head.pointer(history[None], states, positions[None], is_covered[None])[0].clamp(
        min=MIN_LOG_PROBABILITY
    )

    # Nodes with the same parent and position differ only in their word, so they share one softmax.
    softmax_keys, softmax_by_node = np.unique(tree.parents * states.shape[1] + tree.positions, return_inverse=True)
    softmax_parents, softmax_positions = map(torch.from_numpy, np.divmod(softmax_keys, states.shape[1]))
    word_states = head.compute_word_states(history[None, softmax_parents], states, softmax_positions[None])
    word_scores = encoded.predict_words(head.words, word_states, softmax_positions[None], words)
    return jump_scores.numpy(), word_scores[softmax_by_node, tree.word_indices]


@kernel
def _find_affiliations(phrases: np.ndarray, word_indices: np.ndarray, lexical_scores: np.ndarray) -> np.ndarray:
    """Return the affiliation of each target token of `phrases`, as a row of `lexical_scores` [S, words]."""
    positions = np.empty(len(word_indices), np.int64)
    token = 0
    for start, end, target_length in phrases:
        for _ in range(target_length):
            positions[token] = _find_affiliation(lexical_scores, word_indices[token], start + 1, end + 1)
            token += 1
    return positions
