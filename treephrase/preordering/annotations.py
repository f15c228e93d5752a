"""Source annotation: a token is labelled with the translation that its context predicts, as in ``the§las``.

A word's default (most frequent) translation is not annotated. The training text is annotated by models that were not
trained on the sentence in question (jackknifing), so that the phrase table learns how reliable an annotation is.

>>> text = Corpus.from_sentences([["the", "vote"]] * 150 + [["the", "laws"]] * 100)
>>> target = Corpus.from_sentences([["el", "voto"]] * 150 + [["las", "leyes"]] * 100)
>>> alignment = WordAlignment.from_points(np.arange(250).repeat(2), np.array([(0, 0), (1, 1)] * 250), 250)
>>> annotator, annotated = train_annotator(PreorderingInput.from_corpus(text, None), np.arange(500), target, alignment)
>>> annotator.translations, annotated.get_sentence(0), annotated.get_sentence(249)
({'the': ['el', 'las']}, ['the', 'vote'], ['the§las', 'laws'])

The classifier's features describe a token's neighbors after pre-ordering, and its ancestors in the parse tree. A token
has four variables: ``word``, ``ending`` (its suffix), ``tag``, and ``usual`` (the suffix of its default translation).
In a feature template, ``word-1`` is the previous word in the new order. ``left1`` is the nearest left sibling of the
token or of an ancestor, and ``left2`` the nearest above that. A sibling has the variables of its head word. The
template strings are hashed to index stored weights, so they must not change.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.runtime.log_linear import (
    NO_LABEL,
    ExampleBatch,
    LogLinearTrainer,
    hash_contexts,
    hash_names,
    score_candidates,
)
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes, take_rows
from moses_integration.text.corpus import Corpus, WordIds
from treephrase.preordering.local_trees import (
    NO_INDEX,
    LocalTrees,
    PreorderingInput,
    append_sentinel,
    get_neighbor_indices,
)

ANNOTATION_SEPARATOR = "§"
"""Separates a token from its annotation."""

_MIN_WORD_FREQUENCY = 200  # of a word that is annotated
_MIN_TRANSLATION_PROBABILITY = 0.03  # of a candidate translation
_MAX_CANDIDATES = 8
_MIN_ONE_TO_ONE_COUNT = 3  # of a word pair, to be sure that the phrase table has an entry for an annotated token
_BLOCKED_PENALTY = 1_000  # exceeds any classifier score
_SUFFIX_LENGTH = 2
_FEATURES_PER_TOKEN = 8  # an estimate of the number of distinct features, which sizes the hash table
_FOLD_COUNT = 6

# The two attributes of a candidate that a template can be conjoined with.
_TRANSLATION_COLUMN = 0  # the source word with its whole translation
_SUFFIX_COLUMN = 1  # the suffix of that translation

type _Variables = dict[str, np.ndarray]


class _TemplateSet(NamedTuple):
    """Feature templates, grouped by the candidate attribute that they are conjoined with."""

    with_translation: list[str]
    with_suffix: list[str]


_LEFT_SIBLINGS = ("left1", "left2", "left3")
_RIGHT_SIBLINGS = ("right1",)
_SIBLINGS = _LEFT_SIBLINGS + _RIGHT_SIBLINGS
_BASE_TEMPLATES = _TemplateSet(
    ["", "word-2", "word-1", "word+1", "word+2", "ending-1", "ending+1", "usual-1", "usual+1"],
    ["tag word-1", "tag word+1", "tag usual-2", "tag usual-1", "tag usual+1"],
)
_UNPARSED_TEMPLATES = _TemplateSet(
    ["usual+2", "word-2 word-1", "word-1 word+1", "word+1 word+2"],
    ["word-2", "word+2", "usual+2"],
)
_TREE_TEMPLATES = _TemplateSet(
    [
        *("tag", "tag-1", "tag+1", "tag-1 tag tag+1", "parent grandparent", "head"),
        *(f"{sibling}_parent {sibling}_label {sibling}_tag" for sibling in _SIBLINGS),
        *(f"{sibling}_word" for sibling in _SIBLINGS),
        "left1_parent left1_label left1_swapped",
    ],
    [
        *("tag", "tag head_usual"),
        *(f"tag {sibling}_label {sibling}_{name}" for sibling in _SIBLINGS for name in ("tag", "usual", "word")),
    ],
)


def _extract_contexts(
    source: PreorderingInput, new_positions: np.ndarray, default_suffix_hashes: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Instantiate the feature templates for some tokens.

    Args:
        source: The text.
        new_positions: int64 [tokens], the position of each token after pre-ordering.
        default_suffix_hashes: [vocabulary], the hashed suffix of each word's default translation.
        positions: The positions of the tokens to classify, before pre-ordering.

    Returns:
        The first two fields of an `ExampleBatch`: the hashed contexts, and each template's attribute column.
    """
    ids = source.text.ids
    token_variables = {
        "word": append_sentinel(source.word_hashes[ids]),
        "ending": append_sentinel(source.suffix_hashes[ids]),
        "usual": append_sentinel(default_suffix_hashes[ids]),
        "tag": append_sentinel(source.tags),
    }
    variables = {name: values[positions] for name, values in token_variables.items()}
    old_positions = np.append(np.argsort(new_positions), NO_INDEX)
    sentence_indices = compute_row_indexes(source.text.offsets)
    for offset in (-2, -1, +1, +2):
        neighbors = old_positions[get_neighbor_indices(sentence_indices, new_positions[positions], offset)]
        variables |= {f"{name}{offset:+}": values[neighbors] for name, values in token_variables.items()}
    if source.has_trees:
        variables |= _extract_tree_variables(source.build_local_trees(), new_positions, token_variables, positions)

    extra_templates = _TREE_TEMPLATES if source.has_trees else _UNPARSED_TEMPLATES
    with_translation = _BASE_TEMPLATES.with_translation + extra_templates.with_translation
    with_suffix = _BASE_TEMPLATES.with_suffix + extra_templates.with_suffix
    attribute_columns = np.repeat([_TRANSLATION_COLUMN, _SUFFIX_COLUMN], [len(with_translation), len(with_suffix)])
    return hash_contexts(with_translation + with_suffix, variables), attribute_columns


def _extract_tree_variables(
    trees: LocalTrees, new_positions: np.ndarray, token_variables: _Variables, positions: np.ndarray
) -> _Variables:
    """Return the variables of the ancestors of the tokens at `positions`, and of the ancestors' siblings."""
    leaf_rows = trees.leaf_rows[positions]
    parent_rows = trees.parent_row[leaf_rows]
    variables = {
        "parent": trees.parent_label[leaf_rows],
        "grandparent": trees.parent_label[parent_rows],
        "head": token_variables["word"][trees.head[parent_rows]],
        "head_usual": token_variables["usual"][trees.head[parent_rows]],
    }
    left_siblings, right_siblings = _find_adjacent_siblings(trees, new_positions)
    for prefixes, sibling_by_row in ((_LEFT_SIBLINGS, left_siblings), (_RIGHT_SIBLINGS, right_siblings)):
        rows = leaf_rows
        for prefix in prefixes:
            rows = _find_ancestors_with_sibling(rows, trees.parent_row, sibling_by_row)
            siblings = sibling_by_row[rows]
            variables[f"{prefix}_parent"] = trees.parent_label[rows]
            variables[f"{prefix}_label"] = trees.label[siblings]
            variables[f"{prefix}_swapped"] = siblings > rows
            variables |= {
                f"{prefix}_{name}": token_variables[name][trees.head[siblings]] for name in ("word", "tag", "usual")
            }
            rows = trees.parent_row[rows]
    return variables


def _find_adjacent_siblings(trees: LocalTrees, new_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of each child's left and right sibling after pre-ordering: int64 [children + 1] each."""
    tree_indices = compute_row_indexes(trees.offsets)
    order = np.argsort(tree_indices * len(new_positions) + new_positions[trees.start[:-1]])  # by tree, then by position
    non_final_indices = np.flatnonzero(np.diff(tree_indices) == 0)
    left_rows = order[non_final_indices]
    right_rows = order[non_final_indices + 1]
    left_siblings, right_siblings = np.full((2, len(trees.start)), NO_INDEX)
    left_siblings[right_rows] = left_rows
    right_siblings[left_rows] = right_rows
    return left_siblings, right_siblings


def _find_ancestors_with_sibling(rows: np.ndarray, parent_rows: np.ndarray, sibling_by_row: np.ndarray) -> np.ndarray:
    """Return the lowest node at or above each of `rows` that has a sibling in `sibling_by_row`, or `NO_INDEX`."""
    rows = rows.copy()
    pending = np.arange(len(rows))
    while len(pending):
        pending = pending[(rows[pending] != NO_INDEX) & (sibling_by_row[rows[pending]] == NO_INDEX)]
        rows[pending] = parent_rows[rows[pending]]
    return rows


@dataclass(frozen=True)
class SourceAnnotator:
    """A classifier that predicts the translation of frequent ambiguous source words.

    Attributes:
        translations: The candidate translations of each such word, the default first. The empty string means unaligned.
        default_suffixes: The suffix of each source word's default translation, which indicates gender and number.
        blocked_tokens: The tokens, with any annotation, that are avoided because the training text rarely aligns them
            one-to-one, so that a phrase table may lack them.
        weights: The classifier's weights, indexed by feature hash.
    """

    translations: Mapping[str, Sequence[str]]
    default_suffixes: Mapping[str, str]
    blocked_tokens: Sequence[str] = ()
    weights: np.ndarray = field(default_factory=lambda: np.zeros(1, np.float32))

    def annotate(self, source: PreorderingInput, new_positions: np.ndarray) -> Corpus:
        """Annotate a text.

        Args:
            source: The text with its trees.
            new_positions: The text's `SourcePermutation.positions`.

        Returns:
            The annotated tokens, in their order before pre-ordering.
        """
        return _TextCandidates(self, source, new_positions).select_best(
            lambda examples: score_candidates(self.weights, examples)
        )


class _PointPositions(NamedTuple):
    """The corpus positions of the two tokens of each alignment point: int64 [points] each."""

    source: np.ndarray
    target: np.ndarray


class _AmbiguousTokens(NamedTuple):
    """The tokens of a shard that have candidate translations.

    Attributes:
        positions: Their corpus positions.
        candidate_ids: For each candidate row of `examples`, its index into `_TextCandidates.word_pairs`.
        examples: One classification example for each token.
    """

    positions: np.ndarray
    candidate_ids: np.ndarray
    examples: ExampleBatch


def train_annotator(
    source: PreorderingInput, new_positions: np.ndarray, target: Corpus, alignment: WordAlignment
) -> tuple[SourceAnnotator, Corpus]:
    """Train an annotator on a word-aligned corpus.

    Args:
        source: The source side with its trees, before pre-ordering.
        new_positions: Its `SourcePermutation.positions`.
        target: The target side.
        alignment: The word alignment of `source` and `target`.

    Returns:
        The annotator, and the source side with jackknifed annotations, in its order before pre-ordering.
    """
    points = _PointPositions(*alignment.get_corpus_positions(source.text, target))
    target_words = [*target.words, ""]
    translation_ids = _find_token_translations(source.text, target, points)
    annotator = _collect_candidates(source.text, translation_ids, target_words)
    candidates = _TextCandidates(annotator, source, new_positions)
    target_ids = {word: word_id for word_id, word in enumerate(target_words)}
    candidate_target_ids = np.array([target_ids[translation] for _, translation in candidates.word_pairs], int)

    def build_labeled_examples(shard: slice) -> tuple[ExampleBatch, np.ndarray]:
        positions, candidate_ids, examples = candidates.build_examples(shard)
        example_by_row = compute_row_indexes(examples.offsets)
        correct_rows = np.flatnonzero(candidate_target_ids[candidate_ids] == translation_ids[positions][example_by_row])
        labeled_examples = example_by_row[correct_rows]
        labels = np.full(len(positions), NO_LABEL)
        labels[labeled_examples] = correct_rows - examples.offsets[labeled_examples]
        return examples, labels

    trainer = LogLinearTrainer(
        build_labeled_examples, source.shards, _FEATURES_PER_TOKEN * source.token_count, _FOLD_COUNT
    )
    annotated = candidates.select_best(trainer.score_held_out)
    blocked_tokens = sorted(set(candidates.annotated_tokens) - _find_one_to_one_words(annotated, target, points))
    return replace(annotator, blocked_tokens=blocked_tokens, weights=trainer.weights), annotated


def _encode_pairs(source_ids: np.ndarray, target_ids: np.ndarray, target_vocabulary_size: int) -> np.ndarray:
    """Return one int64 key for each pair of word ids, which `divmod` by `target_vocabulary_size` decodes."""
    return source_ids.astype(np.int64) * target_vocabulary_size + target_ids


def _find_token_translations(source: Corpus, target: Corpus, points: _PointPositions) -> np.ndarray:
    """Return the target word id of each source token's translation: int32 [tokens].

    An unaligned token gets the size of the target vocabulary. Among several aligned words, the one with the highest
    count(source word, target word)² / count(target word) is chosen.
    """
    target_ids = target.ids[points.target]
    keys = _encode_pairs(source.ids[points.source], target_ids, len(target.words))
    distinct_keys, counts = np.unique(keys, return_counts=True)
    association_scores = counts**2 / np.bincount(target.ids)[distinct_keys % len(target.words)]
    ascending_order = np.argsort(association_scores[np.searchsorted(distinct_keys, keys)], kind="stable")
    translation_ids = np.full(len(source.ids), len(target.words), np.int32)
    translation_ids[points.source[ascending_order]] = target_ids[ascending_order]  # the last write to an index wins
    return translation_ids


def _collect_candidates(source: Corpus, translation_ids: np.ndarray, target_words: Sequence[str]) -> SourceAnnotator:
    """Return an untrained annotator that has only `translations` and `default_suffixes`."""
    keys, counts = np.unique(_encode_pairs(source.ids, translation_ids, len(target_words)), return_counts=True)
    source_ids, target_ids = divmod(keys, len(target_words))
    pairs = zip(counts.tolist(), source_ids.tolist(), target_ids.tolist(), strict=True)
    pairs_by_count = sorted(pairs, key=lambda pair: (-pair[0], target_words[pair[2]]))
    frequencies = np.bincount(source.ids).tolist()
    translations: dict[str, list[str]] = {}
    default_suffixes: dict[str, str] = {}
    for count, source_id, target_id in pairs_by_count:
        word = source.words[source_id]
        translation = target_words[target_id]
        default_suffixes.setdefault(word, translation[-_SUFFIX_LENGTH:])
        if (
            frequencies[source_id] >= _MIN_WORD_FREQUENCY
            and count > _MIN_TRANSLATION_PROBABILITY * frequencies[source_id]
        ):
            translations.setdefault(word, []).append(translation)
    return SourceAnnotator(
        {word: candidates[:_MAX_CANDIDATES] for word, candidates in translations.items() if len(candidates) > 1},
        default_suffixes,
    )


def _find_one_to_one_words(source: Corpus, target: Corpus, points: _PointPositions) -> set[str]:
    """Return the source words that are aligned one-to-one with some target word `_MIN_ONE_TO_ONE_COUNT` times."""
    is_one_to_one = (np.bincount(points.source)[points.source] == 1) & (np.bincount(points.target)[points.target] == 1)
    keys = _encode_pairs(
        source.ids[points.source[is_one_to_one]], target.ids[points.target[is_one_to_one]], len(target.words)
    )
    distinct_keys, counts = np.unique(keys, return_counts=True)
    source_ids = distinct_keys[counts >= _MIN_ONE_TO_ONE_COUNT] // len(target.words)
    return {source.words[source_id] for source_id in source_ids.tolist()}


class _TextCandidates:
    """The candidate annotations of one text. Their examples are built one shard at a time.

    Attributes:
        word_pairs: The (source word, translation) of each candidate, grouped by the word ids of the text.
        annotated_tokens: The output token of each candidate.
    """

    def __init__(self, annotator: SourceAnnotator, source: PreorderingInput, new_positions: np.ndarray) -> None:
        self._source = source
        self._new_positions = new_positions
        translations_by_word = {word: annotator.translations.get(word, ()) for word in source.text.words}
        self._candidate_offsets = compute_offsets(list(map(len, translations_by_word.values())))
        self.word_pairs = [
            (word, translation) for word, translations in translations_by_word.items() for translation in translations
        ]
        self.annotated_tokens = [
            word if translation == translations_by_word[word][0] else word + ANNOTATION_SEPARATOR + translation
            for word, translation in self.word_pairs
        ]
        self._candidate_attributes = np.empty((len(self.word_pairs), 2), np.uint32)
        self._candidate_attributes[:, _TRANSLATION_COLUMN] = hash_names(map(" ".join, self.word_pairs))
        self._candidate_attributes[:, _SUFFIX_COLUMN] = hash_names(
            translation[-_SUFFIX_LENGTH:] for _, translation in self.word_pairs
        )
        blocked_tokens = set(annotator.blocked_tokens)
        self._penalties = _BLOCKED_PENALTY * np.array(
            [token in blocked_tokens for token in self.annotated_tokens], np.float32
        )
        self._default_suffix_hashes = hash_names(
            annotator.default_suffixes.get(word, word[-_SUFFIX_LENGTH:]) for word in source.text.words
        )

    def build_examples(self, shard: slice) -> _AmbiguousTokens:
        """Return the classification examples of the sentences `shard`."""
        shard_source = self._source[shard]
        ids = shard_source.text.ids
        shard_start = self._source.text.offsets[shard.start]
        positions = np.flatnonzero(self._candidate_offsets[ids + 1] > self._candidate_offsets[ids])
        candidate_ids, offsets = take_rows(np.arange(len(self.word_pairs)), self._candidate_offsets, ids[positions])
        new_positions = self._new_positions[shard_start : shard_start + shard_source.token_count] - shard_start
        contexts, attribute_columns = _extract_contexts(
            shard_source, new_positions, self._default_suffix_hashes, positions
        )
        sentence_indices = shard.start + compute_row_indexes(shard_source.text.offsets)[positions]
        examples = ExampleBatch(
            contexts, attribute_columns, self._candidate_attributes[candidate_ids], offsets, sentence_indices
        )
        return _AmbiguousTokens(shard_start + positions, candidate_ids, examples)

    def select_best(self, score_examples: Callable[[ExampleBatch], np.ndarray]) -> Corpus:
        """Return the text with each ambiguous token replaced by its best candidate under `score_examples`."""
        text = self._source.text
        vocabulary = WordIds()
        ids = vocabulary.encode(text.words)[text.ids]
        annotated_ids = vocabulary.encode(self.annotated_tokens)
        for shard in self._source.shards:
            positions, candidate_ids, examples = self.build_examples(shard)
            costs = self._penalties[candidate_ids] - score_examples(examples)
            row_order = np.lexsort((costs, compute_row_indexes(examples.offsets)))  # by example, then by cost
            ids[positions] = annotated_ids[candidate_ids[row_order[examples.offsets[:-1]]]]
        return Corpus(list(vocabulary), ids, text.offsets).prune_vocabulary()
