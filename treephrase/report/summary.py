"""Sentences that summarise results, for the terminal and the report."""

from collections import Counter
from collections.abc import Iterator, Sequence

from treephrase.evaluation.results import (
    MIN_BOOTSTRAP_SENTENCES,
    SIGNIFICANCE_LEVEL,
    EvaluationResults,
    EvaluationScores,
    MetricScore,
    SystemScores,
)
lazy from treephrase.experiment.results import ExperimentResults
lazy from treephrase.training.prepare import CorpusCounts

METRIC_TITLES = {"bleu": "BLEU", "nist": "NIST", "meteor": "METEOR", "chrf": "chrF", "chrf++": "chrF++", "ter": "TER"}
_TEST_TITLES = {"bootstrap": "paired bootstrap", "randomization": "approximate randomisation"}


def format_score(value: float, metric: str, sign: str = "") -> str:
    """Format a score or a difference. A small negative value keeps its sign, which matters at an interval's end.

    Args:
        value: The number.
        metric: The metric, which determines the precision.
        sign: The sign option of the format specification: ``+`` for a difference.
    """
    return f"{value + 0.0:{sign}.{3 if metric == 'nist' else 2}f}"


def format_difference(score: MetricScore) -> str:
    """Format a score's difference from the baseline, with its sign.

    Args:
        score: A system's score by one metric.
    """
    return format_score(score.difference, score.metric, "+")


def format_interval(score: MetricScore) -> str:
    """Format the confidence interval of a score's difference from the baseline.

    Args:
        score: A system's score by one metric.
    """
    return " to ".join(format_score(end, score.metric, "+") for end in score.difference_interval)


def format_p_value(p: float | None) -> str:
    """Format a p-value, with a fourth digit where three would round to 0 or up to the significance level.

    Args:
        p: The p-value, or None if there is no test.
    """
    if p is None:
        return "-"
    return f"{p:.4f}" if p < 0.001 or 0.0495 <= p < SIGNIFICANCE_LEVEL else f"{p:.3f}"


def format_sentence_count(evaluation: EvaluationScores) -> str:
    """Format the size of the test set, as in ``2,000 sentences``.

    Args:
        evaluation: The scores on one test set.
    """
    return f"{evaluation.sentences:,} {'sentence' if evaluation.sentences == 1 else 'sentences'}"


def format_signatures(evaluation: EvaluationScores) -> list[str]:
    """Return one line per metric, with its title and signature.

    Args:
        evaluation: The scores on one test set.
    """
    return [f"{METRIC_TITLES[metric]}: {signature}" for metric, signature in evaluation.signatures.items()]


def rank_systems(systems: Sequence[SystemScores], metric: str) -> list[SystemScores]:
    """Return systems sorted by a metric, the best first.

    Args:
        systems: The systems' scores.
        metric: The metric to sort by.
    """
    return sorted(systems, key=lambda system: -system.scores[metric].gain)


def find_best_system(evaluation: EvaluationScores) -> SystemScores | None:
    """Return the best system by the first metric, if it is significantly better than the baseline.

    Args:
        evaluation: The scores on one test set.
    """
    best = rank_systems(evaluation.systems, evaluation.primary_metric)[0]
    return best if best.scores[evaluation.primary_metric].verdict == "better" else None


def format_headline(evaluation: EvaluationScores) -> str:
    """Return a sentence on the system of `find_best_system`, or else that of `format_conclusion`.

    Args:
        evaluation: The scores on one test set.
    """
    if not (best := find_best_system(evaluation)):
        return format_conclusion(evaluation)
    metric = evaluation.primary_metric
    score = best.scores[metric]
    difference = f"{format_difference(score)} against {evaluation.baseline.name} (p = {format_p_value(score.p)})"
    return f"{best.name} scores best: {format_score(score.value, metric)} {METRIC_TITLES[metric]}, {difference}."


def format_conclusion(evaluation: EvaluationScores) -> str:
    """Return a sentence on which systems differ significantly from the baseline by the first metric.

    Args:
        evaluation: The scores on one test set.
    """
    metric = evaluation.primary_metric
    baseline = evaluation.baseline
    if not evaluation.other_systems:
        return f"{baseline.name} scores {format_score(baseline.scores[metric].value, metric)} {METRIC_TITLES[metric]}."
    ranked = rank_systems(evaluation.other_systems, metric)
    best_clause = f"the best of the others is {_format_system(ranked[0], metric)}"
    if not evaluation.has_p_values:
        return f"The test set is too small to tell whether any system differs from {baseline.name}; {best_clause}."
    clauses = []
    for verdict in ("better", "worse"):
        if systems := [_format_system(system, metric) for system in ranked if system.scores[metric].verdict == verdict]:
            subject = f"{', '.join(systems[:-1])} and {systems[-1]} are" if len(systems) > 1 else f"{systems[0]} is"
            clauses.append(f"{subject} significantly {verdict} than {baseline.name}")
    return "; ".join(clauses or [f"No system differs significantly from {baseline.name}", best_clause]) + "."


def _format_system(system: SystemScores, metric: str) -> str:
    score = system.scores[metric]
    p_value = "" if score.p is None else f", p = {format_p_value(score.p)}"
    return f"{system.name} ({format_difference(score)} {METRIC_TITLES[metric]}{p_value})"


def format_method(evaluation: EvaluationScores) -> str:
    """Return a paragraph on the size of the test set, the number of runs and the significance test.

    Args:
        evaluation: The scores on one test set.
    """
    return " ".join([f"Scores are on {format_sentence_count(evaluation)}.", *describe_runs_and_test(evaluation)])


def describe_runs_and_test(evaluation: EvaluationScores) -> Iterator[str]:
    """Yield a sentence on the number of runs if any system has several, and one on the significance test, if any.

    Args:
        evaluation: The scores on one test set.
    """
    (usual_count, _), *_ = Counter(evaluation.run_counts.values()).most_common()
    exceptions = ", ".join(f"{name}: {count}" for name, count in evaluation.run_counts.items() if count != usual_count)
    if usual_count > 1:
        yield f"Each is the mean of {usual_count} runs{f' ({exceptions})' if exceptions else ''}."
    elif exceptions:
        yield f"Each is of one run, or the mean of several ({exceptions})."
    if evaluation.has_p_values:
        system_count = len(evaluation.other_systems)
        correction = f", with Holm's correction for {system_count} systems" if system_count > 1 else ""
        yield f"p is from a two-sided {_TEST_TITLES[evaluation.significance]}{correction}."


def describe_caveats(results: EvaluationResults) -> Iterator[str]:
    """Yield a sentence for each limitation of the scores and p-values.

    Args:
        results: The results on one test set.
    """
    evaluation = results.evaluation
    single_run_systems = [name for name, count in evaluation.run_counts.items() if count == 1]
    covers_optimizer_variance = (
        len(single_run_systems) < len(evaluation.systems) and evaluation.significance == "bootstrap"
    )
    if evaluation.other_systems and not evaluation.has_p_values:
        yield (
            f"There is no p-value, and intervals are unreliable: the bootstrap needs {MIN_BOOTSTRAP_SENTENCES} "
            "sentences. Approximate randomisation is exact at any size."
        )
    elif evaluation.other_systems and not covers_optimizer_variance:
        yield "p accounts for test set sampling, but not for the variance between tuning runs."
    elif evaluation.other_systems and single_run_systems:
        yield f"p does not account for the variance between runs of {', '.join(single_run_systems)}."
    if evaluation.tokenized:
        yield "The text is tokenised, so the scores cannot be compared with published, detokenised ones."
    if results.test_in_training:
        yield f"Test sentences that also occur in the training data: {results.test_in_training:,}."


def describe_gains(results: ExperimentResults) -> Iterator[str]:
    """Yield, for each context or distilled system, the sentences that attribute its gain to its steps.

    Args:
        results: The results of an experiment.
    """
    metric = results.main.evaluation.primary_metric
    for system, steps in results.gains.items():
        terms = ", ".join(f"{format_score(change, metric, '+')} from the {step}" for step, change in steps.items())
        yield f"The difference in {METRIC_TITLES[metric]} of {system} divides into {terms}."
    yield from describe_distillation(results)


def describe_distillation(results: ExperimentResults) -> Iterator[str]:
    """Yield, for each distilled system, a sentence on its text and one on how much of its teacher's gain it has.

    Args:
        results: The results of an experiment.
    """
    metric = results.main.evaluation.primary_metric
    for system, distilled in results.distillation.items():
        origin = "made by substituting subtrees" if distilled.from_trees else "of the source text"
        yield (
            f"For {system}, {distilled.teacher} translated {distilled.sentences.selected:,} sentences {origin}; "
            f"selection {distilled.sentences.describe_dropped()}."
        )
        gain, teacher_gain = (format_score(value, metric, "+") for value in (distilled.gain, distilled.teacher_gain))
        sign = -1 if metric == "ter" else 1
        if sign * distilled.gain > 0 and sign * distilled.teacher_gain > 0:
            fraction = distilled.gain / distilled.teacher_gain
            title = METRIC_TITLES[metric]
            yield f"{system} keeps {fraction:.0%} of its teacher's gain in {title}: {gain} of {teacher_gain}."
        else:
            yield f"{system} changes {METRIC_TITLES[metric]} by {gain}, and its teacher by {teacher_gain}."


def describe_term_accuracy(results: ExperimentResults) -> Iterator[str]:
    """Yield a sentence on each system's term accuracy for each test set, if there is a glossary.

    Args:
        results: The results of an experiment.
    """
    for test, accuracy in results.term_accuracy.items():
        test_set = f"the test set {test}" if len(results.term_accuracy) > 1 else "the test set"
        if not accuracy.terms:
            yield f"No term of the glossary occurs in {test_set}."
            continue
        scores = ", ".join(f"{name} {percent:.1f}%" for name, percent in accuracy.systems.items())
        yield (
            f"Term accuracy on {test_set} (occurrences: {accuracy.terms:,}): {scores}. "
            f"The reference has {accuracy.reference:.1f}%."
        )


def describe_omissions(results: ExperimentResults) -> Iterator[str]:
    """Yield sentences on dropped sentence pairs, omitted default systems and missing parses.

    Args:
        results: The results of an experiment.
    """
    yield from _describe_dropped_pairs(results.main.corpus)
    for corpus in results.corpora[1:]:
        yield from _describe_dropped_pairs(corpus.counts, f" of {corpus.file}")
    for name, reason in results.omitted_systems.items():
        yield f"The default system {name} is left out: {reason}."
    if results.projected_side:
        yield (
            f"The {results.projected_side} side was not parsed: its trees are only projected from the other side's "
            "through the word alignment, so the treebank adds few new pairs."
        )
    if results.treebank and results.treebank.failed_parses:
        yield f"Training pairs with a failed parse, which gave no treebank pairs: {results.treebank.failed_parses:,}."


def _describe_dropped_pairs(counts: CorpusCounts, qualifier: str = "") -> Iterator[str]:
    dropped = {
        "markup": counts.markup,
        "an empty side": counts.empty,
        "longer than --max-tokens": counts.too_long,
        "sides of very different lengths": counts.ill_matched,
        "a repeat of a dev or test pair": counts.held_out_copies,
        "beyond the largest of --train-sizes": counts.unused,
    }
    if total := sum(dropped.values()):
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in dropped.items() if count)
        yield f"Dropped {total:,} of the {counts.pairs:,} pairs{qualifier} ({reasons})."
