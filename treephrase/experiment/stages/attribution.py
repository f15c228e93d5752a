"""Stages that attribute a system's gain to its table, option scores and rescoring, and its phrases to their provenance.

For the gain of a system with components, the main test set is translated again with each tuning run's weights, but
without rescoring.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.decoder.nbest_lists import TracePhrase, parse_trace
from moses_integration.phrase_table.reader import read_entries
from moses_integration.runtime.hashing import build_index, find_rows, hash_pairs
from moses_integration.runtime.io import read_lines
from moses_integration.runtime.string_array import StringArray
from moses_integration.text.corpus import Corpus
from moses_integration.text.escapes import escape
from treephrase.evaluation.results import EvaluationScores
from treephrase.evaluation.significance import EvaluationSettings
from treephrase.experiment.layout import get_trace_path
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import DeferredStage, PipelineStage, Stage, StageResults
from treephrase.experiment.stages import decoding, evaluation
from treephrase.experiment.stages.tables import get_filtered_model
from treephrase.neural.registry import get_component_fields, remove_rescoring
from treephrase.systems import Recipe

_UNRESCORED_EVALUATION_STAGE = "evaluate-unrescored"
PROVENANCE_NAMES = {"m": "moses", "b": "both", "t": "treebank", "c": "copied"}
"""The provenance of a phrase by its one-letter code: extracted only, both, treebank only, or a copied OOV word."""
_NO_HASHES = np.empty(0, np.uint64)


@dataclass(frozen=True)
class PhraseUsage:
    """The phrase pairs that a system used on the main test set.

    Attributes:
        phrases_used: The number of phrases by provenance name, averaged over the tuning runs.
        unknown_words: The number of source tokens that have no single-word entry.
        origins: For each tuning run and sentence, a string with the key in `PROVENANCE_NAMES` of each phrase.
    """

    phrases_used: dict[str, float]
    unknown_words: int
    origins: list[list[str]]


class UsageInputs(NamedTuple):
    """The inputs for counting a system's phrase usage.

    Attributes:
        phrase_tables: The filtered phrase tables.
        provenance_table: The list of the treebank's phrase pairs.
        source: The decoder's input for the main test set.
        traces: The phrase segmentation of each tuning run's translation.
    """

    phrase_tables: Sequence[Path]
    provenance_table: Path
    source: Path
    traces: Sequence[Path]


def build_gain_stages(resolved: ResolvedExperiment) -> Iterator[PipelineStage]:
    """Yield the stages that translate and score without rescoring, for the systems of `resolved` with components."""
    experiment = resolved.experiment
    systems = _get_component_systems(resolved)
    for system in systems:
        for run in experiment.tuning.run_numbers:
            name = f"translate-unrescored {system} run-{run}"
            yield DeferredStage(name, partial(_build_unrescored_stage, name, resolved, system, run))
    if systems:
        outputs = {
            system: [_get_unrescored_path(resolved, system, run) for run in experiment.tuning.run_numbers]
            for system in systems
        }
        score_only_settings = EvaluationSettings(
            metrics=experiment.comparison.metrics[:1], resamples=1, wordnet=experiment.comparison.wordnet
        )
        yield evaluation.build_evaluation_stage(
            _UNRESCORED_EVALUATION_STAGE, resolved, resolved.layout.test_sets[0], outputs, score_only_settings
        )


def compute_gains(resolved: ResolvedExperiment, results: StageResults) -> dict[str, dict[str, float]]:
    """Divide the gain of each system with components into steps, by the first metric on the main test set.

    The steps are ``rewriting`` (pre-ordering) or ``table``, unless the system has the baseline's table; ``columns``
    (the phrase-level features); and ``rescoring``. If the experiment lacks the same system without components, the
    first two steps are merged, as in ``rewriting and columns``.

    Args:
        resolved: The resolved experiment.
        results: The results of all stages.

    Returns:
        By system name and then by step, what the step adds to the baseline's score.
    """
    if not (systems := _get_component_systems(resolved)):
        return {}
    recipes = resolved.experiment.recipes
    metric = resolved.experiment.comparison.metrics[0]
    baseline = next(iter(recipes))
    rescored, unrescored = (
        {system.name: system.scores[metric].value for system in scores.systems}
        for scores in (
            evaluation.get_evaluation(results, resolved.layout.test_sets[0].name),
            results.get_result(_UNRESCORED_EVALUATION_STAGE, EvaluationScores),
        )
    )
    gains = {}
    for system in systems:
        table_step = "rewriting" if recipes[system].rewrite != recipes[baseline].rewrite else "table"
        ablation_baseline = _find_ablation_baseline(recipes, system)
        if ablation_baseline is None:
            steps = {f"{table_step} and columns": unrescored[system] - rescored[baseline]}
        else:
            steps = (
                {} if ablation_baseline == baseline else {table_step: rescored[ablation_baseline] - rescored[baseline]}
            )
            steps["columns"] = unrescored[system] - rescored[ablation_baseline]
        gains[system] = steps | {"rescoring": rescored[system] - unrescored[system]}
    return gains


def _get_component_systems(resolved: ResolvedExperiment) -> list[str]:
    """Return the systems with components, or none if the baseline has one, since it is then not part of a gain."""
    recipes = resolved.experiment.recipes
    systems = [name for name, recipe in recipes.items() if recipe.component_names]
    return [] if next(iter(recipes)) in systems else systems


def _find_ablation_baseline(recipes: Mapping[str, Recipe], system: str) -> str | None:
    """Return a system that has the tables of `system` and no components, if there is one."""
    defaults = {field: getattr(Recipe(), field) for field in get_component_fields()}
    tables = {name: replace(recipe, **defaults) for name, recipe in recipes.items()}
    return next(
        (name for name in recipes if not recipes[name].component_names and tables[name] == tables[system]), None
    )


def _get_unrescored_path(resolved: ResolvedExperiment, system: str, run: int) -> Path:
    translation = resolved.layout.get_translation_path(system, run, resolved.layout.test_sets[0].name)
    return translation.parent / "unrescored" / translation.name


def _build_unrescored_stage(
    name: str, resolved: ResolvedExperiment, system: str, run: int, results: StageResults
) -> Stage:
    """Build the stage that translates the main test set with the weights of `run`, but without rescoring."""
    stage = decoding.build_translation_stage(name, resolved, system, run, resolved.layout.test_sets[0], results)
    decoder = replace(stage.settings.decoder, config=remove_rescoring(stage.settings.decoder.config))
    outputs = decoding.TranslationFiles.from_text_path(_get_unrescored_path(resolved, system, run))
    return replace(stage, settings=replace(stage.settings, decoder=decoder), outputs=outputs)


def build_usage_stages(resolved: ResolvedExperiment) -> Iterator[Stage]:
    """Yield a stage for each system of `resolved` that counts the phrases that it used, by provenance."""
    layout = resolved.layout
    test = layout.test_sets[0]
    for system in resolved.experiment.recipes:
        model = get_filtered_model(resolved, system)
        assert model.provenance_table
        traces = list(map(get_trace_path, layout.get_translation_paths(system, test.name)))
        inputs = UsageInputs(
            model.phrase_tables, model.provenance_table, layout.get_input_path(system, test.source), traces
        )
        yield Stage(f"usage {system}", 1, None, inputs, (), _count_phrase_usage)


def get_phrase_usage(results: StageResults, system: str) -> PhraseUsage:
    """Return the phrase usage of `system` from the stage `results`."""
    return results.get_result(f"usage {system}", PhraseUsage)


def _count_phrase_usage(settings: None, inputs: UsageInputs, *_: object) -> PhraseUsage:
    source = Corpus.read(inputs.source)
    is_unknown = _find_unknown_tokens(source, inputs.phrase_tables)
    index, treebank_codes = _index_treebank_pairs(inputs.provenance_table)

    def get_provenance_codes(sentence_index: int, phrases: list[TracePhrase]) -> str:
        tokens = source.get_sentence(sentence_index)
        source_hashes = _hash_phrases([tokens[phrase.start : phrase.end] for phrase in phrases])
        target_hashes = _hash_phrases([phrase.words for phrase in phrases])
        codes = []
        for phrase, entry_index in zip(
            phrases, find_rows(index, hash_pairs(source_hashes, target_hashes)), strict=True
        ):
            is_identical_word = phrase.words == tokens[phrase.start : phrase.end] and len(phrase.words) == 1
            is_copy = is_identical_word and is_unknown[source.offsets[sentence_index] + phrase.start]
            codes.append("c" if is_copy else "m" if entry_index < 0 else treebank_codes[entry_index])
        return "".join(codes)

    runs = [
        [
            get_provenance_codes(sentence_index, parse_trace(line))
            for sentence_index, line in enumerate(read_lines(trace))
        ]
        for trace in inputs.traces
    ]
    code_counts = Counter("".join(line for run in runs for line in run))
    return PhraseUsage(
        {name: code_counts[code] / len(runs) for code, name in PROVENANCE_NAMES.items()}, int(is_unknown.sum()), runs
    )


def _find_unknown_tokens(source: Corpus, tables: Sequence[Path]) -> np.ndarray:
    """Return a mask over the tokens of `source`: true for those without a single-word entry in `tables`."""
    vocabulary_hashes = [
        entries.source.compute_hashes()
        for table in tables
        for entries in read_entries(table, source.build_phrase_index(1))
    ]
    return find_rows(build_index(np.concatenate([_NO_HASHES, *vocabulary_hashes])), source.hash_tokens()) < 0


def _index_treebank_pairs(path: Path) -> tuple[np.ndarray, list[str]]:
    """Return a hash index of the phrase pairs in the provenance table `path`, and the provenance code of each."""
    hashes = [_NO_HASHES]
    codes = []
    for entries in read_entries(path):
        hashes.append(hash_pairs(entries.source.compute_hashes(), entries.target.compute_hashes()))
        codes += ["t" if provenance == "new" else "b" for provenance in entries.fields[2].to_strings()]
    return build_index(np.concatenate(hashes)), codes


def _hash_phrases(phrases: Sequence[Sequence[str]]) -> np.ndarray:
    return StringArray.from_strings(escape(" ".join(words)) for words in phrases).compute_hashes()
