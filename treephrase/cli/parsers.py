"""Commands that use, train and score parsers."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import treephrase
from parser.config import PRECISIONS, PRESETS, TREE_FORMATS
from treephrase.cli import common
from treephrase.cli.evaluation import print_table
lazy from parser.serialization import is_dependency_parser_file


def _make_flag_pair(name: str, help_text: str) -> common.Decorator:
    """Return the flags ``--NAME`` and ``--no-NAME``, whose value is None if neither is given."""
    return click.option(f"--{name}/--no-{name}", default=None, help=help_text)


_length_control_option = _make_flag_pair(
    "length-control", "Paper preset: mask outputs that cannot form a tree, instead of repairing it."
)
_search_options = common.combine_decorators(
    click.option("--beam", type=int, metavar="N", help="Beam width.  [default: 1 for fast, 5 for paper]"),
    _length_control_option,
)


def _make_parser_options(required: bool) -> common.Decorator:
    """Return the options that select and configure a parser. With `required`, ``--model`` must be given."""
    model_help = "A language code, universal, spacy:NAME, or a file from train-parser. Repeat it for an ensemble."
    return common.combine_decorators(
        click.option("--model", required=required, multiple=True, metavar="MODEL", help=model_help),
        _search_options,
        common.make_path_option("--reranker", "Rerank the beam's trees with a file from train-parser --reranker."),
        click.option("--rerank-weight", default=1.0, metavar="X", help="Weight of the reranker's score."),
        common.device_option,
        click.option(
            "--precision", type=click.Choice(PRECISIONS), default="auto", help="Numeric precision of the network."
        ),
    )


@click.command()
@click.argument("text")
@common.make_output_option("TREES", "Output file for the trees.", default="-")
@common.tokenized_option
@click.option(
    "--format",
    type=click.Choice(TREE_FORMATS),
    default=TREE_FORMATS[0],
    help="Output format; conllu is for dependency trees.",
)
@_make_parser_options(required=True)
@common.threads_option
@common.pass_progress
def parse(**options: Any) -> None:
    """Parse a text into one tree per line."""
    treephrase.parse(**options)


@click.command()
@click.argument("treebanks", nargs=-1, required=True, metavar="TREEBANK...")
@click.option("--dev", required=True, multiple=True, metavar="TREEBANK", help="Trees for selecting the best epoch.")
@common.make_output_option("MODEL", "Output file for the parser.")
@click.option("--lang", default="en", metavar="CODE", help="The language whose rules retokenise the trees.")
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    default="fast",
    help="Model preset; the options below override its settings.",
)
@click.option("--reranker", is_flag=True, help="Train a language model of trees for reranking, not a parser.")
@click.option("--epochs", type=int, metavar="N", help="Training epochs.  [default: 40 for fast, 100 for paper]")
@click.option("--minutes", type=float, metavar="X", help="Time limit for the whole training schedule.")
@_make_flag_pair("subwords", "Use BPE subwords as features of each word.")
@_make_flag_pair("unknown-bias", "Add the unknown embedding to every feature.")
@_make_flag_pair("pos-task", "Train POS tagging as an auxiliary task.")
@common.make_path_option("--vectors", "Initialise the embeddings from a GloVe or word2vec text file.")
@click.option("--encoder", metavar="NAME", help="Add a Hugging Face encoder, by name or directory.")
@_make_flag_pair("fine-tune", "Fine-tune the --encoder.  [default: frozen]")
@click.option("--silver", multiple=True, metavar="TREES", help="Also train on a stronger parser's output.")
@click.option("--silver-ratio", type=float, metavar="X", help="Silver trees per gold tree in each epoch.  [default: 2]")
@_search_options
@common.seed_option
@common.device_option
@common.threads_option
@common.json_option
@common.pass_progress
def train_parser(as_json: bool, **options: Any) -> None:
    """Train a parser on files or directories of trees: bracketed, CoNLL-U or CoNLL-X.

    After an interruption, the same command resumes from the last epoch.
    """
    score = treephrase.train_parser(**{name: value for name, value in options.items() if value is not None})
    if options["reranker"]:
        name = "dev_perplexity"
    else:
        name = "dev_las" if is_dependency_parser_file(Path(options["output"])) else "dev_f1"
    common.print_statistics({name: score}, as_json)


@click.command()
@click.argument("gold")
@click.argument("test", required=False)
@common.make_path_option("--params", "An EVALB parameter file.  [default: Collins' settings]")
@_make_parser_options(required=False)
@common.json_option
def evalb(as_json: bool, **options: Any) -> None:
    """Score the trees in TEST, or a --model, against gold trees."""
    scores = asdict(treephrase.evalb(**options))
    overall = scores.pop("all")
    attachment = scores.pop("attachment")
    if as_json:
        common.print_json(overall | scores | ({"attachment": attachment} if attachment else {}))
        return
    columns = {"all": overall, "cut-off": scores["within_cutoff"], **scores["by_length"]}
    rows = [
        [name.replace("_", " "), *(common.format_number(column[name]) for column in columns.values())]
        for name in overall
    ]
    print_table([["words", *columns], *rows])
    if attachment:
        click.echo("UAS {uas:.2f} and LAS {las:.2f}, on {words:,} words.".format(**attachment))
