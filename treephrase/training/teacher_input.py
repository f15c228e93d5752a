"""The source sentences that a teacher translates: a filtered sample of monolingual text, or text made from trees.

No selected sentence is a near duplicate of a dev or test sentence, whose translation would leak into the table.
"""

import heapq
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched, chain, islice
from typing import NamedTuple

import numpy as np

from moses_integration.decoder.model import MAX_TRANSLATED_TOKENS
from moses_integration.runtime.io import StrPath, iter_lines
from moses_integration.runtime.ragged import compute_row_indexes
from moses_integration.text.corpus import Corpus
from parser.trees.tree import Tree
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.progress import Progress
from treephrase.text.pipeline import TextPipeline
from treephrase.text.source_text import SourceText
from treephrase.training.distill import DistillationSettings
from treephrase.validation.commands import validate_lm_text
from treephrase.validation.text_statistics import SAMPLE_LINE_COUNT, LineSample, TextStatistics

_BLOCK_LINES = 2_000
_LINES_PER_SENTENCE = 3  # one pass over the files keeps this many lines in memory per requested sentence
_ATTEMPTS_PER_SENTENCE = 10  # bounds subtree substitution on a corpus with few distinct constituents
_DROP_REASONS = {
    "held_out": "a dev or test sentence",
    "length": "empty, too short or too long",
    "unknown": "mostly unknown words",
    "in_training": "a training sentence",
    "repeated": "a repeat",
}


@dataclass(frozen=True)
class SelectionCounts:
    """The candidate sentences by outcome. Candidates after the limit was reached are not examined or counted.

    Attributes:
        selected: Those that the teacher translates.
        held_out: Near duplicates of a dev or test sentence, and the sentences of such a line.
        length: Those with too few or too many tokens.
        unknown: Those with too many tokens that the corpus lacks, such as markup or another language.
        in_training: Near duplicates of a training sentence.
        repeated: Near duplicates of a selected sentence.
    """

    selected: int = 0
    held_out: int = 0
    length: int = 0
    unknown: int = 0
    in_training: int = 0
    repeated: int = 0

    def describe_dropped(self) -> str:
        """Return the number of dropped sentences with their reasons, as part of a message."""
        counts = {reason: count for name, reason in _DROP_REASONS.items() if (count := getattr(self, name))}
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in counts.items())
        return f"dropped {sum(counts.values()):,} ({reasons})" if counts else "dropped none"


class Selection(NamedTuple):
    """The selected sentences.

    Attributes:
        tokens: The sentences in the model's case.
        cased: The same sentences in their original case, which a parser reads.
        counts: The number of selected and dropped sentences.
    """

    tokens: Corpus
    cased: Corpus
    counts: SelectionCounts


@dataclass(frozen=True)
class SentenceSelector:
    """Selects distinct, well-formed sentences that are in neither the training corpus nor a held-out set.

    Attributes:
        training: The source side of the training corpus.
        held_out: The source sides of the dev and test sets, both by line and by sentence.
        pipeline: The model's text pipeline.
        limit: The maximum number of sentences.
        seed: The random seed.
        settings: The bounds on length and unknown words, and the parameters of subtree substitution.
    """

    training: Corpus
    held_out: Sequence[Corpus]
    pipeline: TextPipeline
    limit: int
    seed: int
    settings: DistillationSettings

    def select_from_files(self, files: Sequence[StrPath], tokenized: bool, progress: Progress) -> Selection:
        """Select a uniform random sample of the lines of some files, in memory proportional to `limit`.

        Args:
            files: The monolingual text. A line of raw text may have several sentences.
            tokenized: Whether the corpus is tokenised already. A file then is too, unless it is clearly raw.
            progress: Receives progress updates.

        Returns:
            Up to `limit` sentences.

        Raises:
            ValidationError: A file is not UTF-8 text, or no sentence is usable.
        """
        is_raw = [not tokenized or _is_raw_text(file) for file in files]

        def iter_blocks() -> Iterator[SourceText]:
            lines = _iter_shuffled_lines(files, _LINES_PER_SENTENCE * self.limit + _BLOCK_LINES, self.seed)
            for block in batched(lines, _BLOCK_LINES, strict=False):
                for raw in dict.fromkeys(is_raw):
                    if group := [self._blank_oversized(line, raw) for index, line in block if is_raw[index] == raw]:
                        yield self.pipeline.preprocess(group, "source text", raw)

        return self._select_sentences(iter_blocks(), ", ".join(map(str, files)), progress)

    def select_from_trees(self, trees: Iterable[Tree], progress: Progress) -> Selection:
        """Select sentences that `iter_substituted_sentences` makes.

        Args:
            trees: The parse trees of the training corpus' source side.
            progress: Receives progress updates.

        Returns:
            Up to `limit` sentences.

        Raises:
            ValidationError: No new sentence can be made.
        """

        def iter_blocks() -> Iterator[SourceText]:
            sentences = iter_substituted_sentences(trees, self.settings, self.seed)
            for block in batched(islice(sentences, _ATTEMPTS_PER_SENTENCE * self.limit), _BLOCK_LINES, strict=False):
                cased = Corpus.from_sentences(block)
                tokens = self.pipeline.apply_model_case(cased, Side.SOURCE)
                yield SourceText(cased, tokens, np.arange(len(block) + 1), None)

        return self._select_sentences(iter_blocks(), "the text made from the corpus' trees", progress)

    def _blank_oversized(self, line: str, raw: bool) -> str:
        """Return `line`, or an empty line, which is dropped for its length, if the pipeline would reject it."""
        if len(line) <= MAX_TRANSLATED_TOKENS // 2:
            return line
        with suppress(ValidationError):
            self.pipeline.preprocess([line], "source text", raw)
            return line
        return ""

    def _select_sentences(self, blocks: Iterable[SourceText], name: str, progress: Progress) -> Selection:
        """Filter `blocks` until `limit` sentences are selected. `name` is their origin in the error message."""
        vocabulary = self.training.count_words()
        held_out = set(chain.from_iterable(text.hash_normalized()[text.lengths > 0].tolist() for text in self.held_out))
        reasons_by_hash = dict.fromkeys(self.training.hash_normalized().tolist(), "in_training")
        counts: Counter[str] = Counter()
        tokens = []
        cased = []
        with progress.task("select source text", self.limit) as advance:
            for block in blocks:
                rows = []
                for row, (text_hash, reason) in enumerate(self._check_sentences(block, vocabulary, held_out)):
                    outcome = reason or reasons_by_hash.get(text_hash, "selected")
                    counts[outcome] += 1
                    if outcome == "selected":
                        reasons_by_hash[text_hash] = "repeated"
                        rows.append(row)
                    if counts["selected"] == self.limit:
                        break
                tokens.append(block.tokens.select(np.array(rows, np.int64)).prune_vocabulary())
                cased.append(block.cased.select(np.array(rows, np.int64)).prune_vocabulary())
                advance(len(rows))
                if counts["selected"] == self.limit:
                    break
        result = SelectionCounts(**counts)
        if not result.selected:
            raise ValidationError(
                f"{name} has no sentence for the teacher to translate: {result.describe_dropped()}; `source_text` "
                f"needs new source sentences of {self.settings.min_tokens} to {self.settings.max_tokens} tokens"
            )
        return Selection(Corpus.concatenate(tokens), Corpus.concatenate(cased), result)

    def _check_sentences(
        self, block: SourceText, vocabulary: dict[str, int], held_out: set[int]
    ) -> Iterator[tuple[int, str | None]]:
        """Yield each sentence's normalised hash, and the field of `SelectionCounts` if it is held out or malformed."""
        text = block.tokens
        is_unknown = np.array([word not in vocabulary for word in text.words], bool)[text.ids]
        unknown_counts = np.bincount(compute_row_indexes(text.offsets), is_unknown, len(text))
        line_hashes = np.repeat(block.merge_by_line(text).hash_normalized(), np.diff(block.line_offsets))
        columns = text.hash_normalized(), line_hashes, text.lengths, unknown_counts
        for text_hash, line_hash, length, unknown_count in zip(*(column.tolist() for column in columns), strict=True):
            if text_hash in held_out or line_hash in held_out:
                yield text_hash, "held_out"
            elif not self.settings.min_tokens <= length <= self.settings.max_tokens:
                yield text_hash, "length"
            else:
                yield text_hash, "unknown" if unknown_count > self.settings.max_unknown_fraction * length else None


def validate_source_text(files: Sequence[StrPath], language: str, tokenized: bool) -> None:
    """Validate the language and the preprocessing of monolingual text, by the first lines of each file.

    Args:
        files: The monolingual text.
        language: The source language.
        tokenized: As for `SentenceSelector.select_from_files`.

    Raises:
        ValidationError: A file is in another language, or is escaped although the corpus is raw.
    """
    for file in files:
        validate_lm_text(file, language, tokenized and not _is_raw_text(file))


def _is_raw_text(path: StrPath) -> bool:
    """Return whether the first lines of the file `path` are clearly not tokenised."""
    return TextStatistics(LineSample.from_lines(list(islice(iter_lines(path), SAMPLE_LINE_COUNT)), path)).is_raw


def _iter_shuffled_lines(files: Sequence[StrPath], batch_size: int, seed: int) -> Iterator[tuple[int, str]]:
    """Yield the file index and text of all lines in random order, reading `files` once per `batch_size` lines."""

    def iter_keyed_lines(min_key: float) -> Iterator[tuple[float, int, str]]:
        generator = random.Random(seed)  # gives each line the same key in every pass
        for index, file in enumerate(files):
            for line in iter_lines(file):
                if (key := generator.random()) > min_key:
                    yield key, index, line

    batch = heapq.nsmallest(batch_size, iter_keyed_lines(-1.0))
    while batch:
        yield from ((index, line) for _, index, line in batch)
        batch = heapq.nsmallest(batch_size, iter_keyed_lines(batch[-1][0])) if len(batch) == batch_size else []


class _Constituent(NamedTuple):
    """A replaceable node: its label with its parent's label, and its span."""

    category: tuple[str, str]
    start: int
    end: int


def _list_constituents(tree: Tree, max_length: int) -> list[_Constituent]:
    """Return the phrasal nodes of `tree` that have a parent and at most `max_length` words."""
    constituents = []
    ancestors: list[tuple[str, int]] = []
    for label, start, end in tree.spans:
        while ancestors and ancestors[-1][1] <= start:
            ancestors.pop()
        if ancestors and end - start <= max_length and end - start < len(tree.words):
            constituents.append(_Constituent((label, ancestors[-1][0]), start, end))
        ancestors.append((label, end))
    return constituents


def iter_substituted_sentences(trees: Iterable[Tree], settings: DistillationSettings, seed: int) -> Iterator[list[str]]:
    """Make new sentences by replacing constituents with random others of the same label and parent label.

    Args:
        trees: The trees that supply both the sentences and the constituents.
        settings: The fraction of nodes to replace, and the maximum lengths of a constituent and of a sentence.
        seed: The random seed.

    Yields:
        The words of a variant of each tree in random order, repeated without end. Nothing if no node is replaceable.
    """
    substitutes = defaultdict(list)
    templates = []
    for tree in trees:
        constituents = _list_constituents(tree, settings.max_substitute_tokens)
        for category, start, end in constituents:
            substitutes[category].append(tree.words[start:end])
        if constituents and len(tree.words) <= settings.max_tokens:
            templates.append((tree.words, constituents, max(1, int(settings.substitution_rate * len(tree.spans)))))
    generator = random.Random(seed)
    while templates:
        generator.shuffle(templates)
        for original, constituents, max_count in templates:
            replaced: list[_Constituent] = []
            for node in generator.sample(constituents, min(max_count, len(constituents))):
                if all(node.end <= other.start or other.end <= node.start for other in replaced):
                    replaced.append(node)
            words = list(original)
            for category, start, end in sorted(replaced, key=lambda node: -node.start):
                words[start:end] = generator.choice(substitutes[category])
            yield words
