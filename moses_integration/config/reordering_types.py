"""The types of lexicalised reordering model, as Moses' training script and moses.ini name them.

>>> reordering_type = ReorderingType.parse("hier-mslr-bidirectional-fe-allff")
>>> reordering_type.name, reordering_type.n_scores
('hier-mslr-bidirectional-fe', 8)
>>> ReorderingType.parse("msd-f").name
'wbe-msd-backward-f'
"""

from dataclasses import dataclass

from moses_integration.runtime.validation import ValidationError

MONOTONE, SWAP, DISCONTINUOUS_LEFT, DISCONTINUOUS_RIGHT = range(4)
"""The orientations: the source position of a phrase relative to the phrase that precedes it in the target."""
N_ORIENTATIONS = 4

PREVIOUS, NEXT = range(2)
"""The neighbouring phrases in the target, relative to each of which a phrase has an orientation."""
N_NEIGHBORS = 2

DEFAULT_REORDERING = "wbe-msd-bidirectional-fe"

_UNITS = ("wbe", "phrase", "hier")
_CLASSES = {"msd": (0, 1, 2, 2), "mslr": (0, 1, 2, 3), "monotonicity": (0, 1, 1, 1), "leftright": (0, 1, 1, 0)}
_NEIGHBORS = {"backward": (PREVIOUS,), "forward": (NEXT,), "bidirectional": (PREVIOUS, NEXT)}
_FIELD_VALUES = {
    "unit": _UNITS,
    "scheme": tuple(_CLASSES),
    "direction": tuple(_NEIGHBORS),
    "condition": ("fe", "f"),
    "weights": ("allff", "collapseff"),
}


@dataclass(frozen=True)
class ReorderingType:
    """The configuration of a reordering table, whose entries have one score for each neighbour and orientation class.

    Attributes:
        scheme: Which orientations are distinguished: ``msd``, ``mslr``, ``monotonicity`` or ``leftright``.
        condition: ``fe`` for one entry for each phrase pair, or ``f`` for one for each source phrase.
        unit: What the neighbour is in training: a word (``wbe``), a ``phrase``, or a block of any size (``hier``).
        direction: Which neighbours are scored: ``backward``, ``forward`` or ``bidirectional``.
        weights: ``allff`` if the decoder has one weight for each score, or ``collapseff`` for one for each neighbour.
    """

    scheme: str
    condition: str
    unit: str = "wbe"
    direction: str = "backward"
    weights: str = "allff"

    @classmethod
    def parse(cls, text: str) -> ReorderingType:
        """Parse the name of a type.

        Args:
            text: The hyphen-separated field values. As in Moses, they may be in any order.

        Returns:
            The type.

        Raises:
            ValidationError: A value is unknown, a field is repeated, or the scheme or the condition is missing.
        """
        values = text.replace("unidirectional", "backward").split("-")
        fields = {field: value for value in values for field, allowed in _FIELD_VALUES.items() if value in allowed}
        if len(fields) != len(values) or not {"scheme", "condition"} <= fields.keys():
            syntax = "-".join("|".join(allowed) for allowed in list(_FIELD_VALUES.values())[:-1])
            raise ValidationError(f"unknown type of reordering {text!r}; expected {syntax}")
        return cls(**fields)

    @property
    def name(self) -> str:
        """The name as it appears in the table's file name."""
        return f"{self.unit}-{self.scheme}-{self.direction}-{self.condition}"

    @property
    def classes(self) -> tuple[int, ...]:
        """The class index of each of the four orientations."""
        return _CLASSES[self.scheme]

    @property
    def n_classes(self) -> int:
        """The number of orientation classes."""
        return max(self.classes) + 1

    @property
    def neighbors(self) -> tuple[int, ...]:
        """`PREVIOUS`, `NEXT` or both, in the order of the scores."""
        return _NEIGHBORS[self.direction]

    @property
    def n_scores(self) -> int:
        """The number of scores in a table entry."""
        return len(self.neighbors) * self.n_classes

    @property
    def n_weights(self) -> int:
        """The number of weights in moses.ini."""
        return self.n_scores if self.weights == "allff" else len(self.neighbors)

    @property
    def has_targets(self) -> bool:
        """Whether the table's entries have a target phrase."""
        return self.condition == "fe"

    @property
    def is_hierarchical(self) -> bool:
        """Whether orientations are relative to blocks of phrases."""
        return self.unit == "hier"


def parse_reordering_types(text: str) -> tuple[ReorderingType, ...]:
    """Parse the comma-separated types in `text`, without duplicates. ``distance`` has no table, and is skipped."""
    return tuple(dict.fromkeys(ReorderingType.parse(name) for name in text.split(",") if name != "distance"))
