"""The stages that train the language model, unless the user supplies one, and one for each extra corpus."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.lm.kenlm_binary import read_validated_order
from moses_integration.runtime.executor import Workers
from moses_integration.runtime.io import StrPath, read_lines
from moses_integration.text.corpus import Corpus, find_near_duplicates
from treephrase.corpus.wmt import parse_text_variant
from treephrase.defaults import LM_ORDER, Side
from treephrase.experiment.layout import FILTERED_DIRECTORY
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import Stage, StageResources
from treephrase.experiment.stages.corpus import PipelineFiles, get_pipeline_files
from treephrase.model_directory import CONFIG_NAME
from treephrase.progress import Progress
from treephrase.text.prepared_corpus import read_corpus_sizes
from treephrase.training import distill
from treephrase.training.language_model import write_lm


class LanguageModelSettings(NamedTuple):
    """The settings of the language model.

    Attributes:
        order: The n-gram order.
        raw: Whether the additional text is untokenised, or None without additional text.
    """

    order: int
    raw: bool | None


class ExtraTextFiles(NamedTuple):
    """The user's additional target text, and the references that must be excluded from it.

    Attributes:
        text: The additional text.
        dev_reference: The tokenised reference of the dev set.
        test_references: All test references, before preprocessing.
        pipeline: The text pipeline.
    """

    text: StrPath
    dev_reference: Path
    test_references: Sequence[StrPath]
    pipeline: PipelineFiles


class LanguageModelInputs(NamedTuple):
    """The training text of the language model.

    Attributes:
        training: The target side of the training corpus.
        extra_text: One element if there is additional text, and otherwise none.
        sizes: With extra corpora, the file with the size of each corpus in `training`, and otherwise nothing.
    """

    training: Path
    extra_text: list[ExtraTextFiles]
    sizes: list[Path]


def build_stages(resolved: ResolvedExperiment) -> Iterator[Stage]:
    """Yield the stages that train the main language model of `resolved`, unless it has one, and the extra corpora's."""
    experiment = resolved.experiment
    layout = resolved.layout
    sizes = [layout.corpus.sizes_path] if experiment.corpus.extra_corpus else []
    inputs = LanguageModelInputs(layout.corpus.get_text_path("train", Side.TARGET), [], sizes)
    tuned_configs = list(resolved.directory.glob(f"systems/*/{FILTERED_DIRECTORY}/{CONFIG_NAME}"))
    for corpus_index, path in enumerate(_list_extra_corpus_models(resolved), 1):
        name = f"language-model extra-{corpus_index}"
        yield Stage(
            name, 1, (LM_ORDER, corpus_index), inputs, path, _train_extra_corpus_model, invalidates=tuned_configs
        )
    if resolved.existing_model or experiment.training.lm:
        return
    settings = LanguageModelSettings(LM_ORDER, None)
    if experiment.training.lm_text:
        references = [file for test in layout.test_sets for file in test.references]
        extra_text = ExtraTextFiles(
            experiment.training.lm_text,
            layout.corpus.get_text_path("dev", Side.TARGET),
            references,
            get_pipeline_files(resolved),
        )
        settings = LanguageModelSettings(LM_ORDER, not experiment.corpus.tokenized)
        inputs = inputs._replace(extra_text=[extra_text])
    version = 2 if inputs.extra_text else 1  # version 2 changed only how additional text is filtered
    yield Stage(
        "language-model",
        version,
        settings,
        inputs,
        layout.language_model,
        _train_language_model,
        invalidates=tuned_configs,
    )


def get_path_and_order(resolved: ResolvedExperiment) -> tuple[Path, int] | None:
    """Return the path and order of the language model of `resolved`, or None if an existing model has its own."""
    if resolved.experiment.training.lm:
        return Path(resolved.experiment.training.lm), read_validated_order(resolved.experiment.training.lm)
    return None if resolved.existing_model else (resolved.layout.language_model, LM_ORDER)


def list_added_models(resolved: ResolvedExperiment, system: str) -> list[tuple[Path, int]]:
    """Return the path and order of each language model that `system`, a system of `resolved`, has besides the first."""
    models = [(path, LM_ORDER) for path in _list_extra_corpus_models(resolved)]
    if resolved.experiment.recipes[system].teacher:
        distillation = distill.DistillationDirectory(resolved.layout.get_system_directory(system))
        models.append((distillation.language_model, distill.SETTINGS.lm_order))
    return models


def _list_extra_corpus_models(resolved: ResolvedExperiment) -> list[Path]:
    corpus_count = len(resolved.experiment.corpus.extra_corpus)
    return [resolved.layout.corpus.path / f"lm.extra-{index + 1}.arpa" for index in range(corpus_count)]


def _train_language_model(
    settings: LanguageModelSettings, inputs: LanguageModelInputs, output: Path, resources: StageResources
) -> list[int]:
    """Estimate the model of the main corpus and the additional text."""
    text = _read_training_text(inputs, {0})
    for files in inputs.extra_text:
        text += _read_extra_text(files, bool(settings.raw), resources.progress)
    return _write_model(text, output, settings.order, resources)


def _train_extra_corpus_model(
    settings: tuple[int, int], inputs: LanguageModelInputs, output: Path, resources: StageResources
) -> list[int]:
    """Estimate the model of an extra corpus. It covers the main corpus too, whose words it would otherwise penalise."""
    order, corpus_index = settings
    return _write_model(_read_training_text(inputs, {0, corpus_index}), output, order, resources)


def _read_training_text(inputs: LanguageModelInputs, corpus_indexes: set[int]) -> Corpus:
    """Return the target side of the corpora with `corpus_indexes`. The main corpus has the index 0."""
    text = Corpus.read(inputs.training)
    if not inputs.sizes:
        return text
    sizes = read_corpus_sizes(inputs.sizes[0])
    is_selected = np.repeat([index in corpus_indexes for index in range(len(sizes))], sizes)
    return text.select(np.flatnonzero(is_selected)).prune_vocabulary()


def _write_model(text: Corpus, output: Path, order: int, resources: StageResources) -> list[int]:
    """Estimate a model locally, even with a cluster, and return the number of n-grams of each order."""
    local_workspace = replace(resources.workspace, workers=Workers(resources.threads))
    return write_lm(text, output, order, local_workspace, resources.progress)


def _read_extra_text(files: ExtraTextFiles, raw: bool, progress: Progress) -> Corpus:
    """Preprocess the additional text, without empty lines and without dev and test references, which would leak."""
    pipeline = files.pipeline.read_pipeline()

    def preprocess_lines(lines: Sequence[str], name: StrPath) -> Corpus:
        return pipeline.apply_model_case(pipeline.tokenize(lines, name, Side.TARGET, raw), Side.TARGET)

    text = preprocess_lines(read_lines(files.text), files.text)
    references = [
        preprocess_lines(parse_text_variant(read_lines(file), file, "reference").lines, file)
        for file in files.test_references
    ]
    held_out_hashes = Corpus.concatenate([Corpus.read(files.dev_reference), *references]).hash_normalized()
    has_words = text.lengths > 0
    is_held_out = find_near_duplicates(text.hash_normalized(), held_out_hashes)
    if is_held_out.any():
        progress.note(f"dropped {is_held_out.sum():,} lines of {files.text} that are dev or test references")
    return text.select(np.flatnonzero(has_words & ~is_held_out))
