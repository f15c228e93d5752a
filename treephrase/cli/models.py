"""Commands that build, tune and use Moses models."""

import gc
from typing import Any

import click

import treephrase
from moses_integration.decoder.settings import XML_INPUT_MODES
from treephrase.cli import common
from treephrase.defaults import CASES, LM_ORDER
from treephrase.systems import SYSTEMS, get_default_augment_system, get_default_build_system, recipe
lazy from treephrase.io.atomic import is_standard_output

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000

_table_options = common.combine_decorators(
    common.make_output_option("DIR", "Output directory for the model."),
    common.make_path_option("--treebank", "A treebank from align-trees or from the Dublin aligner.", "TREEBANK"),
    click.option("--system", metavar="NAME", help=f"{', '.join(SYSTEMS)}. The options below override its settings."),
    common.recipe_options,
    common.lex_option,
    click.option("--filter", "filter_for", metavar="TEXT", help="Keep only the entries that match this source text."),
    common.threads_option,
    common.json_option,
)
_input_trees_option = click.option(
    "--input-trees", multiple=True, metavar="FILE", help="The text's trees from your own parser, for pre-ordering."
)
_raw_text_options = common.combine_decorators(
    click.option("--raw", is_flag=True, help="The text is raw, and goes through the model's text pipeline."),
    click.option("--source-lang", metavar="CODE", help="Source language for --raw, if the model records no pipeline."),
    click.option("--target-lang", metavar="CODE", help="Target language for --raw, if the model records no pipeline."),
    click.option("--case", type=click.Choice(CASES), help="The model's casing for --raw, if it records no pipeline."),
    common.trust_input_option,
)


@click.command()
@click.argument("source")
@click.argument("target")
@click.argument("links")
@_table_options
@common.make_path_option("--source-trees", "The source trees, for a system that pre-orders by them.", "TREES")
@common.make_path_option(
    "--source-parser", "The parser of the source trees, or 'given' if you will translate with --input-trees.", "MODEL"
)
@common.make_path_option("--lm", "The language model that moses.ini names.", "ARPA")
@common.memory_options
@common.device_option
@common.trust_input_option
@common.pass_progress
def build_table(system: str | None, as_json: bool, **options: Any) -> None:
    """Build a Moses model from a tokenised corpus and its word alignment.

    The default system is tree with a treebank, and otherwise baseline.
    """
    system = system or get_default_build_system(options["treebank"])
    system_recipe = recipe(system, **common.pop_recipe_overrides(options))
    common.print_statistics(treephrase.build_table(system=system_recipe, **options).to_dict(), as_json)


@click.command()
@click.argument("model", metavar="MOSES_INI_OR_TABLE")
@_table_options
@common.links_option
@common.make_path_option("--glossary", "Terms in TSV, CSV or TBX, for a table that outscores the model's.")
@click.option("--corpus", nargs=2, metavar="SOURCE TARGET", help="The model's tokenised corpus, for a context model.")
@click.option(
    "--source-text", multiple=True, metavar="FILE", help="Monolingual source text to distil from; repeatable."
)
@click.option(
    "--source-limit",
    type=common.PairCount(),
    metavar="N",
    help="Distil from at most N sentences.  [default: 5 per pair]",
)
@click.option("--source-lang", metavar="CODE", help="The language of --source-text, if the model does not record it.")
@click.option(
    "--dev", nargs=2, metavar="SOURCE TARGET", help="A tokenised dev set, to tune the teacher and the result."
)
@click.option("--exclude", multiple=True, metavar="FILE", help="Test sentences to drop from --source-text; repeatable.")
@common.make_path_option("--moses", "The Moses for the teacher, if only Moses supports the model's features.", "DIR")
@common.device_option
@common.pass_progress
def augment(system: str | None, as_json: bool, **options: Any) -> None:
    """Add a context model, a treebank's phrase pairs, distilled text or a glossary to an existing Moses model.

    The model is not modified. The default system is distilled with --source-text, context with --corpus alone,
    baseline with --glossary alone, and otherwise tree. With --system baseline and --filter, the model is only
    filtered.
    """
    system = system or get_default_augment_system(
        options["treebank"], options["corpus"], options["source_text"], options["glossary"]
    )
    system_recipe = recipe(system, **common.pop_recipe_overrides(options))
    common.print_statistics(treephrase.augment(system=system_recipe, **options).to_dict(), as_json)


@click.command()
@click.argument("text", nargs=-1, required=True)
@common.make_output_option("ARPA", "Output file for the language model.")
@click.option("--order", default=LM_ORDER, metavar="N", help="The n-gram order, from 2 to 6.")
@common.memory_options
@common.threads_option
@common.json_option
@common.pass_progress
def train_lm(as_json: bool, **options: Any) -> None:
    """Train a Kneser-Ney language model on tokenised text."""
    ngram_counts = {f"{order}-grams": count for order, count in enumerate(treephrase.train_lm(**options), 1)}
    common.print_statistics(ngram_counts, as_json, err=is_standard_output(options["output"]))


@click.command()
@click.argument("model")
@click.argument("text")
@common.json_option
def score_lm(as_json: bool, **options: Any) -> None:
    """Compute the perplexity of tokenised text under a language model."""
    common.print_statistics(treephrase.score_lm(**options), as_json)


@click.command()
@common.config_option
@click.argument("source")
@click.argument("reference")
@common.make_output_option("MOSES_INI", "Output file for the tuned configuration.")
@_raw_text_options
@_input_trees_option
@common.tuning_options
@common.decoding_options
@common.seed_option
@common.threads_option
@common.json_option
@common.pass_progress
def tune(as_json: bool, **options: Any) -> None:
    """Tune a model's weights for BLEU on a dev set, which is tokenised unless --raw is given."""
    tuned = treephrase.tune(**options)
    statistics = {"iterations": len(tuned.history) - 1, "initial_bleu": tuned.history[0], "dev_bleu": tuned.bleu}
    common.print_statistics(statistics, as_json, err=is_standard_output(options["output"]))


@click.command()
@common.config_option
@click.argument("text", default="-")
@common.make_output_option("FILE", "Output file for the translations.", default="-")
@_raw_text_options
@_input_trees_option
@common.make_path_option("--glossary", "Terms in TSV, CSV or TBX that the translation must use.")
@click.option(
    "--xml-input",
    type=click.Choice(XML_INPUT_MODES),
    metavar="MODE",
    help=f"Read Moses' XML markup: {', '.join(XML_INPUT_MODES)}.",
)
@click.option("--input-only", is_flag=True, help="Do not translate: write the decoder's preprocessed input.")
@common.make_path_option("--for-moses", "Do not translate: write the files that a stock Moses needs.", "DIR")
@click.option(
    "--n-best-list", type=(str, int), metavar="FILE N", help="Also list N distinct translations of each line."
)
@click.option("--distortion-limit", type=int, metavar="N", help="Override the limit in moses.ini; -1 is unlimited.")
@common.decoding_options
@common.device_option
@common.threads_option
@common.pass_progress
def translate(**options: Any) -> None:
    """Translate tokenised or raw text, line by line, from standard input by default."""
    # Imports allocate many objects and no garbage. Collecting at the default threshold takes 10% of the start-up time.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    treephrase.translate(**options)
    gc.freeze()
