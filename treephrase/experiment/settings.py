"""`Experiment`: all settings that determine an experiment's results."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path

from moses_integration.alignment.heuristics import DEFAULT_HEURISTIC, Heuristic
from moses_integration.decoder.settings import DEFAULT_POP_LIMIT
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.validation import suggest_choice, validate_choice
from parser.bundled_models import suggest_parser
from treephrase.defaults import (
    DEFAULT_ITERATIONS,
    DEFAULT_METRICS,
    DEFAULT_OPTIMIZER,
    DEFAULT_RESAMPLES,
    DEFAULT_RUNS,
    DEFAULT_SIGNIFICANCE_TEST,
    MAX_SENTENCE_TOKENS,
    Case,
    MetricName,
    Optimizer,
    Side,
    SignificanceTest,
)
from treephrase.errors import ValidationError
from treephrase.evaluation.significance import EvaluationSettings
from treephrase.evaluation.wordnet import list_wordnet_files
from treephrase.experiment.setting_groups import (
    CorpusSettings,
    ParsingSettings,
    TrainingSettings,
    TuningSettings,
    validate_name,
)
from treephrase.experiment.systems import ChosenSystems, SystemChooser, SystemSelection
from treephrase.io.atomic import to_path_list
from treephrase.parsing.options import resolve_analysis_parser
from treephrase.systems import Recipe
lazy from moses_integration.alignment.lexicon import find_lexicon_files

PLAIN_MODEL_DIRECTORY = "model"
PREORDERING_MODEL_DIRECTORY = "rewriting-model"
CONTEXT_MODEL_DIRECTORY = "context-model"
MODEL_DIRECTORIES = PLAIN_MODEL_DIRECTORY, PREORDERING_MODEL_DIRECTORY, CONTEXT_MODEL_DIRECTORY

RunFiles = StrPath | Sequence[StrPath]
"""A system's translation of a test set, or one translation per tuning run."""


@dataclass(frozen=True)
class Experiment:
    """A corpus, and the systems to compare on it. Only the two files and their languages are required.

    The constructor has a keyword for each option of ``treephrase run`` that determines results. It composes them into
    the groups `corpus`, `parsing`, `training`, `tuning` and `comparison`, and validates what spans several groups.

    Args:
        source: The source side of the corpus, or a file with both sides, such as TMX or a table.
        target: The target side, or None if `source` has both.
        source_lang: The source language.
        target_lang: The target language.
        tokenized: Whether all text is tokenised already.
        dev: The source and reference files of the dev set. By default it is sampled from the corpus.
        test: The source file and the reference files of the main test set. By default it is sampled too.
        tests: Additional test sets by name. With these, no test set is sampled unless `test_size` is given.
        dev_size: The number of sentence pairs in a sampled dev set.
        test_size: The number of sentence pairs in a sampled test set.
        case: The casing of the models; by default ``lower``, or that of the `baseline` model.
        max_tokens: Training pairs with a longer side are dropped.
        train_sizes: The training sizes of a learning curve. The largest is that of the experiment itself.
        columns: The source and target columns of a table, by number or heading.
        trust_input: Whether to skip the statistical validation of the input files.
        extra_corpus: Further training corpora, each a source and a target file, or one file with both sides. `links`
            and the trees then cover the main corpus and these, in order.
        source_parser: A parser file, a bundled parser's language, ``spacy:NAME`` or ``none``; by default the
            language's bundled parser, if any.
        target_parser: Likewise for the target side.
        source_trees: One tree per line of `source`, instead of its parser.
        target_trees: One tree per line of `target`, instead of its parser.
        input_trees: Trees of the dev and test sources, in any order. With them, pre-ordering needs no parser.
        links: A word alignment of the corpus, instead of the word aligner.
        heuristic: The word aligner's symmetrization heuristic.
        lex: The path prefix of lexical translation tables to use.
        lm: A language model to use, instead of training one.
        lm_text: Additional target text to train the language model on.
        source_text: Files of monolingual source text, which the teacher of a distilled system translates.
        source_limit: The maximum number of sentences that the teacher translates; by default five per training pair.
        baseline: The moses.ini of an existing model, which is augmented and not retrained.
        moses: A Moses installation to decode with.
        optimizer: The tuning algorithm.
        runs: The number of tuning runs per system.
        iterations: The maximum number of iterations per tuning run.
        pop_limit: The decoder's cube pruning pop limit.
        metrics: The metrics. The first one ranks the systems.
        significance: The significance test.
        compare_with: The system that the others are tested against; by default the first.
        resamples: The number of resamples or trials of the significance test.
        wordnet: The WordNet directory, for METEOR's English synonyms.
        seed: The seed of all random choices.
        systems: System names, a `SystemSelection`, or configurations by name with the baseline first. By default,
            the default systems that these settings allow.
        outside: By name, an external system's translations of the main test set, or its translations by test set.
        export: Systems, or ``all``, whose unfiltered model is written in addition to those of the best systems.
        lowercase: Whether scores ignore case, as they always do for the tokens of lower-cased models.
        glossary: A TSV, CSV or TBX file of terms, which every trained system must use in its test translations.
        left_out: For the report: if `systems` has the default systems as recipes, the reason for each omitted one.

    Raises:
        ValidationError: If a value is invalid, or two values conflict.
    """

    source: StrPath
    target: StrPath | None
    source_lang: str
    target_lang: str
    tokenized: bool = False
    dev: Sequence[StrPath] | None = None
    test: Sequence[StrPath] | None = None
    tests: Mapping[str, Sequence[StrPath]] = field(default_factory=dict)
    dev_size: int | None = None
    test_size: int | None = None
    case: Case | None = None
    max_tokens: int = MAX_SENTENCE_TOKENS
    train_sizes: Sequence[int] = ()
    _: KW_ONLY
    columns: Sequence[str] = ()
    trust_input: bool = False
    extra_corpus: Sequence[Sequence[StrPath]] = ()
    source_parser: StrPath | None = None
    target_parser: StrPath | None = None
    source_trees: StrPath | None = None
    target_trees: StrPath | None = None
    input_trees: Sequence[StrPath] = ()
    links: StrPath | None = None
    heuristic: Heuristic = DEFAULT_HEURISTIC
    lex: StrPath | None = None
    lm: StrPath | None = None
    lm_text: StrPath | None = None
    source_text: StrPath | Sequence[StrPath] = ()
    source_limit: int | None = None
    baseline: StrPath | None = None
    moses: StrPath | None = None
    optimizer: Optimizer = DEFAULT_OPTIMIZER
    runs: int = DEFAULT_RUNS
    iterations: int = DEFAULT_ITERATIONS
    pop_limit: int = DEFAULT_POP_LIMIT
    metrics: Sequence[MetricName] = DEFAULT_METRICS
    significance: SignificanceTest = DEFAULT_SIGNIFICANCE_TEST
    compare_with: str | None = None
    resamples: int = DEFAULT_RESAMPLES
    wordnet: StrPath | None = None
    seed: int = 1
    systems: Sequence[str] | Mapping[str, Recipe] | SystemSelection | None = None
    outside: Mapping[str, RunFiles | Mapping[str, RunFiles]] = field(default_factory=dict)
    export: Sequence[str] = ()
    lowercase: bool = False
    glossary: StrPath | None = None
    left_out: Mapping[str, str] = field(default_factory=dict)

    corpus: CorpusSettings = field(init=False, repr=False, compare=False)
    parsing: ParsingSettings = field(init=False, repr=False, compare=False)
    training: TrainingSettings = field(init=False, repr=False, compare=False)
    tuning: TuningSettings = field(init=False, repr=False, compare=False)
    comparison: EvaluationSettings = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._compose_groups()
        self._validate_training()
        self._validate_systems()
        self._validate_external_systems()
        self._validate_parsers()

    def _compose_groups(self) -> None:
        groups = {
            "corpus": CorpusSettings(
                source=self.source,
                target=self.target,
                source_lang=self.source_lang,
                target_lang=self.target_lang,
                tokenized=self.tokenized,
                dev=self.dev,
                test=self.test,
                tests=self.tests,
                dev_size=self.dev_size,
                test_size=self.test_size,
                case=self.case,
                max_tokens=self.max_tokens,
                train_sizes=self.train_sizes,
                columns=self.columns,
                trust_input=self.trust_input,
                extra_corpus=self.extra_corpus,
            ),
            "parsing": ParsingSettings(
                source_parser=self.source_parser,
                target_parser=self.target_parser,
                source_trees=self.source_trees,
                target_trees=self.target_trees,
                input_trees=self.input_trees,
            ),
            "training": TrainingSettings(
                links=self.links,
                heuristic=self.heuristic,
                lex=self.lex,
                lm=self.lm,
                lm_text=self.lm_text,
                source_text=tuple(to_path_list(self.source_text)),
                source_limit=self.source_limit,
                baseline=self.baseline,
            ),
            "tuning": TuningSettings(
                moses=self.moses,
                optimizer=self.optimizer,
                runs=self.runs,
                iterations=self.iterations,
                pop_limit=self.pop_limit,
            ),
            "comparison": EvaluationSettings(
                metrics=self.metrics,
                significance=self.significance,
                compare_with=self.compare_with,
                resamples=self.resamples,
                wordnet=self.wordnet,
                seed=self.seed,
            ),
        }
        for name, group in groups.items():
            object.__setattr__(self, name, group)  # the dataclass is frozen

    def _validate_training(self) -> None:
        if self.links and not self.tokenized:
            raise ValidationError("a word alignment refers to tokens, so `links` requires `tokenized`=True")
        if self.baseline and self.train_sizes:
            raise ValidationError(
                "a `baseline` model is not retrained, so it has no learning curve; omit `train_sizes`"
            )
        if self.baseline and self.extra_corpus:
            raise ValidationError(
                "a `baseline` model is not retrained, so it takes no `extra_corpus`; "
                "train a model on that corpus, and merge the two with combine"
            )
        if self.baseline and not (self.dev and all(self.test_files.values())):
            raise ValidationError(
                "with `baseline`, give `dev` and `test`: the model has seen any pairs sampled from its own corpus"
            )

    def _validate_systems(self) -> None:
        if not self.recipes:
            raise ValidationError("an experiment needs at least one system")
        for name in self.recipes:
            validate_name(name)
        SystemChooser(self.corpus, self.parsing, self.training, self.tuning).validate_distillation(self.recipes)
        if self.compare_with is not None:
            validate_choice("compare_with", self.compare_with, self.recipes)
        for name in self.export:
            validate_choice("export", name, [*self.recipes, "all"])

    def _validate_external_systems(self) -> None:
        for name, by_test in self._external_files.items():
            validate_name(name)
            if name in self.recipes:
                raise ValidationError(f"{name!r} is a system of this experiment; use another name in `outside`")
            if not by_test or not all(by_test.values()):
                raise ValidationError(f"the system {name!r} in `outside` needs a file of translations")
            for test, runs in by_test.items():
                if test not in self.test_files:
                    suggestion = suggest_choice(test, self.test_files)
                    raise ValidationError(
                        f"the system {name!r} in `outside` has an unknown test set {test!r}; {suggestion}"
                    )
                self.comparison.validate_run_counts([self.runs, len(runs)])

    def _validate_parsers(self) -> None:
        languages = self.corpus.canonical_languages
        if self.needs_treebank and not self.sides_with_trees:
            raise ValidationError(
                f"there is no parser for {' or '.join(languages)}; {suggest_parser(*languages)}. "
                "Trees for one side are sufficient, train-parser trains a parser, and the system context needs no trees"
            )
        for name, recipe in self.recipes.items():
            if recipe.needs_source_trees and not self.find_parser(Side.SOURCE):
                raise ValidationError(
                    f"the system {name} parses its input, and there is no parser for {languages[Side.SOURCE]}; "
                    f"{suggest_parser(languages[Side.SOURCE])}. The system rewrite-words needs no parser"
                )

    @cached_property
    def chosen_systems(self) -> ChosenSystems:
        """The recipes that `systems` stands for, and the default systems that are omitted."""
        if isinstance(self.systems, Mapping):
            omitted = {name: reason for name, reason in self.left_out.items() if name not in self.systems}
            return ChosenSystems(dict(self.systems), omitted)
        selection = self.systems if isinstance(self.systems, SystemSelection) else SystemSelection(self.systems)
        return SystemChooser(self.corpus, self.parsing, self.training, self.tuning).choose_systems(selection)

    @property
    def recipes(self) -> Mapping[str, Recipe]:
        """The recipes by system name, the baseline first."""
        return self.chosen_systems.recipes

    def replace_recipes(self, recipes: Mapping[str, Recipe]) -> Experiment:
        """Return a copy with explicit recipes, which still reports why default systems are omitted.

        Args:
            recipes: The recipes by system name, the baseline first.
        """
        return replace(self, systems=recipes, left_out=self.chosen_systems.omitted)

    def get_options(self) -> dict[str, object]:
        """Return the constructor keywords that reproduce the results, as experiment.json records them."""
        options = {option.name: getattr(self, option.name) for option in fields(self) if option.init}
        del options["left_out"]
        return options | {"tests": dict(self.tests), "systems": dict(self.recipes)}

    @property
    def languages(self) -> tuple[str, str]:
        """The source and target language codes without a region, as in file names."""
        return self.corpus.languages

    @property
    def test_files(self) -> dict[str, Sequence[StrPath]]:
        """The source and reference files by test set, the main set first. A sampled set has no files."""
        return self.corpus.test_files

    @property
    def _external_files(self) -> dict[str, dict[str, list[StrPath]]]:
        """The translations in `outside`, by system name and then by test set, with one file per run."""
        main_test = next(iter(self.test_files))
        by_system = {
            name: files if isinstance(files, Mapping) else {main_test: files} for name, files in self.outside.items()
        }
        return {name: {test: to_path_list(runs) for test, runs in files.items()} for name, files in by_system.items()}

    def get_external_translations(self, test: str) -> dict[str, list[StrPath]]:
        """Return, for each external system that translated a test set, one file per run.

        Args:
            test: The name of the test set.
        """
        return {name: by_test[test] for name, by_test in self._external_files.items() if test in by_test}

    @property
    def needs_treebank(self) -> bool:
        """Whether any system uses subtree alignments."""
        return any(recipe.needs_subtree_alignment for recipe in self.recipes.values())

    @property
    def needs_source_trees(self) -> bool:
        """Whether any system pre-orders its input by trees."""
        return any(recipe.needs_source_trees for recipe in self.recipes.values())

    @property
    def sides_with_trees(self) -> list[Side]:
        """The sides whose trees a system needs, and that have user-supplied trees or a parser."""
        substitutes_subtrees = not self.training.source_text and any(recipe.teacher for recipe in self.recipes.values())
        needs_source = self.needs_source_trees or substitutes_subtrees
        needed = list(Side) if self.needs_treebank else [Side.SOURCE] if needs_source else []
        return [side for side in needed if self.parsing.trees[side] or self.find_parser(side)]

    def find_parser(self, side: Side) -> Path | None:
        """Return the parser file of one side, or None if it has no parser.

        Args:
            side: The source or the target side.
        """
        return self.parsing.find_parser(side, self.corpus.canonical_languages[side])

    @property
    def analysis_parser(self) -> Path | None:
        """The file of the parser for the error analysis, if any."""
        return resolve_analysis_parser(self.target_parser, self.corpus.canonical_languages[Side.TARGET])

    @property
    def parser_files(self) -> list[Path]:
        """The files of the parsers that parse the corpus, a system's input or the reference."""
        sides = {side for side in self.sides_with_trees if not self.parsing.trees[side]}
        if self.needs_source_trees:
            sides.add(Side.SOURCE)
        return list(dict.fromkeys(filter(None, [*map(self.find_parser, sorted(sides)), self.analysis_parser])))

    @property
    def tuning_seeds(self) -> list[int]:
        """The seed of each tuning run."""
        return list(range(self.seed, self.seed + self.runs))

    @property
    def input_files(self) -> list[StrPath]:
        """The user's input files, except parsers and the files that a moses.ini names."""
        tests = [file for files in self.test_files.values() for file in files]
        external = [file for by_test in self._external_files.values() for runs in by_test.values() for file in runs]
        extra_corpora = [file for files in self.extra_corpus for file in files]
        text_files = [
            self.source,
            self.target,
            *extra_corpora,
            *(self.dev or ()),
            *tests,
            *external,
            *self.training.source_text,
        ]
        other_files = [
            self.links,
            *self.parsing.trees,
            *self.input_trees,
            self.lm,
            self.lm_text,
            self.baseline,
            self.glossary,
        ]
        return [
            file
            for file in [*text_files, *other_files, *find_lexicon_files(self.lex), *list_wordnet_files(self.wordnet)]
            if file
        ]
