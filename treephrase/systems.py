"""System configurations (`Recipe`) and the named systems.

The named systems are those of Tinsley, Hearne and Way (2009), and some that score higher.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, Unpack, get_args

from moses_integration.config.reordering_types import DEFAULT_REORDERING, parse_reordering_types
from moses_integration.phrase_table.settings import Combination, PhraseScoring, Smoothing
from moses_integration.runtime.validation import ValidationError, validate_choice, validate_range
lazy from moses_integration.runtime.io import StrPath

ExtractFrom = Literal["links", "treebank", "union", "none"]
TreebankPairs = Literal["all", "strict", "none"]
LexicalLinks = Literal["same", "links", "treebank", "union"]
PreorderingMode = Literal["none", "words", "trees"]
Context = Literal["none", "words"]
EXTRACT_FROM: tuple[ExtractFrom, ...] = get_args(ExtractFrom)
TREEBANK_PAIRS: tuple[TreebankPairs, ...] = get_args(TreebankPairs)
LEXICAL_LINKS: tuple[LexicalLinks, ...] = get_args(LexicalLinks)
PREORDERING_MODES: tuple[PreorderingMode, ...] = get_args(PreorderingMode)
CONTEXTS: tuple[Context, ...] = get_args(Context)
MAX_PHRASE_LENGTH = 100
MAX_CONTEXT_EPOCHS = 1_000

GENERAL_FIELDS = frozenset({"max_length", "reordering", "smoothing", "min_count", "keep_length"})
"""The fields that are independent of the treebank, and so apply to the baseline too."""

EXTRACTED_SOURCE = "extracted"
"""The name of the phrase source that `Recipe.extract_from` configures."""
TREEBANK_SOURCE = "treebank"
"""The name of the phrase source that `Recipe.treebank_pairs` configures."""

AUTO_TEACHER = "auto"
"""The value of `Recipe.teacher` that stands for the first of `TEACHER_SYSTEMS` that can be built."""
TEACHER_SYSTEMS = ("rewrite-context", "context")
DISTILLED_SYSTEM = "distilled"
"""The system that is added to the default ones when there is monolingual source text."""

_MAX_WEIGHT = 1_000_000
_DEFAULTS_OMITTED_FROM_KEY = {
    ("reordering", DEFAULT_REORDERING),
    ("extra_sources", ""),
    ("components", ""),
    ("teacher", ""),
}


@dataclass(frozen=True)
class Recipe(PhraseScoring):
    """The configuration of a system. The defaults are the system ``tree``; `PhraseScoring` has the other fields.

    Attributes:
        weight: The factor of the counts of the treebank's pairs and of the synthetic pairs.
        share: The total interpolation weight of the added sources, which they divide in proportion to their weights.
        extract_from: The word alignment for Moses' phrase extraction: the word aligner's (``links``), that of the
            ``treebank``, their ``union``, or ``none`` for no extraction.
        max_length: The maximum number of words in an extracted phrase.
        treebank_pairs: The aligned node pairs that are added as phrase pairs: ``all``, ``strict`` (more than one word
            on both sides) or ``none``.
        treebank_max_length: The maximum number of words in a treebank phrase, or None for no limit.
        lexical_links: The word alignment for the lexicons and the lexical weights; ``same`` is that of the extraction.
        rewrite: Pre-order and annotate the source text, in training and in translation, using its ``trees`` or only its
            ``words``; or ``none``.
        context: ``words`` scores each phrase pair in its sentence, by a network that encodes the source words; or
            ``none``.
        context_epochs: The context model's training epochs, or None to choose them by the size of the corpus.
        reordering: The types of the reordering tables, as Moses names them, separated by commas.
        extra_sources: Additional sources of phrase pairs in `treephrase.training.phrase_sources`, separated by commas.
            Each is ``NAME`` or ``NAME=WEIGHT``.
        components: The names of additional model components in `treephrase.neural.registry`, separated by commas.
        teacher: The system whose translations of monolingual text are added as synthetic phrase pairs and as a second
            language model, ``auto`` for the best context system, or empty for no distillation.

    Raises:
        ValidationError: A value is invalid, or two values conflict.
    """

    weight: float = 1.0
    share: float = 0.5
    extract_from: ExtractFrom = "links"
    max_length: int = 7
    treebank_pairs: TreebankPairs = "all"
    treebank_max_length: int | None = None
    lexical_links: LexicalLinks = "same"
    rewrite: PreorderingMode = "none"
    context: Context = "none"
    context_epochs: int | None = None
    reordering: str = DEFAULT_REORDERING
    extra_sources: str = ""
    components: str = ""
    teacher: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_weight("`weight`", self.weight)
        if not 0 < self.share < 1:
            raise ValidationError(f"`share` must be greater than 0 and less than 1, got {self.share}")
        validate_choice("extract_from", self.extract_from, EXTRACT_FROM)
        validate_choice("treebank_pairs", self.treebank_pairs, TREEBANK_PAIRS)
        validate_choice("lexical_links", self.lexical_links, LEXICAL_LINKS)
        validate_choice("rewrite", self.rewrite, PREORDERING_MODES)
        validate_choice("context", self.context, CONTEXTS)
        if any(reordering_type.weights != "allff" for reordering_type in parse_reordering_types(self.reordering)):
            raise ValidationError(f"`reordering` cannot build collapseff tables, got {self.reordering!r}")
        if self.context_epochs is not None:
            validate_range("context_epochs", self.context_epochs, 1, MAX_CONTEXT_EPOCHS)
        validate_range("max_length", self.max_length, 1, MAX_PHRASE_LENGTH)
        if self.treebank_max_length is not None and self.treebank_max_length < 1:
            raise ValidationError(f"`treebank_max_length` must be at least 1, got {self.treebank_max_length}")
        if self.teacher and (self.rewrite != "none" or self.component_names or self.extract_from == "none"):
            raise ValidationError(
                "a distilled system is a plain model with extracted phrase pairs, so it cannot take `rewrite`, "
                "`context`, `components` or `extract_from`=none"
            )
        if not self.adds_pairs and self.extract_from == "none":
            raise ValidationError(
                "a system needs phrase pairs, but `extract_from` and `treebank_pairs` are both 'none'"
            )
        if self.combination != "counts" and not self.combines_sources:
            raise ValidationError(
                f"`combination`={self.combination} needs both extracted phrase pairs and treebank pairs"
            )

    @property
    def source_weights(self) -> dict[str, float]:
        """The count weight of each phrase source by name, in order of precedence. The extracted pairs come first."""
        weights = {EXTRACTED_SOURCE: 1.0}
        if self.treebank_pairs != "none":
            weights[TREEBANK_SOURCE] = float(self.weight)
        for specification in self.extra_sources.replace(",", " ").split():
            name, weight = _parse_source(specification)
            if name in weights or name == TREEBANK_SOURCE:
                raise ValidationError(f"`extra_sources` must name distinct additional sources, got {name!r}")
            weights[name] = weight
        return weights

    @property
    def adds_pairs(self) -> bool:
        """Whether there is a phrase source besides the extracted pairs or the existing table."""
        return len(self.source_weights) > 1 or bool(self.teacher)

    @property
    def combines_sources(self) -> bool:
        """Whether pairs are added to extracted pairs or to an existing table, so that `combination` applies."""
        return self.adds_pairs and self.extract_from != "none"

    @property
    def component_names(self) -> list[str]:
        """The names of the system's model components. The public field `context` selects the context model."""
        names = self.components.replace(",", " ").split()
        return names if self.context == "none" else ["context", *names]

    @property
    def needs_subtree_alignment(self) -> bool:
        """Whether a treebank's subtree alignment is used, as phrase pairs or as a word alignment."""
        uses_word_alignment = bool({self.extract_from, self.lexical_links} & {"treebank", "union"})
        return self.treebank_pairs != "none" or uses_word_alignment

    @property
    def needs_source_trees(self) -> bool:
        """Whether the source text is pre-ordered by its trees."""
        return self.rewrite == "trees"

    def to_cache_key(self) -> dict[str, Any]:
        """Return the fields of a stage's cache key. Those that older keys lack are omitted at their defaults."""
        return {name: value for name, value in vars(self).items() if (name, value) not in _DEFAULTS_OMITTED_FROM_KEY}


class RecipeOverrides(TypedDict, total=False):
    """Keyword arguments that replace the `Recipe` fields of the same names."""

    combination: Combination
    weight: float
    share: float
    provenance: bool
    smoothing: Smoothing
    min_count: float
    keep_length: int
    extract_from: ExtractFrom
    max_length: int
    treebank_pairs: TreebankPairs
    treebank_max_length: int | None
    lexical_links: LexicalLinks
    rewrite: PreorderingMode
    context: Context
    context_epochs: int | None
    reordering: str
    extra_sources: str
    components: str
    teacher: str


def _parse_source(specification: str) -> tuple[str, float]:
    """Split ``NAME`` or ``NAME=WEIGHT`` into the name and the weight, which defaults to 1."""
    name, separator, text = specification.partition("=")
    try:
        weight = float(text) if separator else 1.0
    except ValueError:
        raise ValidationError(f"`extra_sources` takes NAME or NAME=WEIGHT, got {specification!r}") from None
    _validate_weight(f"the weight of {name!r} in `extra_sources`", weight)
    return name, weight


def _validate_weight(description: str, weight: float) -> None:
    if not 0 < weight <= _MAX_WEIGHT:
        raise ValidationError(f"{description} must be greater than 0 and at most {_MAX_WEIGHT}, got {weight}")


PAPER: Mapping[str, Recipe] = {
    "baseline": Recipe(treebank_pairs="none"),
    "tree": Recipe(),
    "tree-only": Recipe(extract_from="none"),
    "strict": Recipe(treebank_pairs="strict"),
    "tree-x2": Recipe(weight=2),
    "tree-x3": Recipe(weight=3),
    "tree-x5": Recipe(weight=5),
    "two-tables": Recipe(combination="two-tables"),
    "tree-max7": Recipe(treebank_max_length=7),
    "tbx": Recipe(extract_from="treebank", treebank_pairs="none"),
    "tbx-tree": Recipe(extract_from="treebank"),
    "unionx": Recipe(extract_from="union", treebank_pairs="none"),
    "unionx-tree": Recipe(extract_from="union"),
    "tb-words": Recipe(lexical_links="treebank"),
    "union-words": Recipe(lexical_links="union"),
}
SYSTEMS: Mapping[str, Recipe] = {
    **PAPER,
    "rewrite": Recipe(treebank_pairs="none", rewrite="trees"),
    "rewrite-small": Recipe(treebank_pairs="none", rewrite="trees", min_count=2, keep_length=2),
    "rewrite-words": Recipe(treebank_pairs="none", rewrite="words"),
    "context": Recipe(treebank_pairs="none", context="words"),
    "rewrite-context": Recipe(treebank_pairs="none", rewrite="trees", context="words"),
    DISTILLED_SYSTEM: Recipe(treebank_pairs="none", teacher=AUTO_TEACHER),
}
DEFAULT_SYSTEMS = ("baseline", "tree", "strict", "rewrite-context")
FALLBACK_SYSTEMS = {"rewrite-context": "context", "context": "rewrite"}
"""The system that replaces a default system that cannot be built."""


def recipe(system: str | Recipe = "tree", **changes: Unpack[RecipeOverrides]) -> Recipe:
    """Return a system's recipe with some fields replaced.

    Args:
        system: A name in `SYSTEMS`, or a recipe.
        **changes: The new values of `Recipe` fields.

    Returns:
        The modified copy.

    Raises:
        ValidationError: `system` is unknown, or a value is invalid.
    """
    if isinstance(system, str):
        validate_choice("system", system, SYSTEMS)
        system = SYSTEMS[system]
    return replace(system, **changes)


def build_recipes(names: Iterable[str], **changes: Unpack[RecipeOverrides]) -> dict[str, Recipe]:
    """Return the recipes of the baseline and of the named systems.

    Args:
        names: Names in `SYSTEMS`. ``paper`` stands for the fifteen in `PAPER`.
        **changes: The new values of `Recipe` fields. The baseline takes only those in `GENERAL_FIELDS`, and only a
            distilled system takes `teacher`.

    Returns:
        The recipes by name, the baseline first.

    Raises:
        ValidationError: A name is unknown, or a value is invalid.
    """
    expanded = [system for name in names for system in (PAPER if name == "paper" else [name])]
    general_changes: dict[str, Any] = {field: value for field, value in changes.items() if field in GENERAL_FIELDS}
    undistilled_changes: dict[str, Any] = {field: value for field, value in changes.items() if field != "teacher"}
    other_recipes = {
        name: recipe(name, **(changes if recipe(name).teacher else undistilled_changes))
        for name in expanded
        if name != "baseline"
    }
    return {"baseline": recipe("baseline", **general_changes), **other_recipes}


def get_default_build_system(treebank: StrPath | None) -> str:
    """Return the name of the system that `build_table` builds unless another is given.

    Args:
        treebank: The treebank file, if any.

    Returns:
        ``tree`` with a treebank, else ``baseline``.
    """
    return "tree" if treebank else "baseline"


def get_default_augment_system(
    treebank: StrPath | None,
    corpus: Sequence[StrPath] | None,
    source_text: Sequence[StrPath] = (),
    glossary: StrPath | None = None,
) -> str:
    """Return the name of the system that `augment` builds unless another is given.

    Args:
        treebank: The treebank file, if any.
        corpus: The source and target files of the model's corpus, if any.
        source_text: The files of monolingual source text, if any.
        glossary: The glossary file, if any.

    Returns:
        ``distilled`` with source text, ``context`` with a corpus and no treebank, ``baseline`` with only a glossary,
        else ``tree``.
    """
    if source_text:
        return DISTILLED_SYSTEM
    if glossary and not (treebank or corpus):
        return "baseline"
    return "context" if corpus and not treebank else "tree"
