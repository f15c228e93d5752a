"""The `evaluate` command: scoring systems' output, and testing each system against a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from moses_integration.runtime.io import StrPath
from moses_integration.text.languages import resolve_language
from treephrase.defaults import (
    DEFAULT_METRICS,
    DEFAULT_RESAMPLES,
    DEFAULT_SIGNIFICANCE_TEST,
    MetricName,
    SignificanceTest,
)
from treephrase.errors import ValidationError
from treephrase.evaluation import significance
from treephrase.evaluation.metrics import Metric, ReferenceSet, build_metric
from treephrase.evaluation.reader import ScoredTexts, read_scored_texts, read_training_text, validate_training_text
from treephrase.evaluation.results import (
    MIN_BOOTSTRAP_SENTENCES,
    ErrorAnalysis,
    EvaluationResults,
    EvaluationScores,
    JsonResults,
    MetricScore,
    SystemScores,
)
from treephrase.evaluation.significance import EvaluationSettings
from treephrase.io.atomic import to_path_list
from treephrase.parsing.options import ParserOptions, resolve_analysis_parser
from treephrase.progress import resolve_thread_count
from treephrase.validation.commands import ScoredText, validate_scored_text
lazy from treephrase.evaluation.analysis import AnalysisTokenizer, analyze_errors

Files = StrPath | Sequence[StrPath]


def evaluate(
    reference: Files,
    systems: Files | Mapping[str, Files],
    *,
    lang: str,
    raw: bool = False,
    lowercase: bool = False,
    analysis: bool = False,
    train: StrPath | None = None,
    parser: StrPath | None = None,
    trust_input: bool = False,
    metrics: Sequence[MetricName] = DEFAULT_METRICS,
    significance: SignificanceTest = DEFAULT_SIGNIFICANCE_TEST,
    compare_with: str | None = None,
    resamples: int = DEFAULT_RESAMPLES,
    wordnet: StrPath | None = None,
    seed: int = 1,
) -> JsonResults[EvaluationResults]:
    """Score files of output against one or more references, and test each system against a baseline.

    Args:
        reference: One or more reference files, in plain text or one of WMT's formats.
        systems: An output file for each system, or by system name a file for each tuning run.
        lang: The language of the text.
        raw: Whether the text is detokenised.
        lowercase: Whether to ignore letter case.
        analysis: Whether to add the error analysis.
        train: The target side of the training text, for the word frequencies of the analysis.
        parser: The parser for the analysis: a file, ``none``, or by default the bundled parser of `lang`.
        trust_input: Whether to skip the validation of language, tokenisation, case and line order.
        metrics: The metrics to compute.
        significance: The significance test.
        compare_with: The name of the baseline system; by default the first.
        resamples: The number of resamples for the test and the confidence intervals.
        wordnet: A directory of WordNet's files, with which METEOR matches English synonyms.
        seed: The seed of the resampling.

    Returns:
        What ``evaluate --json`` prints, with the baseline first.

    Raises:
        ValidationError: A parameter is invalid, or the files cannot be compared.
    """
    settings = EvaluationSettings(
        metrics=metrics,
        significance=significance,
        compare_with=compare_with,
        resamples=resamples,
        wordnet=wordnet,
        seed=seed,
    )
    if (train or parser) and not analysis:
        raise ValidationError(
            "`train` and `parser` apply only to the error analysis, which JSON and HTML output include"
        )
    language = resolve_language(lang)
    parser_path = resolve_analysis_parser(parser, language) if analysis else None
    texts = read_scored_texts(to_path_list(reference), _resolve_system_runs(systems, settings), raw)
    training_text = read_training_text(train, raw) if train else None
    if not trust_input:
        validate_scored_text(texts.references, texts.outputs, language, raw, lowercase)
        if training_text:
            validate_training_text(training_text, texts.references[0], language, lowercase)
    references = ReferenceSet([text.lines for text in texts.references], language, raw, lowercase)
    evaluation = _score_systems(texts, references, settings)
    error_analysis = _run_error_analysis(texts, references, training_text, parser_path) if analysis else None
    return JsonResults(EvaluationResults(evaluation, error_analysis))


def compare_systems(
    reference: Files,
    systems: Files | Mapping[str, Files],
    *,
    lang: str,
    raw: bool,
    lowercase: bool,
    settings: EvaluationSettings,
    test_files: Sequence[StrPath] = (),
) -> EvaluationScores:
    """Score and test systems as `evaluate` does with `trust_input`, and return the typed record.

    Args:
        reference: One or more reference files.
        systems: An output file for each system, or by system name a file for each tuning run.
        lang: The language of the text.
        raw: Whether the text is detokenised.
        lowercase: Whether to ignore letter case.
        settings: The metrics and the significance test.
        test_files: The files that supply the segment IDs of the first reference; see `read_scored_texts`.

    Returns:
        The scores, with the baseline first.

    Raises:
        ValidationError: The files have different segments, or `settings` cannot be applied to `systems`.
    """
    texts = read_scored_texts(to_path_list(reference), _resolve_system_runs(systems, settings), raw, test_files)
    references = ReferenceSet([text.lines for text in texts.references], resolve_language(lang), raw, lowercase)
    return _score_systems(texts, references, settings)


def _run_error_analysis(
    texts: ScoredTexts, references: ReferenceSet, training_text: ScoredText | None, parser_path: Path | None
) -> ErrorAnalysis:
    tokenizer = AnalysisTokenizer(references.language, references.raw, references.lowercase)
    training_counts = tokenizer.count_words(tokenizer.tokenize_lines(training_text.lines)) if training_text else None
    parser = ParserOptions(parser_path) if parser_path else None
    return analyze_errors(texts, tokenizer, training_counts, parser, resolve_thread_count(None))


def _score_systems(texts: ScoredTexts, references: ReferenceSet, settings: EvaluationSettings) -> EvaluationScores:
    raw = references.raw
    systems = [SystemScores(name, {}) for name in texts.runs]
    signatures: dict[str, str] = {}
    for metric_name in dict.fromkeys(settings.metrics):
        metric = build_metric(metric_name, references, settings.wordnet)
        signatures[metric_name] = metric.signature if raw else f"{metric.signature}|text:tokenized"
        statistics = _compute_sentence_statistics(metric, list(texts.runs.values()))
        scores = _compute_metric_scores(metric_name, metric, statistics, settings)
        for system, score in zip(systems, _correct_p_values(scores), strict=True):
            system.scores[metric_name] = score
    return EvaluationScores(
        systems, signatures, len(references.texts[0]), not raw, settings.significance, settings.resamples
    )


def derive_system_names(paths: Sequence[StrPath]) -> list[str]:
    """Return a unique system name for each of `paths`.

    It is the file name, or the whole path if any file names are equal. A repeated path gets its position as a suffix.
    """
    names = [Path(path).name for path in paths]
    if len(set(names)) < len(names):
        names = list(map(str, paths))
    return [f"{name} ({index + 1})" if name in names[:index] else name for index, name in enumerate(names)]


def _resolve_system_runs(
    systems: Files | Mapping[str, Files], settings: EvaluationSettings
) -> dict[str, list[StrPath]]:
    """Return the output file of each run by system name, the baseline first."""
    if not isinstance(systems, Mapping):
        paths = to_path_list(systems)
        systems = dict(zip(derive_system_names(paths), paths, strict=True))
    runs = {name: to_path_list(files) for name, files in systems.items()}
    settings.validate_run_counts(map(len, runs.values()))
    return settings.move_baseline_first(runs)


def _compute_sentence_statistics(metric: Metric, systems: list[list[ScoredText]]) -> list[np.ndarray]:
    """Return the sufficient statistics of each system, float64 [runs, sentences, statistics]."""
    compute_statistics = cache(metric.compute_statistics)  # systems and runs produce many identical sentences
    return [
        np.array([[compute_statistics(index, line) for index, line in enumerate(run.lines)] for run in runs], float)
        for runs in systems
    ]


def _compute_metric_scores(
    metric_name: str, metric: Metric, statistics: list[np.ndarray], settings: EvaluationSettings
) -> list[MetricScore]:
    """Score each system and test it against the first. The p-values are not yet corrected."""
    resampled = significance.resample_sentences(statistics, metric.compute_score, settings.resamples, settings.seed)
    baseline = resampled[0]
    scores = []
    for system_statistics, system in zip(statistics, resampled, strict=True):
        difference = system.mean - baseline.mean
        resampled_differences = (
            np.zeros(1) if system is baseline else significance.bootstrap_scores(system, baseline, settings.seed)
        )
        bootstrap_p = significance.compute_bootstrap_p(difference, resampled_differences)
        p = _compute_p_value(system_statistics, statistics[0], bootstrap_p, metric, settings)
        score = MetricScore(
            metric=metric_name,
            value=system.mean,
            runs=system.run_scores.tolist(),
            interval=significance.compute_confidence_interval(
                significance.bootstrap_scores(system, None, settings.seed)
            ),
            difference=difference,
            difference_interval=significance.compute_confidence_interval(resampled_differences),
            p=p,
            p_uncorrected=p,
        )
        scores.append(score)
    return scores


def _compute_p_value(
    system: np.ndarray, baseline: np.ndarray, bootstrap_p: float, metric: Metric, settings: EvaluationSettings
) -> float | None:
    """Return the p-value of the selected test for two systems' statistics, or None if that test is not calibrated.

    Only the sentences on which the systems differ inform the bootstrap. If there are few of them, the difference must
    also pass approximate randomisation, which is exact at any sample size.
    """
    is_bootstrap = settings.significance == "bootstrap"
    if is_bootstrap and system.shape[1] < MIN_BOOTSTRAP_SENTENCES:
        return None
    if system is baseline:
        return 1.0
    if not is_bootstrap:
        return significance.compute_randomization_p(
            system, baseline, metric.compute_score, settings.resamples, settings.seed
        )
    means = system.mean(axis=0, keepdims=True), baseline.mean(axis=0, keepdims=True)  # the run counts may differ
    n_differing = np.count_nonzero(~np.isclose(*means).all(axis=2))
    if n_differing >= MIN_BOOTSTRAP_SENTENCES or bootstrap_p == 1:
        return bootstrap_p
    return max(
        bootstrap_p,
        significance.compute_randomization_p(*means, metric.compute_score, settings.resamples, settings.seed),
    )


def _correct_p_values(scores: list[MetricScore]) -> list[MetricScore]:
    """Return `scores` with Holm's correction for the number of systems that are tested against the first."""
    baseline, *other_scores = scores
    p_values = [score.p for score in other_scores if score.p is not None]
    if not p_values:
        return scores
    corrected = significance.apply_holm_correction(p_values)
    return [baseline, *(replace(score, p=p) for score, p in zip(other_scores, corrected, strict=True))]
