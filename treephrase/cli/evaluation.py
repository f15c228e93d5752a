"""The command that scores translations, and result tables for the terminal."""

import os
from collections.abc import Sequence
from typing import Any

import click

import treephrase
from moses_integration.text.languages import resolve_language
from treephrase.cli import common
from treephrase.defaults import TABLE_FORMATS, TableFormat
from treephrase.errors import ValidationError
from treephrase.evaluation.results import EvaluationResults
from treephrase.report.summary import describe_caveats, format_conclusion, format_method, format_signatures
from treephrase.report.tables import FORMATTERS, build_score_rows
lazy from treephrase.evaluation.evaluate import derive_system_names
lazy from treephrase.report.comparison import render_comparison_page


def print_table(rows: Sequence[Sequence[str]], text_column_count: int = 1) -> None:
    """Print aligned columns.

    Args:
        rows: The cells, starting with the header row.
        text_column_count: The number of leading left-aligned columns. The others are numbers, and right-aligned.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row_index, row in enumerate(rows):
        cells = (
            f"{cell:{'<' if column_index < text_column_count else '>'}{width}}"
            for column_index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        click.secho("  ".join(cells).rstrip(), bold=row_index == 0)
    click.echo()


def print_results(results: EvaluationResults) -> None:
    """Print the scores on one test set, with the conclusion, the method and the signatures.

    Args:
        results: The results on that test set.
    """
    evaluation = results.evaluation
    if results.test_name:
        click.secho(f"Test set: {results.test_name}", bold=True)
    print_table(build_score_rows(evaluation), text_column_count=2)
    click.secho(format_conclusion(evaluation), bold=True)
    click.echo(
        "\n".join([format_method(evaluation), *describe_caveats(results), "", *format_signatures(evaluation), ""])
    )


@click.command()
@click.argument("reference")
@click.argument("outputs", nargs=-1, required=True, metavar="[NAME=]BASELINE [[NAME=]SYSTEM]...")
@click.option("--lang", required=True, metavar="CODE", help="The language of the text.")
@click.option("--raw", is_flag=True, help="The text is detokenised, as for published scores.")
@click.option("--lowercase", is_flag=True, help="Ignore letter case.")
@click.option(
    "--reference", "extra_references", multiple=True, metavar="FILE", help="An additional reference; may be repeated."
)
@click.option(
    "--runs",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Group each N consecutive unnamed files as the runs of one system.",
)
@common.comparison_options
@click.option(
    "--format",
    "output_format",
    type=click.Choice(TABLE_FORMATS),
    default="text",
    help="Output format; html is the full report.",
)
@common.make_path_option("--train", "The target side of the training text, for the analysis by word frequency.")
@common.make_path_option("--parser", "The parser for the analysis, or none.  [default: the bundled one]", "MODEL")
@common.trust_input_option
@common.json_option
def evaluate(
    reference: str,
    outputs: tuple[str, ...],
    extra_references: tuple[str, ...],
    runs: int,
    output_format: TableFormat,
    as_json: bool,
    **options: Any,
) -> None:
    """Score translations, and test each against the baseline.

    The files are tokenised text, unless --raw. Each may be plain lines, or WMT's SGML or XML. Files with
    one NAME are the runs of one system. --json and --format html add an analysis of the errors.
    """
    analysis = as_json or output_format == "html"
    references = [reference, *extra_references]
    results = treephrase.evaluate(references, parse_system_arguments(outputs, runs), analysis=analysis, **options)
    if as_json:
        common.print_json(results)
    elif output_format == "text":
        print_results(results.record)
    elif output_format == "html":
        click.echo(render_comparison_page(results.record, resolve_language(options["lang"])).encode())
    else:
        click.echo(FORMATTERS[output_format]([results.record]), nl=False)


def split_named_path(argument: str) -> tuple[str, str]:
    """Split an `argument` of the form ``NAME=FILE``. The name is empty for a bare path, which may itself contain ``=``.

    >>> split_named_path("nmt=lr=0.1/out.es"), split_named_path("runs/lr=0.1")
    (('nmt', 'lr=0.1/out.es'), ('', 'runs/lr=0.1'))
    """
    name, _, file = argument.partition("=")
    if not name or not file or os.sep in name or os.path.lexists(argument):
        return "", argument
    return name, os.path.expanduser(file)  # noqa: PTH111 (Path would normalise the rest of the path)


def parse_system_arguments(arguments: Sequence[str], runs: int = 1) -> dict[str, list[str]]:
    """Group translation files by system. An unnamed system is named after its first file.

    Args:
        arguments: Each is ``FILE`` or ``NAME=FILE``.
        runs: The number of consecutive unnamed files that form one system.

    Returns:
        The files by system name, in the order of `arguments`.

    Raises:
        ValidationError: `runs` is above 1 with named files or does not divide the number of files, or a derived name
            equals an explicit one.
    """
    named_paths = list(map(split_named_path, arguments))
    unnamed_files = [file for name, file in named_paths if not name]
    if runs > 1 and len(unnamed_files) < len(named_paths):
        raise ValidationError("--runs groups files without names; give each run of a named system as NAME=FILE")
    if len(unnamed_files) % runs:
        raise ValidationError(
            f"the number of output files must be a multiple of --runs {runs}, got {len(unnamed_files)}"
        )
    derived_names = [name for name in derive_system_names(unnamed_files[::runs]) for _ in range(runs)]
    if conflicts := set(derived_names) & {name for name, _ in named_paths}:
        raise ValidationError(f"{conflicts.pop()} is both a name and a file without one; give every file as NAME=FILE")
    systems: dict[str, list[str]] = {}
    for name, file in named_paths:
        systems.setdefault(name or derived_names.pop(0), []).append(file)
    return systems
