"""Rerun the studies of docs/study.md through `treephrase.run`, and print their tables as Markdown.

The studies are `paper` (Tinsley, Hearne and Way 2009), `beyond` (pre-ordering, with a learning curve) and `context`
(context models). The corpus is an experiment file. Each study is an experiment in its own subdirectory, so it can be
interrupted and resumed.
"""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

import treephrase
from treephrase.cli.common import TerminalProgress
from treephrase.evaluation.results import MetricScore
from treephrase.experiment.experiment_file import ExperimentOverrides
from treephrase.experiment.results import ExperimentResults, SystemResults
from treephrase.report.summary import format_difference, format_interval, format_p_value
from treephrase.report.tables import build_curve_rows

PUBLISHED_BLEU = {
    **{"baseline": 33.41, "tree": 33.97, "tree-only": 31.53, "strict": 34.14},
    **{"tree-x2": 33.86, "tree-x3": 33.61, "tree-x5": 33.77, "two-tables": 33.65, "tree-max7": 33.87},
    **{"tbx": 31.02, "tbx-tree": 31.99, "unionx": 32.77, "unionx-tree": 33.84, "tb-words": 33.56, "union-words": 33.55},
}
"""BLEU in the paper's Tables 2 to 10."""

PREORDERING_SYSTEMS = ["tree", "strict", "rewrite", "rewrite-small", "rewrite-words"]
CONTEXT_SYSTEMS = ["context", "rewrite-context"]
COMPARISON_HEADER = ["Difference", "95% interval", "p"]
HEADER = ["System", "Rows", "Dev", "BLEU", *COMPARISON_HEADER]


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n", flush=True)


def _format_comparison(score: MetricScore) -> list[str]:
    """Return the cells of `COMPARISON_HEADER`, which are empty for the baseline."""
    if score.difference_interval == (0, 0):
        return [""] * len(COMPARISON_HEADER)
    return [format_difference(score), format_interval(score), format_p_value(score.p)]


def _format_row(system: SystemResults) -> list[str]:
    """Return the cells of `HEADER`."""
    score = system.scores["bleu"]
    values = f"{system.table.rows:,}", f"{system.tuned.dev_bleu:.2f}", f"{score.value:.2f}"
    return [f"`{system.name}`", *values, *_format_comparison(score)]


def _run_experiment(
    arguments: argparse.Namespace, study: str, **overrides: Unpack[ExperimentOverrides]
) -> ExperimentResults:
    """Run the experiment file with `overrides` in the subdirectory `study`. All scores ignore case."""
    overrides["lowercase"] = True
    experiment = treephrase.read_experiment(arguments.corpus, **overrides)
    output = arguments.output / study
    return treephrase.run(
        experiment, output, device=arguments.device, threads=arguments.threads, progress=TerminalProgress()
    ).record


def _run_paper_study(arguments: argparse.Namespace) -> None:
    """Run the systems of the paper, and print their BLEU scores beside the published ones."""
    results = _run_experiment(
        arguments, "paper", systems=["paper"], smoothing="none", train_sizes=[max(arguments.train_sizes)]
    )
    rows = []
    for system in results.main.trained_systems:
        published = PUBLISHED_BLEU[system.name]
        difference = published - PUBLISHED_BLEU["baseline"]
        rows.append([*_format_row(system), f"{published:.2f}", f"{difference:+.2f}" if difference else ""])
    _print_table([*HEADER, "Paper", "Its difference"], rows)


def _run_study_with_ablation(
    arguments: argparse.Namespace, study: str, ablation: str, **overrides: Unpack[ExperimentOverrides]
) -> ExperimentResults:
    """Print the systems' comparison with the baseline, and with `ablation`, the system that uses no trees."""
    ablation_overrides = overrides.copy()
    ablation_overrides["compare_with"] = ablation
    _, *systems = _run_experiment(arguments, study, **ablation_overrides).main.trained_systems
    results = _run_experiment(arguments, study, **overrides)  # repeats only the evaluation and the report
    _print_table(HEADER, map(_format_row, results.main.trained_systems))
    _print_table(
        [f"Against `{ablation}`", *COMPARISON_HEADER],
        ([f"`{system.name}`", *_format_comparison(system.scores["bleu"])] for system in systems),
    )
    return results


def _run_preordering_study(arguments: argparse.Namespace) -> None:
    """Run the pre-ordering systems, and print their scores and their learning curve."""
    results = _run_study_with_ablation(
        arguments, "beyond", "rewrite-words", systems=PREORDERING_SYSTEMS, train_sizes=arguments.train_sizes
    )
    if results.curve:
        header, *rows = build_curve_rows(results.curve)
        _print_table(header, rows)


def _run_context_study(arguments: argparse.Namespace) -> None:
    """Run the systems with a context model, and print their gains with and without n-best rescoring.

    `run` measures the gain of rescoring by the first metric on the main test set.
    """
    sizes = [max(arguments.train_sizes)]
    results = _run_study_with_ablation(
        arguments, "context", "context", systems=CONTEXT_SYSTEMS, train_sizes=sizes, metrics=["bleu"]
    )
    rows = []
    for name in CONTEXT_SYSTEMS:
        gain = results.main.systems[name].scores["bleu"].difference
        rows.append([f"`{name}`", f"{gain - results.gains[name]['rescoring']:+.2f}", f"{gain:+.2f}"])
    _print_table(["Against `baseline`", "Not rescored", "Rescored"], rows)


def main() -> None:
    """Run the studies that the command line selects."""
    studies = {"paper": _run_paper_study, "beyond": _run_preordering_study, "context": _run_context_study}
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("corpus", type=Path, metavar="CORPUS.toml")
    argument_parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    argument_parser.add_argument("--train-sizes", type=int, nargs="+", default=[5_000, 15_000, 45_000], metavar="N")
    argument_parser.add_argument("--only", nargs="+", choices=studies, default=studies)
    argument_parser.add_argument("--device", default="auto", metavar="NAME")
    argument_parser.add_argument("--threads", type=int, metavar="N")
    arguments = argument_parser.parse_args()
    for study in arguments.only:
        studies[study](arguments)


if __name__ == "__main__":
    main()
