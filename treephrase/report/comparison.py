"""Template rendering, and the HTML page with the scores and the error analysis.

``evaluate --format html`` prints this page, and an experiment's report extends it.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from treephrase.evaluation.results import ErrorAnalysis, EvaluationResults, SystemAnalysis
from treephrase.report import summary, tables

_MAX_BREAKDOWN_ROWS = 12
_BREAKDOWN_HEADINGS = {
    "bleu_by_length": ("BLEU by reference length", "words", "sentences"),
    "f1_by_frequency": ("Word F1 by frequency in training", "frequency", "words"),
    "f1_by_tag": ("Word F1 by part of speech", "tag", "words"),
    "recall_by_label": ("Recall of the reference's constituents", "label", "nodes"),
}
"""By field of `SystemAnalysis`: the title, the heading of the buckets, and the unit of their sizes."""

_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_TEMPLATES = Environment(
    loader=PackageLoader("treephrase.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_template(template: str, **variables: object) -> Markup:
    """Render a template, with all text escaped and characters that XML forbids replaced.

    Args:
        template: The name of a file in ``templates/``.
        **variables: The template's variables.
    """
    return Markup(_INVALID_XML_CHARACTER.sub("\ufffd", _TEMPLATES.get_template(template).render(variables)))


def render_comparison_page(results: EvaluationResults, language: str) -> str:
    """Render the report of ``evaluate --format html``.

    Args:
        results: The results of `evaluate`, with the error analysis.
        language: The language of the translations.
    """
    assert results.analysis
    return render_page(
        "comparison.html", results, results.analysis, target_language=language, source_lines=None, derivations={}
    )


def render_page(template: str, test: EvaluationResults, analysis: ErrorAnalysis, **variables: object) -> str:
    """Render comparison.html, or a template that extends it.

    Args:
        template: The name of the template.
        test: The results on the main test set.
        analysis: The error analysis on that test set.
        **variables: Further variables of the template.
    """
    ranking = [system.name for system in summary.rank_systems(test.evaluation.systems, test.evaluation.primary_metric)]
    baseline, *other_systems = analysis.systems
    systems = [baseline, *sorted(other_systems, key=lambda system: ranking.index(system.name))]
    return render_template(
        template,
        test=test,
        analysis=analysis,
        systems=systems,
        breakdowns=_build_breakdowns(systems, analysis.sizes),
        summary=summary,
        tables=tables,
        AxisScale=_AxisScale,
        **variables,
    )


class _AxisScale:
    """Maps values to positions on a chart's axis, in per cent, with a margin at both ends."""

    def __init__(self, values: Iterable[float]) -> None:
        values = list(values)
        self.low = min(values)
        self.high = max(values)

    def __call__(self, value: float) -> float:
        return round(4 + 92 * (value - self.low) / (self.high - self.low), 2) if self.high > self.low else 50


class _BreakdownRow(NamedTuple):
    """One bucket: its size in the reference, the baseline's value, and each other system's difference from that."""

    name: str
    size: int | None
    baseline: float
    differences: list[float]


class _BreakdownTable(NamedTuple):
    """One table of the error analysis. `unit` heads the column of bucket sizes, if there is one."""

    title: str
    bucket_heading: str
    unit: str | None
    rows: list[_BreakdownRow]


def _build_breakdowns(
    systems: Sequence[SystemAnalysis], bucket_sizes: Mapping[str, Mapping[str, int]]
) -> Iterator[_BreakdownTable]:
    """Yield the overall table, then one per breakdown. Only the most frequent tags and labels get a row."""
    overall = [_get_overall_values(system) for system in systems]
    yield _BreakdownTable("Whole test set", "per cent", None, _build_rows(overall, {}))
    for field_name, headings in _BREAKDOWN_HEADINGS.items():
        if sizes := bucket_sizes[field_name]:
            rows = _build_rows([getattr(system, field_name) for system in systems], sizes)
            yield _BreakdownTable(*headings, rows[:_MAX_BREAKDOWN_ROWS])


def _get_overall_values(system: SystemAnalysis) -> dict[str, float]:
    precisions = {f"{order}-gram precision": value for order, value in system.precisions.items()}
    return {**precisions, "length ratio": 100 * system.length_ratio, "word order (RIBES)": system.ribes}


def _build_rows(systems: Sequence[Mapping[str, float]], sizes: Mapping[str, int]) -> list[_BreakdownRow]:
    baseline, *other_systems = systems
    return [
        _BreakdownRow(name, sizes.get(name), value, [system[name] - value for system in other_systems])
        for name, value in baseline.items()
    ]
