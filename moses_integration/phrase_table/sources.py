"""The sources of a table's phrase pairs. A table has any number of them, each with its own weight."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, override

import numpy as np

from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, WordAlignment
from moses_integration.config.reordering_types import ReorderingType
from moses_integration.phrase_table.counting import AlignedText
from moses_integration.phrase_table.extraction import PhraseInstances, extract_phrases
from moses_integration.phrase_table.format_detection import TableFormat
from moses_integration.phrase_table.settings import SourcePruning
from moses_integration.runtime.executor import SpillFile, Workspace, delete_spills, write_spill
from moses_integration.runtime.hashing import hash_spans
from moses_integration.runtime.jit import make_slices
from moses_integration.runtime.validation import ValidationError

INSTANCE_FIELDS = [("sentence", np.int32), ("spans", np.int64)]
"""The fields that every spilled record of a phrase pair instance has."""

type SpillCache = dict[tuple[int, int], list[SpillFile]]
"""The instances extracted from one word alignment, by maximum phrase length and number of partitions."""

_HASHED_INSTANCE = np.dtype([*INSTANCE_FIELDS, ("source", np.uint64), ("target", np.uint64)])
_HALF_HASH_BITS = np.uint64(32)


@dataclass(frozen=True, kw_only=True)
class PhraseSource(ABC):
    """A source of phrase pairs with their counts.

    Attributes:
        weight: The factor of its counts.
        share: The weight of its probabilities in an interpolation, relative to the other sources' shares.
        pruning: Restricts the pairs that an added source contributes, or None to contribute all.
    """

    weight: float = 1.0
    share: float = 1.0
    pruning: SourcePruning | None = None

    def __post_init__(self) -> None:
        if not (0 < self.weight < np.inf and 0 < self.share < np.inf):
            raise ValidationError(f"a source's weight and share must be positive, got {self.weight} and {self.share}")

    @property
    @abstractmethod
    def max_source_length(self) -> int:
        """An upper bound on the number of words in a source phrase."""


class ReorderingTable(NamedTuple):
    """An existing reordering table.

    Attributes:
        path: The text file.
        reordering_type: Its type, as moses.ini declares it.
    """

    path: Path
    reordering_type: ReorderingType


@dataclass(frozen=True)
class TableSource(PhraseSource):
    """The entries of an existing phrase table, which is streamed.

    Its `weight` is 1, and other sources are weighted relative to it. A reordering table stores no counts, so its
    entries cannot be reweighted.

    Attributes:
        table: The table's path and format.
        reordering_tables: The reordering tables of the same model.
        shares_reordering: Whether other phrase tables use those reordering tables too.
    """

    table: TableFormat
    reordering_tables: Sequence[ReorderingTable] = ()
    shares_reordering: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight != 1:
            raise ValidationError(f"an existing table's weight must be 1, got {self.weight}; scale the other sources")

    @property
    @override
    def max_source_length(self) -> int:
        return self.table.max_source_length


@dataclass(frozen=True)
class CorpusSource(PhraseSource):
    """Phrase pairs that are spans of a word-aligned text.

    Attributes:
        text: The text. It may differ from other sources' texts in sentences and vocabulary.
    """

    text: AlignedText

    @abstractmethod
    def get_instances(self) -> PhraseInstances:
        """Return all phrase pair instances in memory. Their sentence indices refer to `text`."""

    @abstractmethod
    def spill_instances(self, partitioning: Partitioning) -> AbstractContextManager[list[SpillFile]]:
        """Write all phrase pair instances to disk, partitioned by the hash of the target phrase.

        Args:
            partitioning: The workspace, and the number and size of the partitions.

        Returns:
            A context within which the files exist.
        """


@dataclass(frozen=True)
class SpanSource(CorpusSource):
    """An explicit list of span pairs, such as the aligned nodes of a parallel treebank.

    Attributes:
        instances: The sentence index and the two spans of each instance.
    """

    instances: PhraseInstances

    def __post_init__(self) -> None:
        """Reject spans outside `text`, since compiled code does not check its indices."""
        super().__post_init__()
        sentences = self.instances.sentences
        spans = self.instances.spans
        if (sentences.dtype, spans.dtype, spans.shape) != (np.int32, np.int16, (len(sentences), 4)):
            raise ValidationError("`instances` must have int32 sentence indices and int16 spans of four columns")
        if ((sentences < 0) | (sentences >= len(self.text.source))).any():
            raise ValidationError(f"`instances` must have sentence indices from 0 to {len(self.text.source) - 1}")
        for side, corpus in enumerate((self.text.source, self.text.target)):
            starts = spans[:, 2 * side]
            ends = spans[:, 2 * side + 1]
            limits = np.minimum(corpus.lengths, MAX_ALIGNED_TOKENS)[sentences]
            is_invalid = (starts < 0) | (starts >= ends) | (ends > limits)
            if is_invalid.any():
                index = is_invalid.argmax()
                raise ValidationError(
                    f"`instances` has the span {starts[index]}:{ends[index]}, which is empty or exceeds the "
                    f"{limits[index]} usable tokens of sentence {sentences[index]}"
                )

    @property
    @override
    def max_source_length(self) -> int:
        return int(self.instances.get_lengths(0).max(initial=0))

    @override
    def get_instances(self) -> PhraseInstances:
        return self.instances

    @override
    @contextmanager
    def spill_instances(self, partitioning: Partitioning) -> Iterator[list[SpillFile]]:
        batches = [self.instances[shard] for shard in make_slices(len(self.instances), partitioning.partition_size)]
        writer = _SpillWriter(self.text, partitioning)
        spills = list(partitioning.workspace.workers.map(writer.write_instances, batches or [self.instances]))
        yield spills
        delete_spills(spills)


@dataclass(frozen=True)
class ExtractedSource(CorpusSource):
    """The pairs that Moses' heuristic extracts from the text's word alignment.

    Attributes:
        max_length: The maximum number of words on each side of a pair.
        cache: Lets tables over the same text, alignment and workspace share the extraction.
    """

    max_length: int = 7
    cache: SpillCache = field(default_factory=dict)

    @property
    @override
    def max_source_length(self) -> int:
        return self.max_length

    @override
    def get_instances(self) -> PhraseInstances:
        return extract_phrases(self.text.source, self.text.target, self.text.alignment, self.max_length)

    @override
    def spill_instances(self, partitioning: Partitioning) -> AbstractContextManager[list[SpillFile]]:
        key = self.max_length, partitioning.partition_count
        alignment = self.text.alignment
        if key not in self.cache:
            shards = make_slices(len(alignment), 1 + len(alignment) // partitioning.partition_count) or [slice(0, 0)]
            jobs = ((shard, alignment[shard], self.max_length) for shard in shards)
            self.cache[key] = list(
                partitioning.workspace.workers.map(_SpillWriter(self.text, partitioning).extract_shard, jobs)
            )
        return nullcontext(self.cache[key])


class Partitioning(NamedTuple):
    """How instances are spilled to disk.

    Attributes:
        workspace: The workers and the temporary directory.
        partition_count: The number of partitions.
        partition_size: The maximum number of instances that one job may hold in memory.
    """

    workspace: Workspace
    partition_count: int
    partition_size: int


def pack_instances(instances: PhraseInstances, dtype: np.dtype) -> np.ndarray:
    """Create records for spilling.

    Args:
        instances: The phrase pair instances.
        dtype: A record type that includes `INSTANCE_FIELDS`.

    Returns:
        A record for each instance. Its other fields are uninitialised.
    """
    records = np.empty(len(instances), dtype)
    records["sentence"] = instances.sentences
    records["spans"] = instances.packed_spans
    return records


def unpack_instances(records: np.ndarray) -> PhraseInstances:
    """Copy the instances out of spilled records.

    Args:
        records: Records that include `INSTANCE_FIELDS`.

    Returns:
        The phrase pair instances.
    """
    return PhraseInstances.from_packed(records["sentence"].copy(), records["spans"].copy())


class _SpillWriter:
    """Spills one text's instances by the hash of the target phrase. Hashes do not depend on the vocabulary."""

    def __init__(self, text: AlignedText, partitioning: Partitioning) -> None:
        self._corpora = text.source, text.target
        self._word_hashes = [corpus.format_vocabulary().compute_hashes() for corpus in self._corpora]
        self._partition_count = partitioning.partition_count
        self._directory = partitioning.workspace.temp_directory

    def extract_shard(self, job: tuple[slice, WordAlignment, int]) -> SpillFile:
        """Extract and spill the pairs of `job`: a range of sentences, their alignment and the maximum length."""
        shard, alignment, max_length = job
        source, target = self._corpora
        instances = extract_phrases(source[shard], target[shard], alignment, max_length)
        return self.write_instances(PhraseInstances(instances.sentences + shard.start, instances.spans))

    def write_instances(self, instances: PhraseInstances) -> SpillFile:
        """Spill `instances` with the hashes of their phrases."""
        records = pack_instances(instances, _HASHED_INSTANCE)
        records["source"] = self._hash_phrases(instances, side=0)
        records["target"] = self._hash_phrases(instances, side=1)
        # The hash's high half, as a fraction of 1, is scaled to the partitions. That is faster than a remainder.
        partitions = (records["target"] >> _HALF_HASH_BITS) * np.uint64(self._partition_count) >> _HALF_HASH_BITS
        return write_spill(self._directory, records, partitions.view(np.int64), self._partition_count)

    def _hash_phrases(self, instances: PhraseInstances, side: int) -> np.ndarray:
        corpus = self._corpora[side]
        starts = instances.get_start_offsets(side, corpus)
        ends = starts + instances.get_lengths(side)
        min_offset = starts.min(initial=len(corpus.ids))  # only the range of text that holds these phrases is hashed
        token_hashes = self._word_hashes[side][corpus.ids[min_offset : ends.max(initial=0)]]
        return hash_spans(token_hashes, starts - min_offset, ends - min_offset)
