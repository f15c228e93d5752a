"""Commands that merge and inspect the tables of existing models."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

import click

import treephrase
from moses_integration.phrase_table.settings import TABLE_COMBINATIONS
from treephrase.cli import common


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MOSES_INI MOSES_INI...")
@common.make_output_option("DIR", "Output directory for the model.")
@click.option(
    "--combination",
    type=click.Choice(TABLE_COMBINATIONS),
    default="interpolate",
    help="Average the scores, sum the counts, or take each entry from the first model that has it.",
)
@common.make_list_option("--weights", "One weight for each model.  [default: equal]", "", "X,Y", click.FLOAT)
@click.option("--dev", nargs=2, metavar="SOURCE TARGET", help="Choose the weights by cross-entropy on this dev set.")
@common.make_path_option("--dev-links", "The word alignment of the dev set.  [default: it is aligned on its own]")
@click.option("--raw", is_flag=True, help="The dev set is raw, and goes through the first model's text pipeline.")
@click.option(
    "--provenance/--no-provenance",
    default=None,
    help="Add scores that indicate each entry's models.  [default: only for fill-up]",
)
@click.option("--keep-smoothing", is_flag=True, help="With counts, keep the discounts of smoothed tables.")
@common.trust_input_option
@common.make_path_option("--temp-dir", "Directory for temporary files.  [default: the output directory]", "DIR")
@common.threads_option
@common.json_option
@common.pass_progress
def combine(weights: list[float], as_json: bool, **options: Any) -> None:
    """Merge the phrase tables and reordering tables of existing Moses models.

    The models are not modified, and a phrase table can replace a moses.ini. The new model has the feature weights and
    the text pipeline of the first.
    """
    result = treephrase.combine(weights=weights or None, **options)
    if as_json:
        common.print_json(asdict(result))
        return
    columns = {"model": [*options["models"]], "rows": [f"{rows:,}" for rows in result.model_rows]}
    if result.weights:
        columns["weight"] = [f"{weight:.4g}" for weight in result.weights]
    _print_columns(columns, text_columns=["model"])
    click.echo()
    names = "rows", "shared_rows", "cross_entropy", "uniform_cross_entropy"
    common.print_statistics({name: value for name in names if (value := getattr(result, name)) is not None}, False)


@click.command()
@common.config_option
@click.argument("phrase", nargs=-1, required=True, metavar="PHRASE")
@click.option("--raw", is_flag=True, help="The phrase is raw, and goes through the model's text pipeline.")
@click.option("--reordering", is_flag=True, help="Also list the scores of the reordering tables.")
@click.option("-n", "--limit", type=click.IntRange(0), default=20, metavar="N", help="Entries to list; 0 lists all.")
@common.json_option
def lookup(phrase: Sequence[str], limit: int, as_json: bool, **options: Any) -> None:
    """List a model's entries for a source phrase, best first.

    The exit status is 1 if there is none. In the headings, f is the source phrase and e the target phrase.
    """
    text = " ".join(phrase)
    entries = treephrase.lookup(phrase=text, **options)
    shown = entries[: limit or None]
    if as_json:
        common.print_json([asdict(entry) for entry in shown])
    elif shown:
        _print_entries(shown)
    if len(shown) < len(entries):
        click.echo(f"{len(shown):,} of {len(entries):,} entries; --limit 0 lists all", err=True)
    if not entries:
        suggestion = "" if options["raw"] or text.replace(" ", "").isalnum() else "; if it is not tokenised, add --raw"
        click.echo(f"no entry for {text!r}{suggestion}", err=True)
        click.get_current_context().exit(1)


def _print_entries(entries: Sequence[treephrase.PhraseEntry]) -> None:
    """Print a line for each of `entries`. The source is shown only if it varies, by its annotations."""
    text_columns = "source", "target", "alignment", "table", "provenance"
    rows = [
        {
            "source": entry.source,
            "target": entry.target,
            "score": f"{entry.score:.3f}",
            **{name: f"{score:.4g}" for name, score in entry.scores.items()},
            **{name: f"{count:.9g}" for name, count in entry.counts.items()},
            **{
                f"{table}:{name}" if len(entry.reordering) > 1 else name: f"{score:.3f}"
                for table, scores in entry.reordering.items()
                for name, score in scores.items()
            },
            "alignment": entry.alignment,
            "table": entry.table,
            "provenance": ", ".join(entry.provenance),
        }
        for entry in entries
    ]
    columns = {name: [row.get(name, "") for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}
    if len(set(columns["source"])) == 1:
        del columns["source"]
    if not any(columns["provenance"]):
        del columns["provenance"]
    _print_columns(columns, text_columns)


def _print_columns(columns: dict[str, list[str]], text_columns: Sequence[str]) -> None:
    """Print `columns` under their names, with `text_columns` aligned to the left and the others to the right."""
    padded_columns = []
    for name, cells in columns.items():
        width = max(map(len, [name, *cells]))
        padded_columns.append(
            [cell.ljust(width) if name in text_columns else cell.rjust(width) for cell in [name, *cells]]
        )
    for row in zip(*padded_columns, strict=True):
        click.echo("  ".join(row).rstrip())
