"""Stages that train the model components of each system."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import Stage, StageResources
from treephrase.experiment.stages.tables import TrainingFiles, get_filtered_model, get_training_files
from treephrase.io.atomic import open_output
from treephrase.io.cluster import Cluster
from treephrase.model_directory import CONFIG_NAME
from treephrase.neural.component import ModelComponent, TrainingJob
from treephrase.neural.registry import train_components
from treephrase.progress import SILENT
from treephrase.systems import Recipe


class ComponentSettings(NamedTuple):
    """The cache key of a training stage.

    Attributes:
        recipe: The baseline recipe with the system's values of the component's `recipe_fields`.
        seed: The random seed.
        precision: The numeric precision, which represents the device in the key.
    """

    recipe: Recipe
    seed: int
    precision: str | None


def build_stages(resolved: ResolvedExperiment) -> Iterator[Stage]:
    """Yield a stage for each component of each system. A component with equal settings is trained once, and copied.

    Args:
        resolved: The resolved experiment.
    """
    trained: dict[tuple[ModelComponent, ComponentSettings], Path] = {}
    for system, recipe in resolved.experiment.recipes.items():
        for component, output in get_filtered_model(resolved, system).component_files.items():
            fields = {name: getattr(recipe, name) for name in component.recipe_fields}
            settings = ComponentSettings(
                Recipe(treebank_pairs="none", **fields), resolved.experiment.seed, resolved.precision
            )
            name = f"{component.name} {system}"
            tuned_config = [output.with_name(CONFIG_NAME)]
            first_output = trained.setdefault((component, settings), output)
            if first_output == output:
                inputs = get_training_files(resolved, settings.recipe)
                function = partial(_train_component, component)
                yield Stage(name, 1, settings, inputs, output, function, invalidates=tuned_config)
            else:
                yield Stage(name, 1, None, first_output, output, _copy_file, invalidates=tuned_config)


def _train_component(
    component: ModelComponent,
    settings: ComponentSettings,
    files: TrainingFiles,
    output: Path,
    resources: StageResources,
) -> None:
    """Train as one job, which a cluster may run on a worker's GPU."""
    corpus = files.read_corpus(resources)
    workers = resources.workspace.workers
    job = TrainingJob(
        corpus.source,
        corpus.target,
        corpus.alignment,
        settings.recipe,
        resources.checkpoint_directory,
        resources.device,
        workers.threads,
        SILENT if isinstance(workers, Cluster) else resources.progress,
        settings.seed,
    )
    list(workers.map(partial(train_components, {component: output}), [job], multithreaded=True))


def _copy_file(settings: None, original: Path, output: Path, _: StageResources) -> None:
    with original.open("rb") as source, open_output(output) as target:
        shutil.copyfileobj(source, target)
