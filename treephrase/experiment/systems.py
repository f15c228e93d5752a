"""Resolving system names and recipe overrides to the recipes of an experiment."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from moses_integration.runtime.validation import validate_choice
from parser.bundled_models import suggest_parser
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.experiment.setting_groups import CorpusSettings, ParsingSettings, TrainingSettings, TuningSettings
from treephrase.systems import (
    AUTO_TEACHER,
    DEFAULT_SYSTEMS,
    DISTILLED_SYSTEM,
    FALLBACK_SYSTEMS,
    SYSTEMS,
    TEACHER_SYSTEMS,
    Recipe,
    RecipeOverrides,
    build_recipes,
)
lazy from moses_integration.decoder.external_moses import find_moses
lazy from treephrase.neural.registry import has_rescorer


class CustomSystem(RecipeOverrides, total=False):
    """Overrides of the recipe of the named system `like`, which is ``tree`` by default."""

    like: str


@dataclass(frozen=True)
class SystemSelection:
    """The systems as the command line or an experiment file specifies them.

    Attributes:
        names: Named systems, or None for the default ones. With `custom` systems, None is only the baseline.
        overrides: Recipe fields that apply to all systems; the baseline takes only the general ones.
        custom: Additional systems by name.
    """

    names: Sequence[str] | None = None
    overrides: RecipeOverrides = field(default_factory=RecipeOverrides)
    custom: Mapping[str, CustomSystem] = field(default_factory=dict)


class ChosenSystems(NamedTuple):
    """The systems of an experiment.

    Attributes:
        recipes: The configuration of each system by name, the baseline first.
        omitted: The reason for each default system that cannot be built, by name.
    """

    recipes: dict[str, Recipe]
    omitted: dict[str, str]


@dataclass(frozen=True)
class SystemChooser:
    """Resolves a `SystemSelection` under the settings that determine which systems can be built.

    Attributes:
        corpus: Determines the languages.
        parsing: Determines which sides have trees.
        training: Determines whether an existing model is augmented, and whether there is text to distil from.
        tuning: Determines the decoder.
    """

    corpus: CorpusSettings
    parsing: ParsingSettings
    training: TrainingSettings
    tuning: TuningSettings

    def choose_systems(self, selection: SystemSelection) -> ChosenSystems:
        """Return the recipes of the selected systems.

        Tables that the experiment builds are smoothed unless overridden, since that gives the stronger baseline.

        Args:
            selection: The system names, recipe overrides and custom systems.

        Raises:
            ValidationError: If a name is unknown, or the overrides give an invalid recipe.
        """
        overrides = selection.overrides.copy()
        if not self.training.baseline:
            overrides.setdefault("smoothing", "good-turing")
        omitted: dict[str, str] = {}
        if selection.names is None and not selection.custom:
            names, omitted = self._choose_default_systems(overrides)
        else:
            names = [name for name in selection.names or () if name not in selection.custom]
        if (
            selection.names is None
            and self.training.source_text
            and not any(map(_is_distilled, selection.custom.values()))
        ):
            names.append(DISTILLED_SYSTEM)
        recipes = _build_named_recipes(names, overrides)
        recipes |= {name: _build_custom_recipe(name, custom, overrides) for name, custom in selection.custom.items()}
        return ChosenSystems(self._add_teachers(recipes, overrides), omitted)

    def _add_teachers(self, recipes: Mapping[str, Recipe], overrides: RecipeOverrides) -> dict[str, Recipe]:
        """Return `recipes` with each teacher resolved to a name, and inserted before its student if it is missing."""
        extended = {}
        for name, recipe in recipes.items():
            teacher = self._choose_teacher(overrides) if recipe.teacher == AUTO_TEACHER else recipe.teacher
            if teacher in SYSTEMS and teacher not in recipes:
                extended[teacher] = _build_named_recipe(teacher, overrides)
            extended[name] = replace(recipe, teacher=teacher)
        return extended

    def _choose_teacher(self, overrides: RecipeOverrides) -> str:
        """Return the first of `TEACHER_SYSTEMS` that can be built and can translate new text."""
        reason = None
        for name in TEACHER_SYSTEMS:
            reason = self._find_incompatibility(name, overrides)
            if not reason and not self._lacks_input_trees(SYSTEMS[name]):
                return name
        raise ValidationError(f"a distilled system needs the teacher {TEACHER_SYSTEMS[-1]}, but {reason}")

    def _lacks_input_trees(self, recipe: Recipe) -> bool:
        """Return whether `recipe` pre-orders by user-supplied trees, which do not cover the teacher's input."""
        return recipe.needs_source_trees and bool(self.parsing.input_trees)

    def validate_distillation(self, recipes: Mapping[str, Recipe]) -> None:
        """Validate that each distilled system has a teacher and source text, and that source text is used.

        Args:
            recipes: All systems of the experiment, by name.

        Raises:
            ValidationError: A teacher is missing or unusable, there is neither source text nor a source of trees, or
                `source_text` or `source_limit` applies to no system.
        """
        teachers = {name: recipe.teacher for name, recipe in recipes.items() if recipe.teacher}
        if not teachers and (self.training.source_text or self.training.source_limit):
            raise ValidationError(
                f"`source_text` and `source_limit` are for a distilled system; add {DISTILLED_SYSTEM} to `systems`"
            )
        candidates = [name for name in recipes if name not in teachers and not self._lacks_input_trees(recipes[name])]
        for name, teacher in teachers.items():
            if teacher not in candidates:
                raise ValidationError(
                    f"the teacher of the system {name} must be a system of this experiment that is not distilled and "
                    f"needs no `input_trees` ({', '.join(candidates) or 'there is none'}), got {teacher!r}"
                )
        source_lang = self.corpus.canonical_languages[Side.SOURCE]
        has_trees = self.parsing.source_trees or (teachers and self.parsing.find_parser(Side.SOURCE, source_lang))
        if teachers and not self.training.source_text and not has_trees:
            raise ValidationError(
                f"without `source_text`, the system {next(iter(teachers))} makes its text from the source trees, and "
                f"there is no parser for {source_lang}; {suggest_parser(source_lang)}"
            )

    def _choose_default_systems(self, overrides: RecipeOverrides) -> tuple[list[str], dict[str, str]]:
        """Return the default systems or their fallbacks that can be built, and the reason for each other one."""
        candidates = list(DEFAULT_SYSTEMS)
        omitted = {}
        for name in candidates:
            if reason := self._find_incompatibility(name, overrides):
                omitted[name] = reason
                candidates.extend([FALLBACK_SYSTEMS[name]] if name in FALLBACK_SYSTEMS else [])
        names = [name for name in candidates if name not in omitted]
        # If only the baseline remains, the overrides are invalid, and building the recipes raises their error.
        return list(DEFAULT_SYSTEMS) if names == ["baseline"] else names, omitted

    def _find_incompatibility(self, name: str, overrides: RecipeOverrides) -> str | None:
        """Return why the default system `name` cannot be built, as results.json records it, or None if it can."""
        recipe = SYSTEMS[name]
        languages = self.corpus.canonical_languages
        parsing = self.parsing
        if recipe.rewrite != "none" and self.training.baseline:
            return "it needs phrases extracted from pre-ordered text, which an existing `baseline` model lacks"
        if recipe.needs_source_trees and not parsing.input_trees:
            source_lang = languages[Side.SOURCE]
            if not parsing.find_parser(Side.SOURCE, source_lang):
                return f"it parses its input, and there is no parser for {source_lang}; {suggest_parser(source_lang)}"
            if parsing.source_trees:
                return "it needs trees like `source_trees` for the dev and test text too; pass them as `input_trees`"
        if recipe.needs_subtree_alignment and not any(
            parsing.trees[side] or parsing.find_parser(side, languages[side]) for side in Side
        ):
            return f"it needs trees, and neither language has a parser; {suggest_parser(*languages)}"
        if self._uses_moses2() and has_rescorer(recipe):
            return "it rescores n-best lists by their phrases, which moses2 does not list"
        try:
            _build_named_recipe(name, overrides)
        except ValueError as error:
            return f"with these options, {error}"
        return None

    def _uses_moses2(self) -> bool:
        with suppress(ValueError):  # an invalid installation is rejected when the experiment is resolved
            if self.tuning.moses:
                return find_moses(self.tuning.moses).name == "moses2"
        return False


def _is_distilled(custom: CustomSystem) -> bool:
    return bool(custom.get("teacher", custom.get("like") == DISTILLED_SYSTEM))


def _build_named_recipes(names: Sequence[str], overrides: RecipeOverrides) -> dict[str, Recipe]:
    """Return the recipes of the baseline and of the systems in `names`, with `overrides` applied."""
    recipes = {name: _build_named_recipe(name, overrides) for name in build_recipes(names)}
    if "combination" in overrides and not any(recipe.combines_sources for recipe in recipes.values()):
        build_recipes(names, **overrides)  # raises for a combination that applies to no system
    return recipes


def _build_named_recipe(name: str, overrides: RecipeOverrides) -> Recipe:
    """Apply `overrides` to a named system, except `combination` if the system has only one source of phrase pairs."""
    without_combination = overrides.copy()
    without_combination.pop("combination", None)
    uncombined = build_recipes([name], **without_combination)[name]
    return build_recipes([name], **overrides)[name] if uncombined.combines_sources else uncombined


def _build_custom_recipe(name: str, custom: CustomSystem, overrides: RecipeOverrides) -> Recipe:
    """Apply `overrides`, and then the fields of `custom`, to the named system that `custom` is based on."""
    if name in SYSTEMS:
        raise ValidationError(f"{name!r} is a named system; give the custom one another name")
    custom_overrides = custom.copy()
    like = custom_overrides.pop("like", "tree")
    try:
        validate_choice("like", like, SYSTEMS)
        return replace(_build_named_recipes([like], overrides)[like], **custom_overrides)  # type: ignore[misc]
    except ValueError as error:
        raise ValidationError(f"the custom system {name}: {error}") from None
