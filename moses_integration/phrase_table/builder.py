"""Building one table from any number of weighted phrase sources."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.config.reordering_types import ReorderingType
from moses_integration.phrase_table.augment import AugmentedTable
from moses_integration.phrase_table.counting import PROVENANCE_DTYPE, AlignedText, JointCorpus, PairCounts
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.phrase_table.partitions import PartitionedTable
from moses_integration.phrase_table.phrase_pairs import TableStatistics
from moses_integration.phrase_table.scoring import PhraseScorer, TableText
from moses_integration.phrase_table.settings import PhraseScoring
from moses_integration.phrase_table.sources import CorpusSource, PhraseSource, SpanSource, TableSource
from moses_integration.runtime.executor import Workspace
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus

_MAX_TIGHTENING_STEPS = 12


class CountedTable(Protocol):
    """A table whose pairs have been counted and can be scored."""

    @property
    def statistics(self) -> TableStatistics:
        """The statistics of the unfiltered table."""

    @property
    def max_source_length(self) -> int:
        """The number of words in the longest source phrase of the corpus sources."""

    @property
    def part_count(self) -> int | None:
        """The number of parts that `render_parts` yields, if it is known."""

    def render_parts(self) -> Iterator[Iterable[TableText]]:
        """Yield the text of the phrase and reordering tables, in table order. Call this once."""


def count_table(
    sources: Sequence[PhraseSource],
    scoring: PhraseScoring,
    workspace: Workspace,
    *,
    reordering_types: Sequence[ReorderingType] = (),
    source_filter: np.ndarray | None = None,
    escaped: bool = True,
    max_length: int = 7,
) -> CountedTable:
    """Count the pairs of some phrase sources.

    Corpus sources are spilled to disk, so they may have any size. If the first source is an existing table, that table
    is streamed and the other sources are held in memory.

    Args:
        sources: The sources in order of precedence. A pair has the alignment and lexical weights of the first that
            has it.
        scoring: How their counts are combined, smoothed and pruned.
        workspace: The workers, the temporary directory and the memory limit.
        reordering_types: The types of the reordering tables. An existing table has its own instead.
        source_filter: A hash index of the source phrases to write, or None for all. It changes no score.
        escaped: Whether the words of corpus sources are written with all of Moses' escapes.
        max_length: The maximum length of the neighbouring phrase in a phrase-based orientation.

    Returns:
        The counted table.

    Raises:
        ValidationError: There is no source, an existing table is not the first, or it is to be smoothed by Kneser-Ney.
    """
    if not sources or not all(isinstance(source, CorpusSource) for source in sources[1:]):
        raise ValidationError("`sources` must not be empty, and only the first may be an existing table")
    scorer = PhraseScorer(
        scoring,
        tuple(source.weight for source in sources),
        tuple(source.share for source in sources),
        tuple(source.pruning for source in sources),
    )
    base = sources[0]
    corpus_sources = [source for source in sources if isinstance(source, CorpusSource)]
    if not isinstance(base, TableSource):
        corpus = JointCorpus([source.text for source in corpus_sources], escaped, max_length)
        return _count_within_growth_limit(
            lambda scorer: PartitionedTable(corpus_sources, corpus, scorer, reordering_types, source_filter, workspace),
            scorer,
        )
    if scoring.smoothing == "kneser-ney":
        raise ValidationError("`smoothing` cannot be kneser-ney for an existing table")
    added = _count_added_pairs(corpus_sources, escaped, max_length)
    return _count_within_growth_limit(
        partial(AugmentedTable, base, added, source_filter=source_filter, threads=workspace.workers.threads), scorer
    )


def _count_within_growth_limit(
    count_pairs: Callable[[PhraseScorer], CountedTable], scorer: PhraseScorer
) -> CountedTable:
    """Call `count_pairs`, and repeat with tighter prunings while the table exceeds a `SourcePruning.max_growth`."""
    limits = [pruning.max_growth for pruning in scorer.prunings if pruning]
    for _ in range(_MAX_TIGHTENING_STEPS if limits else 0):
        table = count_pairs(scorer)
        if table.statistics.rows <= min(limits) * max(table.statistics.base_types, 1):
            return table
        del table  # two tables need not be in memory together
        scorer = replace(scorer, prunings=tuple(pruning and pruning.tighten() for pruning in scorer.prunings))
    return count_pairs(scorer)


def _count_added_pairs(added: Sequence[CorpusSource], escaped: bool, max_length: int) -> PairCounts:
    """Count the `added` sources in memory. The base gets an empty source, whose counts the existing table supplies."""
    empty_corpus = Corpus.from_sentences([])
    base_text = (
        added[0].text if added else AlignedText.from_alignment(empty_corpus, empty_corpus, WordAlignment.create_empty())
    )
    sources = [SpanSource(base_text, PhraseInstances.empty()), *added]
    corpus = JointCorpus([source.text for source in sources], escaped, max_length)
    batches = [source.get_instances() for source in sources]
    provenances = np.repeat(np.arange(len(batches), dtype=PROVENANCE_DTYPE), list(map(len, batches)))
    instances = PhraseInstances.concatenate(batches)
    sentences = instances.sentences + corpus.sentence_offsets[provenances]
    return PairCounts(corpus, PhraseInstances(sentences, instances.spans), provenances)
