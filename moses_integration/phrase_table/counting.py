"""Counting the phrase pair instances of any number of phrase sources, giving distinct pairs in table order.

>>> from moses_integration.phrase_table.extraction import extract_phrases
>>> source, target = Corpus.from_sentences([["the"], ["the"], ["the"]]), Corpus.from_sentences([["la"], ["el"], ["la"]])
>>> alignment = WordAlignment.from_points(np.arange(3), np.zeros((3, 2), np.int64), 3)
>>> corpus = JointCorpus([AlignedText.from_alignment(source, target, alignment)])
>>> instances = extract_phrases(source, target, alignment, max_length=7)
>>> counts = PairCounts(corpus, instances, np.zeros(len(instances), PROVENANCE_DTYPE))
>>> pairs, _ = counts.build_pairs(np.arange(len(counts)), [])
>>> pairs.target.to_strings(), pairs.counts[:, 0].tolist()  # c(e), c(f), c(f,e)
(['el', 'la'], [[1.0, 3.0, 1.0], [2.0, 3.0, 2.0]])

*Table order* is the bytewise order of whole lines. Phrases are ranked in that order without sorting strings: it is the
order of word sequences in which a word compares as its text and a space, and the end of a phrase as the word ``|||``.
So a phrase may sort after a longer one that it is a prefix of:

>>> ids, word_ranks = np.array([0, 1], np.int32), rank_words(StringArray.from_strings(["the", "vote"]))
>>> starts, lengths = np.array([0, 0, 1]), np.array([1, 2, 1], np.int16)  # the; the vote; vote
>>> rank_phrases(ids, word_ranks, starts, lengths).tolist()
[1, 0, 2]
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from moses_integration.alignment.lexicon import Lexicon
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.config.reordering_types import N_NEIGHBORS, N_ORIENTATIONS, ReorderingType
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.phrase_table.phrase_alignment import (
    AlignmentIndex,
    Bitext,
    compute_lexical_weights,
    extract_internal_alignments,
    select_frequent_alignments,
)
from moses_integration.phrase_table.phrase_pairs import PhrasePairs
from moses_integration.phrase_table.reordering import OrientationCounts, compute_orientations
from moses_integration.runtime.hashing import hash_spans
from moses_integration.runtime.jit import kernel
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes, take_rows
from moses_integration.runtime.string_array import StringArray
from moses_integration.text.corpus import Corpus

PROVENANCE_DTYPE = np.int16

_KEY_BITS = 63
_END_OF_PHRASE = -1  # its index in the result of `rank_words`


def rank_words(vocabulary: StringArray) -> np.ndarray:
    """Return the rank in table order of each word of `vocabulary`, followed by the rank of the end of a phrase."""
    words = [f"{word} " for word in (*vocabulary.to_strings(), "|||")]
    return np.argsort(sorted(range(len(words)), key=words.__getitem__))


def rank_phrases(ids: np.ndarray, word_ranks: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Rank phrases in table order.

    Each round sorts the phrases that are still tied, by their rank so far and as many more words as fit in a key.

    Args:
        ids: The word ids of a corpus.
        word_ranks: The result of `rank_words` for its vocabulary.
        starts: The offset of each phrase in `ids`.
        lengths: The number of words in each phrase.

    Returns:
        The number of phrases that sort before each, int64 [phrases]. Equal phrases have equal ranks.
    """
    ranks = np.zeros(len(starts), np.int64)
    tied = np.arange(len(starts))
    word_bits = len(word_ranks).bit_length()
    depth = 0  # the number of leading words that have been compared
    while len(tied):
        rank_bits = len(starts).bit_length() if depth else 0
        n_words = (_KEY_BITS - rank_bits) // word_bits
        keys = extend_sort_keys(ids, word_ranks, starts[tied], lengths[tied], ranks[tied], depth, n_words, word_bits)
        order = np.argsort(keys)
        depth += n_words
        tied = _refine_ranks(keys[order], tied[order], ranks, lengths, depth)
    return ranks


@kernel
def extend_sort_keys(
    ids: np.ndarray,
    word_ranks: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    keys: np.ndarray,
    first_word: int,
    n_words: int,
    word_bits: int,
) -> np.ndarray:
    """Append the ranks of some words of each phrase to the low bits of its sort key.

    Args:
        ids: The word ids of a corpus.
        word_ranks: The result of `rank_words` for its vocabulary.
        starts: The offset of each phrase in `ids`.
        lengths: The number of words in each phrase.
        keys: The key of each phrase, int64 [phrases]. It is modified in place.
        first_word: The position within each phrase of the first word to append.
        n_words: The number of words to append. A shorter phrase is padded with the rank of the end of a phrase.
        word_bits: The number of bits for each rank.

    Returns:
        `keys`.
    """
    for index in range(len(keys)):
        for k in range(first_word, first_word + n_words):
            word_id = ids[starts[index] + k] if k < lengths[index] else _END_OF_PHRASE
            keys[index] = keys[index] << word_bits | word_ranks[word_id]
    return keys


@kernel
def _refine_ranks(
    keys: np.ndarray, indexes: np.ndarray, ranks: np.ndarray, lengths: np.ndarray, depth: int
) -> np.ndarray:
    """Update `ranks` of the phrases at `indexes` from their sorted `keys`. Return those tied after `depth` words.

    Phrases of equal old rank form a group, which their keys divide into runs. A run's rank is that of the group, plus
    the number of the group's phrases before the run. Phrases shorter than `depth` are final, even if tied.
    """
    tied = np.empty(len(indexes), np.int64)
    n_tied = 0
    group_rank = -1
    group_start = run_start = 0
    while run_start < len(indexes):
        run_end = run_start + 1
        while run_end < len(indexes) and keys[run_end] == keys[run_start]:
            run_end += 1
        if ranks[indexes[run_start]] != group_rank:
            group_rank = ranks[indexes[run_start]]
            group_start = run_start
        for k in range(run_start, run_end):
            ranks[indexes[k]] = group_rank + run_start - group_start
            tied[n_tied] = indexes[k]  # overwritten unless `n_tied` advances, which avoids a branch
            n_tied += run_end - run_start > 1 and lengths[indexes[k]] >= depth
        run_start = run_end
    return tied[:n_tied]


@dataclass(frozen=True, eq=False)
class AlignedText:
    """The word-aligned parallel text in which a phrase source finds its instances. It is compared by identity.

    Attributes:
        source: The source sentences.
        target: The target sentences.
        alignment: The word alignment for extraction and for orientations.
        lexical_alignment: The word alignment for phrase-internal alignments and lexical weights.
        lexicon: The word translation probabilities for lexical weights.
        sentence_weights: The factor of each sentence pair's instances in the two phrase probabilities, float32, or None
            for 1. Smoothing, pruning, orientations and the written counts use the unweighted instances.
    """

    source: Corpus
    target: Corpus
    alignment: WordAlignment
    lexical_alignment: WordAlignment
    lexicon: Lexicon
    sentence_weights: np.ndarray | None = None

    @classmethod
    def from_alignment(cls, source: Corpus, target: Corpus, alignment: WordAlignment) -> AlignedText:
        """Create a text that uses one word alignment for everything, and estimate its lexicon.

        Args:
            source: The source sentences.
            target: The target sentences.
            alignment: Their word alignment.

        Returns:
            The aligned text.
        """
        return cls(source, target, alignment, alignment, Lexicon.estimate(source, target, alignment))


class JointCorpus:
    """The distinct texts of some phrase sources, concatenated under one vocabulary. Each keeps its own lexicon.

    Args:
        texts: The text of each phrase source, by provenance. Sources may share one.
        escaped: Whether words are written with all of Moses' escapes.
        max_length: The maximum length of the neighbouring phrase in a phrase-based orientation.

    Attributes:
        sentence_offsets: The index of the first sentence of each provenance's text, int32 [provenance].
        corpora: The concatenated source and target text.
        bitext: Their arrays, for kernels.
        alignment_index: The word alignment for orientations.
        lexical_alignment_index: The word alignment for phrase-internal alignments and lexical weights.
        word_ranks: The result of `rank_words` for each side.
        sentence_weights: The concatenated `AlignedText.sentence_weights`, or None if no text has any.
    """

    def __init__(self, texts: Sequence[AlignedText], escaped: bool = True, max_length: int = 7) -> None:
        distinct_texts = list(dict.fromkeys(texts))
        self._boundaries = compute_offsets([len(text.source) for text in distinct_texts])
        self.sentence_offsets = self._boundaries[[distinct_texts.index(text) for text in texts]].astype(np.int32)
        self.max_length = max_length
        source = _concatenate_corpora([text.source for text in distinct_texts])
        target = _concatenate_corpora([text.target for text in distinct_texts])
        self.corpora = source, target
        self.bitext = Bitext(source.ids, source.offsets, target.ids, target.offsets)
        self.alignment_index = self.lexical_alignment_index = AlignmentIndex.from_alignment(
            _concatenate_alignments([text.alignment for text in distinct_texts]), target
        )
        if any(text.lexical_alignment is not text.alignment for text in distinct_texts):
            self.lexical_alignment_index = AlignmentIndex.from_alignment(
                _concatenate_alignments([text.lexical_alignment for text in distinct_texts]), target
            )
        self._lexicons = [text.lexicon.build_table(source, target) for text in distinct_texts]
        self._vocabularies = source.format_vocabulary(escaped), target.format_vocabulary(escaped)
        self.word_ranks = [rank_words(vocabulary) for vocabulary in self._vocabularies]
        self.sentence_weights = _concatenate_sentence_weights(distinct_texts)

    @property
    def provenance_count(self) -> int:
        """The number of phrase sources."""
        return len(self.sentence_offsets)

    def compute_lexical_weights(self, instances: PhraseInstances, side: int) -> np.ndarray:
        """Compute lexical weights, each by the lexicon of the instance's own text.

        Args:
            instances: Phrase pair instances in the joint corpus.
            side: 0 for lex(f|e), 1 for lex(e|f).

        Returns:
            float64 [instances].
        """
        weights = np.empty(len(instances))
        for lexicon, (start, end) in zip(self._lexicons, pairwise(self._boundaries.tolist()), strict=True):
            is_in_text = (instances.sentences >= start) & (instances.sentences < end)
            subset = instances[is_in_text]
            weights[is_in_text] = compute_lexical_weights(
                self.bitext, self.lexical_alignment_index, lexicon, subset.sentences, subset.spans, side
            )
        return weights

    def compute_ranks(self, instances: PhraseInstances, side: int) -> np.ndarray:
        """Rank the phrases of `instances` on `side` in table order: int64 [instances], below ``len(instances)``."""
        corpus = self.corpora[side]
        starts = instances.get_start_offsets(side, corpus)
        return rank_phrases(corpus.ids, self.word_ranks[side], starts, instances.get_lengths(side))

    def format_phrases(self, instances: PhraseInstances, side: int) -> StringArray:
        """Format the phrases of `instances` on `side` as they are written to a table."""
        return instances.format_phrases(side, self.corpora[side], self._vocabularies[side])


def _concatenate_corpora(corpora: Sequence[Corpus]) -> Corpus:
    """Concatenate `corpora`. A single one is not copied."""
    return corpora[0] if len(corpora) == 1 else Corpus.concatenate(corpora)


def _concatenate_alignments(alignments: Sequence[WordAlignment]) -> WordAlignment:
    """Concatenate the sentences of `alignments`. A single one is not copied."""
    if len(alignments) == 1:
        return alignments[0]
    lengths = np.concatenate([np.diff(alignment.offsets) for alignment in alignments])
    return WordAlignment(np.vstack([alignment.points for alignment in alignments]), compute_offsets(lengths))


def _concatenate_sentence_weights(texts: Sequence[AlignedText]) -> np.ndarray | None:
    """Concatenate the sentence weights of `texts`, with 1 for a text without any. Return None if none has any."""
    if all(text.sentence_weights is None for text in texts):
        return None
    return np.concatenate(
        [
            np.ones(len(text.source), np.float32) if text.sentence_weights is None else text.sentence_weights
            for text in texts
        ]
    )


def count_by_provenance(
    ids: np.ndarray, provenances: np.ndarray, id_count: int, provenance_count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Count how often each id occurs with each provenance.

    Args:
        ids: The id of each instance's phrase or pair.
        provenances: The provenance of each instance.
        id_count: The exclusive upper bound of `ids`.
        provenance_count: The exclusive upper bound of `provenances`.
        weights: The amount that each instance adds. The default is 1.

    Returns:
        [ids, provenance]: int64, or float64 with `weights`.
    """
    counts = np.bincount(ids * provenance_count + provenances, weights, minlength=id_count * provenance_count)
    return counts.reshape(id_count, provenance_count)


class PairCounts:
    """The distinct pairs among some phrase pair instances, indexed in table order.

    Args:
        corpus: The text that the instances refer to.
        instances: The instances.
        provenances: The provenance of each instance.
        target_totals: If `instances` are only one partition, the whole table's totals for each instance's target.

    Attributes:
        joint_counts: c(f,e), int32 [pairs, provenance].
        source_ranks: The rank of each pair's source phrase, int64 [pairs].
        target_totals: [pairs, columns]. The first columns are c(e) by provenance, and any others are passed through.
    """

    def __init__(
        self,
        corpus: JointCorpus,
        instances: PhraseInstances,
        provenances: np.ndarray,
        target_totals: np.ndarray | None = None,
    ) -> None:
        self._corpus = corpus
        self._instances = instances
        self._provenances = provenances
        n_ranks = len(instances)
        provenance_count = corpus.provenance_count
        source_ranks = corpus.compute_ranks(instances, side=0)
        target_ranks = corpus.compute_ranks(instances, side=1)

        # Sort by source, target and provenance, which has the key's lowest bits. Pair k then has the instances
        # `_order[_offsets[k]:_offsets[k + 1]]`, in the order of their phrase sources.
        provenance_bits = (provenance_count - 1).bit_length()
        keys = (source_ranks * n_ranks + target_ranks) << provenance_bits | provenances
        self._order = np.argsort(keys)
        keys = keys[self._order]
        is_pair_start = np.diff(keys >> provenance_bits, prepend=-1) > 0
        pair_starts = np.flatnonzero(is_pair_start)
        self._offsets = np.append(pair_starts, len(keys))
        self._first_indexes = self._order[pair_starts]

        pair_ids = np.cumsum(is_pair_start) - 1
        sorted_provenances = keys & ((1 << provenance_bits) - 1)
        joint_counts = count_by_provenance(pair_ids, sorted_provenances, len(pair_starts), provenance_count)
        self.joint_counts = joint_counts.astype(np.int32)
        self.source_ranks = source_ranks[self._first_indexes]
        self._source_totals = count_by_provenance(source_ranks, provenances, n_ranks, provenance_count).take(
            self.source_ranks, axis=0
        )
        if target_totals is None:
            target_counts = count_by_provenance(target_ranks, provenances, n_ranks, provenance_count)
            self.target_totals = target_counts.take(target_ranks[self._first_indexes], axis=0)
        else:
            self.target_totals = target_totals[self._first_indexes]

    def __len__(self) -> int:
        return len(self.joint_counts)

    @cached_property
    def first_instances(self) -> PhraseInstances:
        """One instance of each pair, from the first phrase source that has it."""
        return self._instances[self._first_indexes]

    def hash_phrases(self, side: int) -> np.ndarray:
        """Return the hash of each pair's source (`side` 0) or target (`side` 1) phrase."""
        corpus = self._corpus.corpora[side]
        starts = self.first_instances.get_start_offsets(side, corpus)
        return hash_spans(corpus.hash_tokens(), starts, starts + self.first_instances.get_lengths(side))

    def compute_weighted_counts(self, sentence_weights: np.ndarray) -> np.ndarray:
        """Count each instance with the weight of its sentence.

        Args:
            sentence_weights: The weight of each sentence of the joint corpus. The last columns of `target_totals` must
                be c(e) by provenance under the same weights.

        Returns:
            The weighted counts of all pairs, in the shape of `PhrasePairs.counts`.
        """
        provenance_count = self._corpus.provenance_count
        provenances = self._provenances[self._order]
        weights = sentence_weights[self._instances.sentences[self._order]]
        pair_ids = compute_row_indexes(self._offsets)
        joint_counts = count_by_provenance(pair_ids, provenances, len(self), provenance_count, weights)
        source_totals = count_by_provenance(
            self.source_ranks[pair_ids], provenances, len(weights), provenance_count, weights
        )
        return np.stack(
            [self.target_totals[:, -provenance_count:], source_totals[self.source_ranks], joint_counts], axis=-1
        )

    def compute_max_source_length(self) -> int:
        """Return the number of words in the longest source phrase, or 0 if there are no pairs."""
        return int(self.first_instances.get_lengths(0).max(initial=0))

    def build_pairs(
        self, pair_indexes: np.ndarray, reordering_types: Iterable[ReorderingType]
    ) -> tuple[PhrasePairs, OrientationCounts]:
        """Compute the text, alignments, lexical weights and orientation counts of some pairs.

        Args:
            pair_indexes: The pairs to build.
            reordering_types: The types of reordering table for which orientations are counted.

        Returns:
            The pairs and their orientation counts.
        """
        corpus = self._corpus
        instance_indexes, offsets = take_rows(self._order, self._offsets, pair_indexes)
        instances = self._instances[instance_indexes]
        by_source, by_target = self._select_representatives(instances, offsets, pair_indexes)
        lexical_weights = [
            corpus.compute_lexical_weights(representatives, side)
            for side, representatives in enumerate((by_source, by_target))
        ]
        alignment = WordAlignment(
            *extract_internal_alignments(
                corpus.bitext, corpus.lexical_alignment_index, by_target.sentences, by_target.spans
            )
        )
        pairs = PhrasePairs(
            source=corpus.format_phrases(by_source, side=0),
            target=corpus.format_phrases(by_target, side=1),
            alignment=alignment.format_lines(),
            counts=self._gather_counts(pair_indexes),
            lexical_weights=np.column_stack(lexical_weights),
            extra_scores=np.empty((len(pair_indexes), 0)),
        )
        units = {reordering_type.unit for reordering_type in reordering_types}
        provenances = self._provenances[instance_indexes]
        return pairs, {unit: self._count_orientations(instances, offsets, provenances, unit) for unit in units}

    def _select_representatives(
        self, instances: PhraseInstances, offsets: np.ndarray, pair_indexes: np.ndarray
    ) -> tuple[PhraseInstances, PhraseInstances]:
        """Return an instance of each pair with its most frequent alignment, with ties broken by source and by target.

        A pair takes its alignment and lexical weights from the first phrase source that has it.
        """
        starts = offsets[:-1]
        ends = starts + self.joint_counts[pair_indexes, self._provenances[self._first_indexes[pair_indexes]]]
        bitext = self._corpus.bitext
        alignment = self._corpus.lexical_alignment_index
        selected = select_frequent_alignments(bitext, alignment, instances.sentences, instances.spans, starts, ends)
        return instances[selected[:, 0]], instances[selected[:, 1]]

    def _count_orientations(
        self, instances: PhraseInstances, offsets: np.ndarray, provenances: np.ndarray, unit: str
    ) -> np.ndarray:
        """Count the orientations of `instances`, which `offsets` group by pair, as in `OrientationCounts`."""
        corpus = self._corpus
        shape = len(offsets) - 1, corpus.provenance_count, N_NEIGHBORS, N_ORIENTATIONS
        orientations = compute_orientations(corpus.bitext, corpus.alignment_index, instances, unit, corpus.max_length)
        row_starts = (compute_row_indexes(offsets) * corpus.provenance_count + provenances) * (
            N_NEIGHBORS * N_ORIENTATIONS
        )
        flat_indexes = row_starts[:, None] + (np.arange(N_NEIGHBORS) * N_ORIENTATIONS + orientations)
        return np.bincount(flat_indexes.ravel(), minlength=np.prod(shape)).reshape(shape)

    def _gather_counts(self, pair_indexes: np.ndarray) -> np.ndarray:
        """Return the counts of the pairs at `pair_indexes`, in the shape of `PhrasePairs.counts`."""
        counts = [
            self.target_totals[pair_indexes, : self._corpus.provenance_count],
            self._source_totals[pair_indexes],
            self.joint_counts[pair_indexes],
        ]
        return np.stack(counts, axis=-1, dtype=np.float64)
