"""The metadata in a moses.ini that says which scores of its phrase table indicate the models it was combined from.

>>> ProvenanceScores(4, ["a/moses.ini", "my b"], 1).to_metadata()
{'provenance-scores': '4:5', 'provenance-models': 'a/moses.ini,my%20b'}
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote

_SCORES_KEY = "provenance-scores"
_MODELS_KEY = "provenance-models"
PROVENANCE_KEYS = (_SCORES_KEY, _MODELS_KEY)


@dataclass(frozen=True)
class ProvenanceScores:
    """Consecutive indicator scores, each of which exceeds 1 if an entry comes from its model.

    Attributes:
        start: The index of the first indicator among the table's scores.
        models: The name of each model that was combined.
        indicator_count: The number of indicators, which belong to the last models. In a fill-up, the first model has
            none, and an entry is from that model if no indicator is set.
    """

    start: int
    models: Sequence[str]
    indicator_count: int

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], score_count: int) -> ProvenanceScores | None:
        """Parse the `metadata` of a moses.ini. Return None unless it fits a table with `score_count` scores."""
        if not (match := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", metadata.get(_SCORES_KEY, ""))):
            return None
        start, end = map(int, match.groups())
        models = [unquote(name) for name in metadata.get(_MODELS_KEY, "").split(",")]
        is_valid = start < end <= score_count and len(models) - (end - start) in (0, 1)
        return cls(start, models, end - start) if is_valid else None

    def to_metadata(self) -> dict[str, str]:
        """Return the items for `MosesConfig.metadata`."""
        return {
            _SCORES_KEY: f"{self.start}:{self.start + self.indicator_count}",
            _MODELS_KEY: ",".join(quote(os.fsencode(model)) for model in self.models),
        }

    def list_models(self, scores: Sequence[float]) -> list[str]:
        """Return the models that an entry with these `scores` comes from."""
        indicators = scores[self.start : self.start + self.indicator_count]
        models = self.models[-self.indicator_count :]
        return [model for model, score in zip(models, indicators, strict=True) if score > 1] or [self.models[0]]
