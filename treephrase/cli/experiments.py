"""The command that runs a whole experiment."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import treephrase
from treephrase.cli import common
from treephrase.cli.evaluation import parse_system_arguments, print_results, print_table, split_named_path
from treephrase.defaults import CASES, DEFAULT_RUNS
from treephrase.progress import Progress
from treephrase.report.summary import describe_gains, describe_omissions, describe_term_accuracy
from treephrase.report.tables import build_corpus_rows, build_curve_rows, build_statistics_rows
from treephrase.systems import DEFAULT_SYSTEMS, SYSTEMS
lazy from treephrase.experiment.experiment_file import make_experiment
lazy from treephrase.experiment.results import ExperimentResults
lazy from treephrase.experiment.settings import PLAIN_MODEL_DIRECTORY
lazy from treephrase.model_directory import CONFIG_NAME

_PARSER_HELP = "A parser file, a language code, spacy:NAME, or none.  [default: the bundled one]"


def _parse_external_systems(
    context: click.Context, parameter: click.Parameter, arguments: Sequence[str]
) -> dict[str, list[str]]:
    """Group the ``NAME=FILE`` values of ``--outside`` by system name."""
    if unnamed := [argument for argument in arguments if not split_named_path(argument)[0]]:
        raise click.BadParameter(f"name the system, as in nmt={unnamed[0]}")
    return parse_system_arguments(arguments)


@click.command()
@common.corpus_options
@common.columns_option
@click.option(
    "--extra-corpus",
    nargs=2,
    multiple=True,
    metavar="SOURCE TARGET",
    help="A further training corpus, weighted on the dev set; repeatable. Give a file with both sides twice.",
)
@common.make_path_option(
    "--output", "The experiment's directory.  [default: EXPERIMENT.toml without its suffix]", "DIR", "-o"
)
@click.option("--case", type=click.Choice(CASES), help="Letter case of the models.  [default: lower, or as --baseline]")
@common.make_list_option(
    "--systems",
    f"Systems to compare, from {', '.join(SYSTEMS)}; paper is the first fifteen.",
    ",".join(DEFAULT_SYSTEMS),
)
@common.make_list_option(
    "--train-sizes", "Numbers of training pairs for a learning curve.", "", "5k,15k", common.PairCount()
)
@common.make_path_option("--baseline", "Augment this existing model instead of training one.", "MOSES_INI")
@click.option(
    "--outside",
    multiple=True,
    metavar="NAME=FILE",
    callback=_parse_external_systems,
    help="An external system's translation of the test set; repeat a name for more runs.",
)
@common.make_path_option("--source-parser", _PARSER_HELP, "MODEL")
@common.make_path_option("--target-parser", _PARSER_HELP, "MODEL")
@common.make_path_option("--source-trees", "Trees from any parser, one for each line of SOURCE.")
@common.make_path_option("--target-trees", "Trees from any parser, one for each line of TARGET.")
@click.option(
    "--input-trees", multiple=True, metavar="FILE", help="Trees of the dev and test sources, for pre-ordering."
)
@common.links_option
@common.heuristic_option
@common.lex_option
@common.make_path_option("--lm", "Use this language model instead of training one.", "ARPA")
@common.make_path_option("--lm-text", "Additional target text for the language model.")
@click.option(
    "--source-text", multiple=True, metavar="FILE", help="Monolingual source text for the system distilled; repeatable."
)
@click.option(
    "--source-limit",
    type=common.PairCount(),
    metavar="N",
    help="Distil from at most N sentences.  [default: 5 per pair]",
)
@common.recipe_options
@click.option("--runs", default=DEFAULT_RUNS, metavar="N", help="Number of tuning runs per system.")
@common.tuning_options
@common.decoding_options
@common.comparison_options
@click.option("--lowercase", is_flag=True, help="Ignore letter case in the scores.")
@common.make_path_option("--glossary", "Terms in TSV, CSV or TBX that the test translations must use.")
@common.make_list_option("--export", "Also write these systems' unfiltered models.", metavar="A,B|all")
@common.trust_input_option
@click.option("--dry-run", is_flag=True, help="Validate the experiment, and list the stages that would run.")
@common.device_option
@common.threads_option
@common.memory_options
@click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask scheduler's workers.")
@common.json_option
@common.pass_progress
def run(dry_run: bool, as_json: bool, progress: Progress, **options: Any) -> None:
    """Run a whole experiment, from corpus to significance test and report.

    SOURCE and TARGET are raw text, one sentence per line. SOURCE alone is a table, JSON Lines or a TMX file, or
    EXPERIMENT.toml, whose keys these options override. A second run repeats only the stages whose inputs changed. A
    system option applies to every system except the baseline, which takes only --max-length, --reordering, --smoothing,
    --min-count and --keep-length. Tables are smoothed by Good-Turing, unless they come from a --baseline.
    """
    runtime_options = {name: options.pop(name) for name in ("device", "threads", "memory", "temp_dir", "scheduler")}
    if options["source"].lower().endswith(".toml") and not options["target"]:
        file = options.pop("source")
        output = options.pop("output") or Path(file).with_suffix("")
        experiment = treephrase.read_experiment(file, **common.select_explicit_options(options))
    else:
        common.validate_required_options(options, "source_lang", "target_lang", "output")
        output = options.pop("output")
        experiment = make_experiment(**common.select_explicit_options(options))
    if dry_run:
        stages = treephrase.plan(experiment, output, **runtime_options)
        if as_json:
            common.print_json(stages)
        else:
            print_table([("stage", "state"), *stages.items()], text_column_count=2)
        return
    results = treephrase.run(experiment, output, progress=progress, **runtime_options)
    if as_json:
        common.print_json(results)
    else:
        _print_summary(results.record, Path(output))


def _print_summary(results: ExperimentResults, directory: Path) -> None:
    """Print the result tables, and the commands that translate with the recommended models in `directory`."""
    main_test, *other_tests = results.main.tests
    click.echo()
    if results.corpora:
        print_table(build_corpus_rows(results))
    print_table(build_statistics_rows(results.main))
    if results.curve:
        print_table(build_curve_rows(results.curve))
    for test in [*other_tests, main_test]:
        print_results(test)
    for sentence in [*describe_term_accuracy(results), *describe_gains(results), *describe_omissions(results)]:
        click.echo(common.replace_parameter_names(sentence, run))
    click.echo(f"Report: {directory / 'report.html'}")
    moses = results.layout.experiment.tuning.moses
    # The model may use features that only this Moses installation implements.
    moses_option = f" --moses {shlex.quote(str(moses))}" if moses else ""
    glossary = results.layout.experiment.glossary
    glossary_option = f" --glossary {shlex.quote(str(glossary))}" if glossary else ""
    for model in results.recommended:
        config = shlex.quote(str(directory / model / CONFIG_NAME))
        remark = "" if model == PLAIN_MODEL_DIRECTORY else " (for Moses, use translate --for-moses)"
        command = f"treephrase translate --raw -f {config}{moses_option}{glossary_option}"
        click.echo(f"Translate with the system {results.models[model]}{remark}: {command}")
