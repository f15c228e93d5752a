"""Stages that pre-order the dev and test sources for the systems that translate pre-ordered text."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.decoder.source import SourceBatch
from moses_integration.runtime.io import StrPath, read_lines
from moses_integration.text.corpus import Corpus
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import Stage, StageResources
from treephrase.experiment.stages.corpus import PipelineFiles, get_pipeline_files
from treephrase.experiment.stages.tables import TrainingFiles, get_training_files
from treephrase.io.atomic import write_blocks, write_lines
from treephrase.parsing.user_trees import UserTrees
from treephrase.systems import PreorderingMode, Recipe


class PreorderingStageSettings(NamedTuple):
    """The settings of a pre-ordering stage.

    Attributes:
        mode: The value of `Recipe.rewrite`.
        raw: Whether the user's text is untokenised.
    """

    mode: PreorderingMode
    raw: bool


class PreorderingInputs(NamedTuple):
    """The inputs of a pre-ordering stage.

    Attributes:
        training: The corpus that the preorderer is trained on.
        pipeline: The text pipeline.
        raw_sources: The dev and test sources before preprocessing.
        user_trees: The files to search for their trees, or none if a parser provides them.
    """

    training: TrainingFiles
    pipeline: PipelineFiles
    raw_sources: Sequence[Path]
    user_trees: Sequence[StrPath]


class PreorderedFiles(NamedTuple):
    """The pre-ordered form of one source text. Each file has one line per input line.

    Attributes:
        text: The pre-ordered tokens.
        permutation: The 0-based position of each of those tokens in the input line.
    """

    text: Path
    permutation: Path


def get_permutation_path(text_path: Path) -> Path:
    """Return the path of the permutation of a pre-ordered text.

    Args:
        text_path: The path of the text.
    """
    return text_path.with_name(f"{text_path.name}.permutation")


def read_preordered(text_path: Path, permutation_path: Path, original: Corpus) -> SourceBatch:
    """Read the output of a pre-ordering stage.

    Args:
        text_path: The pre-ordered text.
        permutation_path: Its permutation.
        original: The input tokens, with a row for each line or for each sentence.

    Returns:
        A batch with the rows of `original`.
    """
    text = Corpus.read(text_path)
    positions = np.array([position for line in read_lines(permutation_path) for position in line.split()], np.int64)
    return SourceBatch.from_input_indices(text, original, positions + np.repeat(text.offsets[:-1], text.lengths))


def build_stages(resolved: ResolvedExperiment) -> Iterator[Stage]:
    """Yield a stage for each system of `resolved` that pre-orders its input."""
    layout = resolved.layout
    for system, recipe in resolved.experiment.recipes.items():
        if recipe.rewrite != "none":
            settings = PreorderingStageSettings(recipe.rewrite, raw=not resolved.experiment.corpus.tokenized)
            user_trees = resolved.experiment.parsing.user_tree_files if recipe.needs_source_trees else []
            inputs = PreorderingInputs(
                get_training_files(resolved, recipe), get_pipeline_files(resolved), layout.raw_sources, user_trees
            )
            texts = [layout.get_input_path(system, source) for source in layout.sources]
            outputs = [PreorderedFiles(text, get_permutation_path(text)) for text in texts]
            yield Stage(
                f"rewrite {system}",
                3,
                settings,
                inputs,
                outputs,
                partial(_preorder_sources, resolved.runtime.local_device),
            )


def _preorder_sources(
    device: str,
    settings: PreorderingStageSettings,
    inputs: PreorderingInputs,
    outputs: list[PreorderedFiles],
    resources: StageResources,
) -> None:
    """Pre-order sentence by sentence, as `treephrase.translate` does. The table stages reuse this preorderer."""
    _, preorderer = inputs.training.read_corpus(resources).preorder(Recipe(rewrite=settings.mode), resources.progress)
    assert preorderer
    user_trees = UserTrees(inputs.user_trees) if inputs.user_trees else None
    with resources.progress.task("pre-order"):
        for raw_source, output in zip(inputs.raw_sources, outputs, strict=True):
            source = inputs.pipeline.read_source(raw_source, settings.raw)
            trees = user_trees.find_trees(source) if user_trees else None
            lines = source.join_sentences(preorderer(source.tokens, resources.threads, source.cased, trees, device))
            write_blocks(output.text, [lines.to_bytes()])
            permutations = (lines.permutation[start:end].tolist() for start, end in pairwise(lines.offsets))
            write_lines(output.permutation, (" ".join(map(str, positions)) for positions in permutations))
