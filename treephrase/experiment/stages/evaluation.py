"""Stages that evaluate each test set's translations, analyse their errors, and score the language model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from moses_integration.config.reader import LANGUAGE_MODEL
from moses_integration.lm.arpa import detect_irstlm_format, is_kenlm_binary
from moses_integration.runtime.io import StrPath
from moses_integration.text.corpus import Corpus
from treephrase.defaults import Side
from treephrase.evaluation.analysis import AnalysisTokenizer, analyze_errors
from treephrase.evaluation.evaluate import compare_systems
from treephrase.evaluation.reader import read_scored_texts
from treephrase.evaluation.results import ErrorAnalysis, EvaluationScores
from treephrase.evaluation.significance import EvaluationSettings
from treephrase.evaluation.wordnet import list_wordnet_files
from treephrase.experiment.layout import TestSet
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import DeferredStage, PipelineStage, Stage, StageResources, StageResults
from treephrase.experiment.stages import glossary
from treephrase.experiment.stages.tables import build_filtered_config
from treephrase.parsing.options import ParserOptions
from treephrase.training.language_model import TextScore, score_lm
from treephrase.validation.commands import validate_scored_text

_ANALYSIS_STAGE = "analyse"


@dataclass(frozen=True)
class EvaluationStageSettings:
    """The settings for scoring one test set. The field names are part of the cache key.

    Attributes:
        systems: The system names, in the order of `EvaluationInputs.translations`.
        lang: The target language.
        raw: Whether the text is detokenised.
        lowercase: Whether to ignore case.
        comparison: The metrics and the significance test.
    """

    systems: list[str]
    lang: str
    raw: bool
    lowercase: bool
    comparison: EvaluationSettings

    def to_cache_key(self) -> object:
        """Return the cache key, without the WordNet path, whose files count as inputs."""
        return {**vars(self), "comparison": replace(self.comparison, wordnet=None)}


class EvaluationInputs(NamedTuple):
    """The files for scoring one test set.

    Attributes:
        references: The reference files.
        translations: For each system, one file per tuning run.
        wordnet: The WordNet files, if any.
        test_files: The user's source and reference, if other files must match their segment IDs; otherwise empty.
    """

    references: Sequence[StrPath]
    translations: Sequence[Sequence[StrPath]]
    wordnet: Sequence[StrPath]
    test_files: Sequence[StrPath]


class PerplexityInputs(NamedTuple):
    """The files for computing a perplexity.

    Attributes:
        language_model: The baseline's first language model, if it has one.
        text: The tokenised reference of the main test set.
    """

    language_model: Path | None
    text: Path


class AnalysisStageSettings(NamedTuple):
    """The settings of the error analysis.

    Attributes:
        systems: The system names, starting with the one that the others are compared with.
        tokenizer: Splits the translations and the reference into words.
    """

    systems: list[str]
    tokenizer: AnalysisTokenizer


class AnalysisInputs(NamedTuple):
    """The files for the error analysis of the main test set.

    Attributes:
        reference: The first reference.
        translations: For each system, one file per tuning run.
        training: The target side of the training corpus, in its original case.
        parser: The parser file for the target language, if any.
        test_files: See `EvaluationInputs`.
    """

    reference: StrPath
    translations: list[list[StrPath]]
    training: Path
    parser: Path | None
    test_files: Sequence[StrPath]


def build_scoring_stages(resolved: ResolvedExperiment) -> Iterator[PipelineStage]:
    """Yield the stages of `resolved` that validate external systems, score each test set, and compute perplexity."""
    experiment = resolved.experiment
    layout = resolved.layout
    for test in layout.test_sets:
        if external := experiment.get_external_translations(test.name):
            settings = _get_tokenizer(resolved), experiment.corpus.trust_input
            files = EvaluationInputs(test.references, list(external.values()), (), _get_test_files(resolved, test))
            yield Stage(
                f"check outside {test.name}", 2, settings, files, (), _validate_external_translations, preflight=True
            )
        translations = layout.get_translations_by_system(test.name)
        yield build_evaluation_stage(f"evaluate {test.name}", resolved, test, translations, experiment.comparison)
    yield DeferredStage("perplexity", partial(_build_perplexity_stage, resolved))


def build_evaluation_stage(
    name: str,
    resolved: ResolvedExperiment,
    test: TestSet,
    translations: Mapping[str, Sequence[StrPath]],
    comparison: EvaluationSettings,
) -> Stage:
    """Build a stage that scores translations of one test set.

    Args:
        name: The stage's name.
        resolved: The resolved experiment.
        test: The test set.
        translations: By system name, one file per tuning run.
        comparison: The metrics and the significance test.

    Returns:
        The stage, whose result is an `EvaluationScores`.
    """
    tokenizer = _get_tokenizer(resolved)
    settings = EvaluationStageSettings(
        list(translations), resolved.experiment.languages[Side.TARGET], tokenizer.raw, tokenizer.lowercase, comparison
    )
    inputs = EvaluationInputs(
        test.references,
        list(translations.values()),
        list_wordnet_files(comparison.wordnet),
        _get_test_files(resolved, test),
    )
    return Stage(name, 4, settings, inputs, (), _evaluate_systems)


def _get_test_files(resolved: ResolvedExperiment, test: TestSet) -> Sequence[StrPath]:
    """Return the user's source and reference of `test` if other files of the user's must match their segment IDs."""
    files = resolved.experiment.test_files[test.name]
    return files[:2] if len(files) > 2 or resolved.experiment.get_external_translations(test.name) else ()


def _get_tokenizer(resolved: ResolvedExperiment) -> AnalysisTokenizer:
    """Return the tokeniser for scoring: case-sensitive by default, except for the tokens of a lower-cased model."""
    experiment = resolved.experiment
    lowercase = experiment.lowercase or (experiment.corpus.tokenized and resolved.case == "lower")
    return AnalysisTokenizer(
        experiment.corpus.canonical_languages[Side.TARGET], not experiment.corpus.tokenized, lowercase
    )


def get_evaluation(results: StageResults, test: str) -> EvaluationScores:
    """Return the scores on the test set `test` from the stage `results`."""
    return results.get_result(f"evaluate {test}", EvaluationScores)


def get_perplexity(results: StageResults) -> TextScore | None:
    """Return the language model score of the main test set's reference.

    Args:
        results: The results of the completed stages.

    Returns:
        The score, or None if an existing model has no language model, or one that needs KenLM or Moses to be read.
    """
    return results.get_result("perplexity", TextScore | None)  # type: ignore[arg-type]


def _validate_external_translations(
    settings: tuple[AnalysisTokenizer, bool], inputs: EvaluationInputs, *_: object
) -> None:
    tokenizer, trust_input = settings
    texts = read_scored_texts(
        inputs.references, {"outside": list(chain.from_iterable(inputs.translations))}, tokenizer.raw, inputs.test_files
    )
    if not trust_input:
        validate_scored_text(texts.references, texts.outputs, tokenizer.language, tokenizer.raw, tokenizer.lowercase)


def _evaluate_systems(
    settings: EvaluationStageSettings, inputs: EvaluationInputs, outputs: object, resources: StageResources
) -> EvaluationScores:
    systems = dict(zip(settings.systems, inputs.translations, strict=True))
    with resources.progress.task("evaluate"):
        return compare_systems(
            inputs.references,
            systems,
            lang=settings.lang,
            raw=settings.raw,
            lowercase=settings.lowercase,
            settings=settings.comparison,
            test_files=inputs.test_files,
        )


def _build_perplexity_stage(resolved: ResolvedExperiment, results: StageResults) -> Stage:
    config = build_filtered_config(resolved, next(iter(resolved.experiment.recipes)), results)
    models = [config.get_file(feature) for feature in config.get_features(LANGUAGE_MODEL)]
    inputs = PerplexityInputs(models[0] if models else None, resolved.layout.test_sets[0].target)
    return Stage("perplexity", 1, None, inputs, (), _score_reference)


def _score_reference(settings: None, inputs: PerplexityInputs, *_: object) -> TextScore | None:
    model = inputs.language_model
    if not model or detect_irstlm_format(model) or (is_kenlm_binary(model) and not find_spec("kenlm")):
        return None  # there is no language model, or only Moses can read it
    return score_lm(model, inputs.text)


def build_analysis_stages(resolved: ResolvedExperiment) -> Iterator[Stage]:
    """Yield the stages that analyse the errors on the main test set of `resolved`, and measure term accuracy."""
    experiment = resolved.experiment
    layout = resolved.layout
    test = layout.test_sets[0]
    translations = experiment.comparison.move_baseline_first(layout.get_translations_by_system(test.name))
    training = layout.corpus.get_text_path("train.cased", Side.TARGET)
    inputs = AnalysisInputs(
        test.references[0],
        list(translations.values()),
        training,
        experiment.analysis_parser,
        _get_test_files(resolved, test),
    )
    device = resolved.runtime.local_device
    yield Stage(
        _ANALYSIS_STAGE,
        1,
        AnalysisStageSettings(list(translations), _get_tokenizer(resolved)),
        inputs,
        (),
        partial(_analyze_translations, device),
    )
    yield from glossary.build_stages(
        resolved, {test.name: _get_test_files(resolved, test) for test in layout.test_sets}
    )


def get_analysis(results: StageResults) -> ErrorAnalysis:
    """Return the error analysis from the stage `results`."""
    return results.get_result(_ANALYSIS_STAGE, ErrorAnalysis)


def _analyze_translations(
    device: str, settings: AnalysisStageSettings, inputs: AnalysisInputs, outputs: object, resources: StageResources
) -> ErrorAnalysis:
    tokenizer = settings.tokenizer
    with resources.progress.task("analyse"):
        texts = read_scored_texts(
            [inputs.reference],
            dict(zip(settings.systems, inputs.translations, strict=True)),
            tokenizer.raw,
            inputs.test_files,
        )
        parser = ParserOptions(inputs.parser, device=device) if inputs.parser else None
        return analyze_errors(
            texts, tokenizer, tokenizer.count_words(Corpus.read(inputs.training)), parser, resources.threads
        )
