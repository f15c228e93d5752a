"""The names of Moses' symmetrization heuristics."""

from typing import Final, Literal, get_args

Heuristic = Literal[
    "grow-diag-final",
    "grow-diag-final-and",
    "grow-diag",
    "grow-final",
    "grow",
    "intersection",
    "union",
    "srctotgt",
    "tgttosrc",
]
HEURISTICS: tuple[Heuristic, ...] = get_args(Heuristic)
DEFAULT_HEURISTIC: Final = "grow-diag-final"
