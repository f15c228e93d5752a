"""Results as table rows, and as Markdown, CSV and LaTeX. User-supplied names are escaped in each format."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from treephrase.defaults import TableFormat
from treephrase.evaluation.results import (
    MIN_BOOTSTRAP_SENTENCES,
    SIGNIFICANCE_LEVEL,
    EvaluationResults,
    EvaluationScores,
    MetricScore,
)
from treephrase.report.summary import (
    METRIC_TITLES,
    describe_caveats,
    describe_runs_and_test,
    format_conclusion,
    format_difference,
    format_interval,
    format_method,
    format_p_value,
    format_score,
    format_sentence_count,
    format_signatures,
)
lazy from treephrase.experiment.results import ExperimentResults, TrainingSizeResults
lazy from treephrase.io.atomic import escape_spreadsheet_cell

_TWO_STAR_LEVEL = 0.01
_LATEX_ESCAPES = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
}


def build_score_rows(evaluation: EvaluationScores) -> list[list[str]]:
    """Return a header row, and one row per metric and system.

    Args:
        evaluation: The scores on one test set.
    """
    baseline = evaluation.baseline
    has_intervals = evaluation.sentences >= MIN_BOOTSTRAP_SENTENCES
    rows = [["metric", "system", "score", "difference", "95% interval", "p"]]
    for metric in evaluation.signatures:
        rows.append(
            [METRIC_TITLES[metric], baseline.name, format_score(baseline.scores[metric].value, metric), "", "", ""]
        )
        for system in evaluation.other_systems:
            score = system.scores[metric]
            interval = format_interval(score) if has_intervals else "-"
            value = format_score(score.value, metric)
            rows.append(["", system.name, value, format_difference(score), interval, format_p_value(score.p)])
    return rows


def build_statistics_rows(results: TrainingSizeResults) -> list[list[str]]:
    """Return a header row, and one row per trained system with its phrase table statistics and dev BLEU.

    Args:
        results: The systems at one training size.
    """
    added = "added pairs" if any(system.recipe.teacher for system in results.trained_systems) else "treebank pairs"
    rows = [["system", "entries", "Moses pairs", added, "in both", "word pairs", "dev BLEU"]]
    for system in results.trained_systems:
        table = system.table
        counts = (f"{count:,}" for count in (table.rows, table.base_types, table.added_types, table.shared_types))
        word_pairs = f"{table.to_dict()['word_pair_percent']:.0f}%" if table.added_tokens else ""
        rows.append([system.name, *counts, word_pairs, f"{system.tuned.dev_bleu:.2f}"])
    return rows


def build_corpus_rows(results: ExperimentResults) -> list[list[str]]:
    """Return a header row, and one row per training corpus with its size, share and weights.

    Args:
        results: The results of an experiment with extra corpora. The language model weights are its first system's.
    """
    system = next(iter(results.main.systems))
    rows = [["corpus", "pairs", "words", "share", "table weight", "weighted share", "LM weight"]]
    for corpus in results.corpora:
        sizes = f"{corpus.counts.train:,}", f"{corpus.words:,}", f"{corpus.share:.1%}"
        weights = f"{corpus.weight:g}", f"{corpus.weighted_share:.1%}", f"{corpus.lm_weights[system]:.3f}"
        rows.append([corpus.file, *sizes, *weights])
    return rows


def build_curve_rows(curve: Sequence[TrainingSizeResults]) -> list[list[str]]:
    """Return a header row, the baseline's score by the first metric, and each other system's difference from it.

    Args:
        curve: The points of a learning curve, one per column.
    """
    metric = curve[0].evaluation.primary_metric
    rows = [[f"{METRIC_TITLES[metric]} by training pairs", *(f"{point.corpus.train:,}" for point in curve)]]
    baseline, *others = zip(*(point.trained_systems for point in curve), strict=True)
    rows.append([baseline[0].name, *(format_score(results.scores[metric].value, metric) for results in baseline)])
    for system in others:
        scores = [results.scores[metric] for results in system]
        rows.append([system[0].name, *(format_difference(score) + ("*" if score.verdict else "") for score in scores)])
    return rows


def format_markdown(tests: Sequence[EvaluationResults]) -> str:
    """Return a Markdown section per test set, with its table of scores.

    Args:
        tests: The results on each test set.
    """
    blocks = []
    for results in tests:
        evaluation = results.evaluation
        header, *rows = ("| " + " | ".join(map(_escape_markdown, row)) + " |" for row in build_score_rows(evaluation))
        blocks += [f"## {_escape_markdown(results.test_name)}"] if results.test_name else []
        blocks.append(_escape_markdown(format_conclusion(evaluation)))
        blocks.append("\n".join([header, "|---|---" + "|--:" * 4 + "|", *rows]))
        blocks.append(_escape_markdown(" ".join([format_method(evaluation), *describe_caveats(results)])))
        blocks.append(
            "\n".join(f"- {METRIC_TITLES[metric]}: `{text}`" for metric, text in evaluation.signatures.items())
        )
    return "\n\n".join(blocks) + "\n"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", " ".join(text.split()))


def format_csv(tests: Sequence[EvaluationResults]) -> str:
    """Return CSV with one row per test set, system and metric.

    Args:
        tests: The results on each test set.
    """
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(
        ["test", "system", "metric", "score", "difference", "low", "high", "p", "p_uncorrected", "signature"]
    )
    for results in tests:
        evaluation = results.evaluation
        for system in evaluation.systems:
            names = escape_spreadsheet_cell(results.test_name or ""), escape_spreadsheet_cell(system.name)
            for metric, score in system.scores.items():
                comparison = [score.difference, *score.difference_interval, score.p, score.p_uncorrected]
                if system is evaluation.baseline:
                    comparison = [None] * len(comparison)
                values = ["" if value is None else round(value, 6) for value in (score.value, *comparison)]
                writer.writerow([*names, metric, *values, evaluation.signatures[metric]])
    return stream.getvalue()


def format_latex(tests: Sequence[EvaluationResults]) -> str:
    """Return one LaTeX table that needs no package: a block per test set, with scores and differences.

    Args:
        tests: The results on each test set.
    """
    metrics = tests[0].evaluation.signatures
    lines = [
        r"\begin{table*}",
        r"\centering\small\setlength{\tabcolsep}{3pt}",
        rf"\begin{{tabular}}{{l{r'r@{~}l' * len(metrics)}}}",
        r"\hline",
        _format_latex_row(["System", *(rf"\multicolumn{{2}}{{c}}{{{METRIC_TITLES[metric]}}}" for metric in metrics)]),
        r"\hline",
        *(line for results in tests for line in _format_latex_block(results)),
        r"\end{tabular}",
        rf"\caption{{{_format_latex_caption(tests)}}}",
        r"\label{tab:results}",
        *(rf"{{\footnotesize\raggedright {note}\par}}" for note in _format_latex_signatures(tests)),
        r"\end{table*}",
    ]
    return "".join(f"{line}\n" for line in lines)


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(char, char) for char in " ".join(text.split()))


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_latex_block(results: EvaluationResults) -> Iterator[str]:
    evaluation = results.evaluation
    title = (f"{_escape_latex(results.test_name)}, " if results.test_name else "") + format_sentence_count(evaluation)
    yield _format_latex_row([rf"\multicolumn{{{1 + 2 * len(evaluation.signatures)}}}{{l}}{{\emph{{{title}}}}}"])
    for system in evaluation.systems:
        cells = [_escape_latex(system.name)]
        for metric, score in system.scores.items():
            is_best = all(score.gain >= other.scores[metric].gain for other in evaluation.systems)
            value = format_score(score.value, metric)
            cells.append(rf"\textbf{{{value}}}" if is_best and evaluation.other_systems else value)
            cells.append("" if system is evaluation.baseline else _format_latex_difference(score))
        yield _format_latex_row(cells)
    yield r"\hline"


def _format_latex_difference(score: MetricScore) -> str:
    stars = "" if not score.verdict or score.p is None else "^{**}" if score.p < _TWO_STAR_LEVEL else "^{*}"
    return rf"{{\scriptsize${format_difference(score)}{stars}$}}"


def _format_latex_caption(tests: Sequence[EvaluationResults]) -> str:
    sentences = []
    if any(results.evaluation.other_systems for results in tests):
        baseline = _escape_latex(tests[0].evaluation.baseline.name)
        sentences.append(f"Scores, the best in bold, each with its difference from {baseline}.")
    if any(results.evaluation.has_p_values for results in tests):
        sentences.append(f"One star marks $p < {SIGNIFICANCE_LEVEL}$, and two $p < {_TWO_STAR_LEVEL}$.")
    notes = [[*describe_runs_and_test(results.evaluation), *describe_caveats(results)] for results in tests]
    return " ".join([*sentences, *map(_escape_latex, _merge_notes(tests, notes))]) or "Scores."


def _format_latex_signatures(tests: Sequence[EvaluationResults]) -> list[str]:
    """Return the signatures with a line break allowed after each ``|``, since they contain no spaces."""
    lines = _merge_notes(tests, [format_signatures(results.evaluation) for results in tests])
    bar = _LATEX_ESCAPES["|"]
    return [_escape_latex(line).replace(bar, bar + r"\allowbreak{}") for line in lines]


def _merge_notes(tests: Sequence[EvaluationResults], notes: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the notes that all test sets share, then each test set's remaining notes after its name."""
    common_notes = [note for note in notes[0] if all(note in test_notes for test_notes in notes)]
    yield from common_notes
    for results, test_notes in zip(tests, notes, strict=True):
        if remaining := [note for note in test_notes if note not in common_notes]:
            yield f"On {results.test_name}: {' '.join(remaining)}"


FORMATTERS: Mapping[TableFormat, Callable[[Sequence[EvaluationResults]], str]] = {
    "markdown": format_markdown,
    "csv": format_csv,
    "latex": format_latex,
}
