"""The stage that chooses each corpus' weight in the phrase tables, if there are extra corpora."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.config.reader import LANGUAGE_MODEL
from moses_integration.text.corpus import Corpus
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import Stage, StageResources, StageResults
from treephrase.experiment.stages import corpus
from treephrase.experiment.stages.alignment import WordAlignmentSettings
from treephrase.experiment.stages.decoding import get_tuned_system
from treephrase.experiment.stages.tables import AlignedTextFiles, build_filtered_config
from treephrase.io.atomic import write_lines
from treephrase.text.prepared_corpus import read_corpus_sizes
from treephrase.training.corpus_weights import align_dev_set, choose_weights, count_dev_pairs
from treephrase.training.prepare import CorpusCounts

_STAGE_NAME = "corpus-weights"


class CorpusWeightInputs(NamedTuple):
    """The inputs for choosing the weights.

    Attributes:
        training: The concatenated, word-aligned corpora.
        sizes: The file with the number of training pairs of each corpus.
        dev: The source and target sides of the dev set.
    """

    training: AlignedTextFiles
    sizes: Path
    dev: Sequence[Path]


@dataclass(frozen=True)
class CorpusWeight:
    """The stage's result for one corpus.

    Attributes:
        words: The number of source tokens in its training pairs.
        weight: The factor of its counts.
    """

    words: int
    weight: float


@dataclass(frozen=True)
class CorpusShare:
    """One corpus' part in the models.

    Attributes:
        file: Its source file.
        counts: The number of its pairs that are used, and that are dropped for each reason.
        words: The number of source tokens in its training pairs.
        weight: The factor of its counts in the phrase tables.
        share: Its fraction of the source tokens of all corpora.
        weighted_share: That fraction if each token counts with its corpus' weight.
        lm_weights: By system, the weight of its language model in the best tuning run.
    """

    file: str
    counts: CorpusCounts
    words: int
    weight: float
    share: float
    weighted_share: float
    lm_weights: dict[str, float]


def build_stages(resolved: ResolvedExperiment) -> Iterator[Stage]:
    """Yield the stage that chooses the weights, if `resolved` has extra corpora."""
    experiment = resolved.experiment
    directory = resolved.layout.corpus
    if experiment.corpus.extra_corpus:
        training = AlignedTextFiles(*directory.get_text_paths("train"), resolved.layout.alignment)
        inputs = CorpusWeightInputs(training, directory.sizes_path, directory.get_text_paths("dev"))
        settings = WordAlignmentSettings(experiment.training.heuristic, experiment.seed)
        yield Stage(_STAGE_NAME, 1, settings, inputs, directory.weights_path, _choose_corpus_weights)


def _choose_corpus_weights(
    settings: WordAlignmentSettings, inputs: CorpusWeightInputs, output: Path, resources: StageResources
) -> list[CorpusWeight]:
    training = inputs.training.read_text()
    sizes = read_corpus_sizes(inputs.sizes)
    dev_sides = [Corpus.read(side) for side in inputs.dev]
    dev = align_dev_set(training, dev_sides, settings.heuristic, settings.seed, resources.threads, resources.progress)
    with resources.progress.task("choose corpus weights"):
        weights = choose_weights(count_dev_pairs(training, sizes, dev))
    write_lines(output, map(str, weights))
    word_counts = np.diff(training[0].offsets[np.cumsum([0, *sizes])])
    return list(map(CorpusWeight, word_counts.tolist(), weights, strict=True))


def collect_shares(resolved: ResolvedExperiment, results: StageResults) -> list[CorpusShare]:
    """Collect each corpus' part in the models.

    Args:
        resolved: The resolved experiment.
        results: The results of all stages.

    Returns:
        The main corpus and then the extra corpora, or nothing without extra corpora.
    """
    options = resolved.experiment.corpus
    if not options.extra_corpus:
        return []
    files = [options.source, *(files[0] for files in options.extra_corpus)]
    counts = [corpus.get_corpus_counts(results), *corpus.get_extra_counts(results)]
    weights = results.get_result(_STAGE_NAME, list[CorpusWeight])
    lm_weights = {system: _get_lm_weights(resolved, system, results) for system in resolved.experiment.recipes}
    return [
        CorpusShare(
            str(files[index]),
            counts[index],
            result.words,
            result.weight,
            share=result.words / sum(other.words for other in weights),
            weighted_share=result.weight * result.words / sum(other.weight * other.words for other in weights),
            lm_weights={system: values[index] for system, values in lm_weights.items()},
        )
        for index, result in enumerate(weights)
    ]


def _get_lm_weights(resolved: ResolvedExperiment, system: str, results: StageResults) -> list[float]:
    """Return the tuned weight of each corpus' language model in `system`."""
    features = build_filtered_config(resolved, system, results).get_features(LANGUAGE_MODEL)
    weights = get_tuned_system(resolved, system, results).weights
    return [weights[feature.name][0] for feature in features]
