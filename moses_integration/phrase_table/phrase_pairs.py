"""Blocks of distinct phrase pairs with their counts, and the statistics of a phrase table.

Throughout this package, f is the source phrase and e the target phrase. The statistics are those of Tables 3 and 9 in
Tinsley, Hearne and Way (2009).
"""

from dataclasses import asdict, astuple, dataclass

import numpy as np

from moses_integration.runtime.string_array import StringArray

BASE = 0
"""The provenance of a count is the index of its phrase source. The first is the base, and all others are added."""

TARGET_COUNT, SOURCE_COUNT, PAIR_COUNT = range(3)
"""The indexes of c(e), c(f) and c(f,e) among the counts of a table entry."""
N_COUNTS = 3

N_STANDARD_SCORES = 4
"""The scores of an entry begin with p(f|e), lex(f|e), p(e|f) and lex(e|f)."""
PROBABILITY_SCORES = [0, 2]
LEXICAL_SCORES = [1, 3]


@dataclass(frozen=True)
class PhrasePairs:
    """A block of distinct phrase pairs. All strings are formatted as they will be written.

    Attributes:
        source: The source phrases.
        target: The target phrases.
        alignment: The phrase-internal alignments.
        counts: The unweighted counts, float64 [pairs, provenance, (c(e), c(f), c(f,e))].
        lexical_weights: float64 [pairs, (lex(f|e), lex(e|f))].
        extra_scores: The scores to write after the four standard ones, float64 [pairs, scores].
        trailing_fields: The text after the counts in an existing table: sparse features and properties.
    """

    source: StringArray
    target: StringArray
    alignment: StringArray
    counts: np.ndarray
    lexical_weights: np.ndarray
    extra_scores: np.ndarray
    trailing_fields: StringArray | None = None

    def __len__(self) -> int:
        return len(self.source)


def compute_max_lengths(source: StringArray, target: StringArray) -> np.ndarray:
    """Return the number of words on the longer side of each pair of a `source` and a `target` phrase."""
    return np.maximum(*(np.diff(phrases.split_tokens()[1]) for phrases in (source, target)))


def split_base_counts(pair_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Separate the base's counts from those of the added sources.

    Args:
        pair_counts: c(f,e), [pairs, provenance].

    Returns:
        The base's count of each pair, and the sum of the added sources' counts.
    """
    base, *added = pair_counts.T
    return base, sum(added, np.zeros_like(base))


@dataclass(frozen=True)
class TableStatistics:
    """The number of phrase pairs in a table by provenance. Tokens are instances, and types are distinct pairs.

    Attributes:
        base_tokens: The instances of the base, or None for an existing table that stores no counts.
        base_types: The distinct pairs of the base.
        added_tokens: The instances of the added sources.
        added_types: The distinct pairs of the added sources.
        shared_types: The distinct pairs that are both in the base and added.
        added_word_tokens: The added instances with one word on each side.
        added_word_types: The distinct added pairs with one word on each side.
        rows: The number of phrase table entries after pruning.
    """

    base_tokens: int | None
    base_types: int
    added_tokens: int
    added_types: int
    shared_types: int
    added_word_tokens: int
    added_word_types: int
    rows: int

    def __add__(self, other: TableStatistics) -> TableStatistics:
        return TableStatistics(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def to_dict(self) -> dict[str, float | None]:
        """Return the fields, and the percentages of added types that are new and added tokens that are word pairs."""
        return asdict(self) | {
            "new_percent": 100 * (self.added_types - self.shared_types) / max(self.added_types, 1),
            "word_pair_percent": 100 * self.added_word_tokens / max(self.added_tokens, 1),
        }

    @classmethod
    def from_counts(cls, pair_counts: np.ndarray, lengths: np.ndarray, entry_count: int) -> TableStatistics:
        """Compute the statistics of some distinct pairs.

        Args:
            pair_counts: c(f,e), [pairs, provenance].
            lengths: The number of words on each pair's longer side.
            entry_count: The number of table entries that these pairs have after pruning.

        Returns:
            The statistics, which may be added to those of other pairs.
        """
        base, added = split_base_counts(pair_counts)
        is_word_pair = lengths == 1
        return cls(
            base_tokens=round(base.sum()),
            base_types=int(np.count_nonzero(base)),
            added_tokens=round(added.sum()),
            added_types=int(np.count_nonzero(added)),
            shared_types=int(np.count_nonzero((base > 0) & (added > 0))),
            added_word_tokens=round(added[is_word_pair].sum()),
            added_word_types=int(np.count_nonzero(added[is_word_pair])),
            rows=entry_count,
        )
