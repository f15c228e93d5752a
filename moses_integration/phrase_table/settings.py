"""The settings by which the counts of several phrase sources become the scores of a table."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from moses_integration.runtime.validation import ValidationError, validate_choice

Combination = Literal["counts", "two-tables", "fill-up", "interpolate"]
Smoothing = Literal["none", "good-turing", "kneser-ney"]
COMBINATIONS: tuple[Combination, ...] = get_args(Combination)
SMOOTHINGS: tuple[Smoothing, ...] = get_args(Smoothing)
TableCombination = Literal["interpolate", "counts", "fill-up"]
"""The methods by which several existing tables are combined."""
TABLE_COMBINATIONS: tuple[TableCombination, ...] = get_args(TableCombination)


@dataclass(frozen=True)
class PhraseScoring:
    """How phrase sources are combined, smoothed and pruned. The first source is the base, and the others are added.

    Attributes:
        combination: ``counts`` sums the weighted counts. ``two-tables`` writes one table for the base and one for the
            summed counts of the added sources. ``fill-up`` takes each entry from the first source that has the pair.
            ``interpolate`` mixes the sources' probabilities.
        provenance: Whether to append two scores, e or 1, for "only added" and "both in the base and added".
        smoothing: The discounting of the two phrase probabilities.
        min_count: Pairs with a lower weighted count are pruned.
        keep_length: Pairs with at most this many words on each side are exempt from `min_count`.
    """

    combination: Combination = "counts"
    provenance: bool = False
    smoothing: Smoothing = "none"
    min_count: float = 0.0
    keep_length: int = 0

    def __post_init__(self) -> None:
        validate_choice("combination", self.combination, COMBINATIONS)
        validate_choice("smoothing", self.smoothing, SMOOTHINGS)
        if not self.min_count >= 0:
            raise ValidationError(f"`min_count` must be at least 0, got {self.min_count}")
        if self.keep_length < 0:
            raise ValidationError(f"`keep_length` must be at least 0, got {self.keep_length}")

    @property
    def n_tables(self) -> int:
        """The number of phrase tables that are written."""
        return 2 if self.combination == "two-tables" else 1

    @property
    def n_provenance_scores(self) -> int:
        """The number of provenance scores that are appended to each entry."""
        return 2 if self.provenance else 0


@dataclass(frozen=True)
class SourcePruning:
    """The pruning of one phrase source. It removes no pair that another source contributes, and changes no score.

    Attributes:
        min_count: The source contributes a pair only if its unweighted count of the pair is at least this.
        keep_length: Pairs with at most this many words on each side are exempt from `min_count`.
        max_growth: The pruning is tightened until the table has at most this many entries per pair of the base.
    """

    min_count: int = 2
    keep_length: int = 0
    max_growth: float = float("inf")

    def tighten(self) -> SourcePruning:
        """Return the next stricter pruning: first exempt only word pairs, and then raise `min_count` by half."""
        if self.keep_length > 1:
            return replace(self, keep_length=1)
        return replace(self, min_count=self.min_count + max(1, self.min_count // 2))
