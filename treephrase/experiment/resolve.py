"""Resolving an experiment's settings against the hardware and the file system, before any stage is built."""

import errno
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from moses_integration.config.reader import build_default_config
from moses_integration.decoder.external_moses import find_moses
from moses_integration.decoder.model import validate_supported
from moses_integration.lm.kenlm_binary import read_validated_order
from moses_integration.phrase_table.reader import is_table
from moses_integration.runtime.io import StrPath
from moses_integration.text.tokenizer import TokenRules
from moses_integration.text.truecaser import detect_model_case
from treephrase.corpus.reader import read_parallel_text
from treephrase.defaults import Case, Side
from treephrase.errors import ValidationError
from treephrase.evaluation.wordnet import validate_wordnet_language
from treephrase.experiment.directory import validate_experiment_directory, validate_writable_directory
from treephrase.experiment.layout import ExperimentLayout
from treephrase.experiment.setting_groups import CorpusSettings
from treephrase.experiment.settings import Experiment
from treephrase.io.cluster import validate_dask_installed
from treephrase.io.temp_directory import parse_memory_size
from treephrase.model_directory import detect_token_rules
from treephrase.progress import Progress, resolve_thread_count
from treephrase.text.pipeline import TextPipeline
from treephrase.training.compatibility import find_decoder_incompatibilities
from treephrase.training.existing_model import ExistingModel
lazy from parser.common.devices import resolve_device, resolve_precision

_CASE_SAMPLE_LINES = 20_000


@dataclass(frozen=True)
class RuntimeOptions:
    """The hardware that an experiment runs on.

    Attributes:
        device: The device for neural networks.
        threads: The number of threads, or None for one per CPU.
        memory: A bound such as ``4G`` on the memory for counting.
        temp_dir: Where counts spill to disk, or None for the experiment's directory.
        scheduler: The address of a Dask scheduler, or None to run locally.
    """

    device: str = "auto"
    threads: int | None = None
    memory: str | None = None
    temp_dir: StrPath | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        resolve_thread_count(self.threads)
        parse_memory_size(self.memory)
        if self.temp_dir:
            validate_writable_directory(Path(self.temp_dir))
        if self.scheduler:
            validate_dask_installed()

    @property
    def local_device(self) -> str:
        """The device for work that runs locally. With a cluster, `device` need exist only on the workers."""
        return "auto" if self.scheduler else self.device


@dataclass(frozen=True)
class ResolvedExperiment:
    """An experiment, its directory, and the values that had to be detected before its stages can be built.

    Attributes:
        experiment: The settings. With an existing model, the recipes are adapted to that model.
        directory: The absolute path of the experiment's directory.
        runtime: The hardware options.
        existing_model: The model to augment, if any.
        case: The casing of all models.
        token_rules: The tokenisation of `existing_model`, which the corpus must follow; None without one.
        moses: The Moses executable, or None for the built-in decoder.
        precision: The parser's numeric precision on the requested device, or None if any device is acceptable.
    """

    experiment: Experiment
    directory: Path
    runtime: RuntimeOptions
    existing_model: ExistingModel | None
    case: Case
    token_rules: TokenRules | None
    moses: Path | None
    precision: str | None

    @property
    def layout(self) -> ExperimentLayout:
        """The paths in `directory`."""
        return ExperimentLayout(self.directory, self.experiment)

    @property
    def user_files(self) -> list[StrPath]:
        """All files that the experiment reads and does not write."""
        model_files = self.existing_model.config.list_files() if self.existing_model else []
        return [*self.experiment.input_files, *model_files, *self.experiment.parser_files]

    def with_train_size(self, size: int, subdirectory: str) -> ResolvedExperiment:
        """Return the point of the learning curve that has `size` training pairs, and its files in `subdirectory`."""
        return replace(
            self, experiment=replace(self.experiment, train_sizes=[size]), directory=self.directory / subdirectory
        )


def resolve_experiment(
    experiment: Experiment, output: StrPath, runtime: RuntimeOptions, progress: Progress
) -> ResolvedExperiment:
    """Validate all that can be validated without preparing the corpus. Nothing is written.

    Args:
        experiment: The settings.
        output: The experiment's directory.
        runtime: The hardware options.
        progress: Receives the tasks of reading an existing model.

    Returns:
        The resolved experiment.

    Raises:
        FileNotFoundError: An input file is missing.
        ValidationError: An input file, the existing model, the device or `output` is unusable.
    """
    directory = Path(output).absolute()
    for file in experiment.input_files:
        _validate_regular_file(Path(file))
    if experiment.comparison.wordnet:
        validate_wordnet_language(experiment.corpus.canonical_languages[Side.TARGET])
    moses = find_moses(experiment.tuning.moses) if experiment.tuning.moses else None

    existing_model = None
    if experiment.training.baseline:
        existing_model = _read_baseline(experiment, experiment.training.baseline, moses, runtime.threads, progress)
        recipes = {name: existing_model.adapt_recipe(recipe) for name, recipe in experiment.recipes.items()}
        experiment = experiment.replace_recipes(recipes)
    elif experiment.training.lm:
        language_model = Path(experiment.training.lm), read_validated_order(experiment.training.lm)
        if not moses:
            validate_supported(build_default_config([directory / "model" / "phrase-table.gz"], 4, None, language_model))

    rules = (
        detect_token_rules(existing_model.config, existing_model.table.word_counts[Side.SOURCE])
        if existing_model
        else None
    )
    case = experiment.corpus.case or (
        _detect_case(existing_model, experiment.corpus, rules) if existing_model else "lower"
    )
    resolved = ResolvedExperiment(
        experiment, directory, runtime, existing_model, case, rules, moses, _resolve_parser_precision(runtime)
    )
    validate_experiment_directory(directory, resolved.user_files)
    return resolved


def _validate_regular_file(file: Path) -> None:
    if not file.exists() and file != Path("-"):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(file))
    if not file.is_file():
        raise ValidationError(f"{file} is not a regular file; an experiment reads its inputs more than once")


def _read_baseline(
    experiment: Experiment, path: StrPath, moses: Path | None, threads: int | None, progress: Progress
) -> ExistingModel:
    """Read the existing model at `path`, and validate it against the experiment's recipes and decoder."""
    if is_table(path):
        raise ValidationError(f"`baseline` must be the moses.ini of a model, but {path} is a phrase table")
    recipes = {f"the system {name}": recipe for name, recipe in experiment.recipes.items()}
    return ExistingModel.read(
        path, recipes, threads, progress, partial(find_decoder_incompatibilities, recipes=recipes, moses=moses)
    )


def _detect_case(existing_model: ExistingModel, corpus: CorpusSettings, rules: TokenRules | None) -> Case:
    """Detect the casing of `existing_model` by comparing its vocabulary with the start of `corpus`."""
    text = read_parallel_text(corpus.source, corpus.target, (corpus.source_lang, corpus.target_lang), corpus.columns)
    pipeline = TextPipeline(corpus.languages, "keep", rules or TokenRules())
    source, target = (
        pipeline.tokenize(text.sides[side][:_CASE_SAMPLE_LINES], text.names[side], side, raw=not corpus.tokenized)
        for side in Side
    )
    vocabulary = existing_model.table.word_counts[Side.SOURCE] + existing_model.table.word_counts[Side.TARGET]
    return cast(Case, detect_model_case(vocabulary, source + target))


def _resolve_parser_precision(runtime: RuntimeOptions) -> str | None:
    """Return None for the device ``auto``: trees from any device are then reused, so an experiment is portable."""
    if runtime.device == "auto":
        return None
    if runtime.scheduler and runtime.device.partition(":")[0] == "cuda":  # only the workers need a GPU
        return "float32"

    return str(resolve_precision("auto", resolve_device(runtime.device))).removeprefix("torch.")
