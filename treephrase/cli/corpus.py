"""Commands that download, prepare and align a corpus, and that inspect a parallel treebank."""

from typing import Any

import click

import treephrase
from treephrase.cli import common
from treephrase.defaults import CASES, EUROPARL_URL, PAIR_FORMATS, SIDES
from treephrase.progress import Progress
lazy from treephrase.io.atomic import is_standard_output
lazy from treephrase.treebank.tree_pairs import find_pairs


@click.command()
@click.argument("corpus", metavar="europarl")
@click.option("--pair", required=True, metavar="XX-en", help="English and one other language, such as es-en.")
@common.make_output_option("DIR", "Output directory for the two files.")
@click.option("--mirror", default=EUROPARL_URL, metavar="URL", help="Base URL of the archives.")
@common.pass_progress
def fetch(progress: Progress, **options: Any) -> None:
    """Download a language pair of Europarl, and print the paths of its two files."""
    click.echo("\n".join(map(str, treephrase.fetch(progress=progress, **options))))


@click.command()
@common.corpus_options
@common.columns_option
@common.trust_input_option
@common.make_output_option("DIR", "Output directory for the training, dev and test sets.")
@click.option("--case", type=click.Choice(CASES), default="lower", help="Lower-case, keep the case, or truecase.")
@click.option("--train-size", type=common.PairCount(), help="Sample at most N training pairs.")
@common.seed_option
@common.json_option
@common.pass_progress
def prepare(as_json: bool, **options: Any) -> None:
    """Tokenise and clean a corpus, and sample dev and test sets.

    SOURCE and TARGET are raw text, one sentence per line; or SOURCE alone is a TSV or TMX file.
    """
    common.validate_required_options(options, "source_lang", "target_lang")
    common.print_statistics(treephrase.prepare(**options), as_json)


@click.command()
@click.argument("source")
@click.argument("target")
@common.make_output_option("LINKS", "Output file for the word alignment.", default="-")
@common.heuristic_option
@common.make_path_option("--save", "Also save the trained aligner, for --model.", "MODEL")
@common.make_path_option("--model", "Align with a saved aligner instead of training one.", "MODEL")
@common.seed_option
@common.threads_option
@common.pass_progress
def align_words(**options: Any) -> None:
    """Align the words of a tokenised parallel corpus."""
    treephrase.align_words(**options)


@click.command()
@click.argument("source_trees")
@click.argument("target_trees")
@common.make_output_option("TREEBANK", "Output file for the parallel treebank.")
@common.links_option
@common.lex_option
@click.option("--unparsed", type=click.Choice(SIDES), help="This side's file is tokenised text: project nodes onto it.")
@common.seed_option
@common.threads_option
@common.json_option
@common.pass_progress
def align_trees(as_json: bool, **options: Any) -> None:
    """Align the nodes of tree pairs into a parallel treebank.

    Without --links or --lex, the words are aligned first.
    """
    common.print_statistics(treephrase.align_trees(**options), as_json, err=is_standard_output(options["output"]))


@click.command()
@click.argument("treebank")
@common.make_output_option("PAIRS", "Output file for the phrase pairs.", default="-")
@click.option(
    "--format",
    type=click.Choice(PAIR_FORMATS),
    help="Lines 'source ||| target ||| count', or a ranked term list.  [default: by the output's suffix]",
)
@common.make_list_option("--labels", "Only node pairs with one of these labels, on either side.", metavar="NP,PP")
@click.option("--min-count", default=1, metavar="N", help="Only pairs that occur at least N times.")
@click.option("--min-length", default=1, metavar="N", help="Only pairs with at least N words on each side.")
@click.option("--max-length", type=int, metavar="N", help="Only pairs with at most N words on each side.")
@click.option("--strict", is_flag=True, help="The same as --min-length 2.")
def extract(**options: Any) -> None:
    """List the phrase pairs of a parallel treebank's aligned nodes."""
    treephrase.extract(**options)


@click.command()
@click.argument("treebank")
@click.option("--pair", type=int, metavar="N", help="Number of the sentence pair, from 1.  [default: 1]")
@click.option("--find", metavar="PHRASE", help="List the pairs with this word or phrase, or with -o draw the first.")
@common.make_path_option("--output", "Output file for the drawing.", "FILE.svg", "-o")
@common.make_path_option("--links", "Word alignment of the treebank's sentences.  [default: the treebank's own]")
def show(**options: Any) -> None:
    """Draw a tree pair with its subtree alignment, its word alignment matrix and its phrase pairs."""
    if options["find"] is not None and options["pair"] is None and not options["output"]:
        for pair in find_pairs(options["treebank"], options["find"]):
            click.echo("\t".join([str(pair.number), *(" ".join(tree.words) for tree in pair.trees)]).encode())
    else:
        common.validate_required_options(options, "output")
        treephrase.show(**options)
