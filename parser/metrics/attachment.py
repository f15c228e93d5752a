"""Attachment scores of dependency trees, as the CoNLL 2018 shared task defines them.

Words are aligned by their character spans, so the two analyses may split the text into other words and sentences.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from operator import eq
from typing import NamedTuple

from parser.trees.conll import ConllSentence
from parser.trees.dependencies import NO_HEAD, DependencyTree

_EXCERPT_LENGTH = 20


@dataclass(frozen=True)
class AttachmentScores:
    """F1 scores of the words, from 0 to 100. Punctuation counts.

    Attributes:
        words: The number of gold words.
        uas: The score for the correct head.
        las: The score for the correct head and relation.
    """

    words: int
    uas: float
    las: float


class _Word(NamedTuple):
    """`start` and `end` are the offsets of the word's token in the text, and `head` is an index among all its words."""

    form: str
    start: int
    end: int
    is_in_multiword_token: bool
    head: int
    relation: str


class _Document:
    """The `words` of consecutive `sentences`, their `text` without spaces, and each sentence's offset in it."""

    def __init__(self, sentences: Sequence[ConllSentence]) -> None:
        texts = ["".join(sentence.text.split()) for sentence in sentences]
        self.sentences = sentences
        self.text = "".join(texts)
        self.offsets = [0, *accumulate(map(len, texts))][:-1]
        self.words: list[_Word] = []
        for sentence, text, offset in zip(sentences, texts, self.offsets, strict=True):
            analysis = sentence.analysis
            first_index = len(self.words)
            word_counts = Counter(sentence.starts)
            ends = dict(pairwise([*word_counts, len(text)]))
            self.words += [
                _Word(
                    "".join(form.lower().split()),
                    offset + start,
                    offset + ends[start],
                    word_counts[start] > 1,
                    NO_HEAD if head == NO_HEAD else first_index + head,
                    relation,
                )
                for form, start, head, relation in zip(
                    analysis.words, sentence.starts, analysis.heads, analysis.relations, strict=True
                )
            ]

    def find_sentence(self, offset: int) -> int:
        """Return the index of the sentence that contains the character at `offset`."""
        return bisect_right(self.offsets, offset) - 1

    def describe_offset(self, offset: int, file_name: str) -> str:
        """Return the line of `file_name` whose sentence contains `offset`, and the text from there."""
        if offset == len(self.text):
            return f"{file_name} ends"
        line_number = self.sentences[self.find_sentence(offset)].line_number
        return f"{file_name}, line {line_number} continues with {self.text[offset : offset + _EXCERPT_LENGTH]!r}"


class DependencyAlignment:
    """The alignment of two dependency analyses of one text.

    If the texts differ only because one analysis writes the words of a multiword token as separate tokens, the words'
    characters are aligned. If both have equally many sentences, an empty test sentence is a failed parse, whose gold
    words count as unattached.

    Args:
        gold: The gold sentences.
        test: The sentences to score.
        gold_name: The gold file, for error messages.
        test_name: The test file, for error messages.

    Raises:
        ValueError: The texts differ in more than spaces.
    """

    def __init__(
        self,
        gold: Sequence[ConllSentence],
        test: Sequence[ConllSentence],
        gold_name: str = "gold",
        test_name: str = "test",
    ) -> None:
        self._gold_word_count = sum(len(sentence.starts) for sentence in gold)
        if len(gold) == len(test):
            gold = [expected if actual.starts else actual for expected, actual in zip(gold, test, strict=True)]
        self._gold = _Document(gold)
        self._test = _Document(test)
        if self._gold.text == self._test.text:
            return
        offset = sum(takewhile(bool, map(eq, self._gold.text, self._test.text, strict=False)))
        message = (
            f"the gold and test trees must have the same text, but {self._gold.describe_offset(offset, gold_name)} "
            f"where {self._test.describe_offset(offset, test_name)}"
        )
        self._gold, self._test = (
            _Document([ConllSentence.from_analysis(sentence.analysis) for sentence in sentences])
            for sentences in (gold, test)
        )
        if self._gold.text != self._test.text:
            raise ValueError(message)

    def match_sentences(self) -> list[int | None]:
        """Return the index of the test sentence in which each gold sentence starts, or None if either is empty."""
        return [
            self._test.find_sentence(offset) if sentence.starts else None
            for sentence, offset in zip(self._gold.sentences, self._gold.offsets, strict=True)
        ]

    def compute_scores(self) -> AttachmentScores:
        """Return UAS and LAS. A test word is correct only if it and its head are aligned with gold words."""
        gold = self._gold.words
        test = self._test.words
        pairs = list(_align_words(gold, test))
        gold_indices = {NO_HEAD: NO_HEAD} | {test_index: gold_index for gold_index, test_index in pairs}
        attached = [(gold[i], test[j]) for i, j in pairs if gold_indices.get(test[j].head) == gold[i].head]
        labeled_count = sum(expected.relation == actual.relation for expected, actual in attached)
        total = max(self._gold_word_count + len(test), 1)
        return AttachmentScores(self._gold_word_count, 200 * len(attached) / total, 200 * labeled_count / total)


def score_attachments(gold: Iterable[DependencyTree], test: Iterable[DependencyTree]) -> AttachmentScores:
    """Score analyses that have no multiword tokens.

    Args:
        gold: The gold analyses.
        test: The analyses to score.

    Returns:
        The attachment scores.

    Raises:
        ValueError: The words of `gold` and `test` do not form the same text.
    """
    gold_sentences, test_sentences = (list(map(ConllSentence.from_analysis, sentences)) for sentences in (gold, test))
    return DependencyAlignment(gold_sentences, test_sentences).compute_scores()


def _align_words(gold: Sequence[_Word], test: Sequence[_Word]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of aligned `gold` and `test` words: by span, or around multiword tokens by form."""
    i = j = 0
    while i < len(gold) and j < len(test):
        if gold[i].is_in_multiword_token or test[j].is_in_multiword_token:
            gold_range, test_range = _find_multiword_region(gold, test, i, j)
            forms = [gold[index].form for index in gold_range], [test[index].form for index in test_range]
            yield from ((gold_range[first], test_range[second]) for first, second in _match_subsequence(*forms))
            i = gold_range.stop
            j = test_range.stop
        elif (gold[i].start, gold[i].end) == (test[j].start, test[j].end):
            yield i, j
            i += 1
            j += 1
        elif gold[i].start <= test[j].start:
            i += 1
        else:
            j += 1


def _find_multiword_region(gold: Sequence[_Word], test: Sequence[_Word], i: int, j: int) -> tuple[range, range]:
    """Return the `gold` and `test` words of the overlapping multiword tokens from ``gold[i]`` or ``test[j]``."""
    first = gold[i] if gold[i].is_in_multiword_token else test[j]
    end = first.end

    def starts_earlier(word: _Word) -> bool:
        return not word.is_in_multiword_token and word.start < first.start

    def is_inside(word: _Word) -> bool:
        return word.start < end if word.is_in_multiword_token else word.end <= end

    gold_start = i = i + starts_earlier(gold[i])
    test_start = j = j + starts_earlier(test[j])
    while any(map(is_inside, [*gold[i : i + 1], *test[j : j + 1]])):
        if j == len(test) or (i < len(gold) and gold[i].start <= test[j].start):
            word = gold[i]
            i += 1
        else:
            word = test[j]
            j += 1
        if word.is_in_multiword_token:
            end = max(end, word.end)
    return range(gold_start, i), range(test_start, j)


def _match_subsequence(first: Sequence[str], second: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of a longest common subsequence of `first` and `second`."""
    lengths = [[0] * (len(second) + 1) for _ in range(len(first) + 1)]  # for the suffixes that start at [i][j]
    for i in reversed(range(len(first))):
        for j in reversed(range(len(second))):
            is_equal = first[i] == second[j]
            lengths[i][j] = lengths[i + 1][j + 1] + 1 if is_equal else max(lengths[i + 1][j], lengths[i][j + 1])
    i = j = 0
    while lengths[i][j]:
        if first[i] == second[j]:
            yield i, j
            i += 1
            j += 1
        elif lengths[i + 1][j] == lengths[i][j]:
            i += 1
        else:
            j += 1
