"""The options, progress display and output that several commands share."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields, is_dataclass
from functools import wraps
from threading import Lock
from typing import Any, override

import click
from click.core import ParameterSource
lazy from numba.core import event
lazy from rich import progress as rich_progress
lazy from rich.console import Console

from moses_integration.alignment.heuristics import DEFAULT_HEURISTIC, HEURISTICS
from moses_integration.config.reordering_types import DEFAULT_REORDERING
from moses_integration.decoder.settings import DEFAULT_POP_LIMIT
from moses_integration.phrase_table.settings import COMBINATIONS, SMOOTHINGS
from treephrase.defaults import (
    DEFAULT_ITERATIONS,
    DEFAULT_METRICS,
    DEFAULT_OPTIMIZER,
    DEFAULT_RESAMPLES,
    DEFAULT_SIGNIFICANCE_TEST,
    MAX_SEED,
    MAX_SENTENCE_TOKENS,
    METRICS,
    OPTIMIZERS,
    SIGNIFICANCE_TESTS,
)
from treephrase.progress import SILENT, Advance, Progress
from treephrase.systems import CONTEXTS, EXTRACT_FROM, LEXICAL_LINKS, PREORDERING_MODES, TREEBANK_PAIRS, Recipe

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `decorators` in this order."""

    def apply_decorators(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def make_output_option(metavar: str, help_text: str, default: str | None = None) -> Decorator:
    """Return the option ``--output`` with `metavar` and `help_text`. It is required unless it has a `default`."""
    settings: dict[str, Any] = {"default": default} if default else {"required": True}
    return click.option("-o", "--output", metavar=metavar, help=help_text, **settings)


def make_path_option(name: str, help_text: str, metavar: str = "FILE", *aliases: str) -> Decorator:
    """Return an optional path option with the long `name`, `help_text`, `metavar` and any short `aliases`."""
    return click.option(*aliases, name, metavar=metavar, help=help_text)


def make_list_option(
    name: str, help_text: str, default: str = "", metavar: str = "A,B", item_type: click.ParamType = click.STRING
) -> Decorator:
    """Return an option that takes a comma-separated list.

    Args:
        name: The option's name, with its dashes.
        help_text: Its help text.
        default: The default list, as the user would write it.
        metavar: The placeholder for the value in the help.
        item_type: Converts each item.
    """

    def split_items(context: click.Context, parameter: click.Parameter, value: str) -> list[Any]:
        return [item_type(item, parameter, context) for item in value.replace(",", " ").split()]

    return click.option(
        name, default=default, metavar=metavar, help=help_text, callback=split_items, show_default=bool(default)
    )


class PairCount(click.ParamType):
    """A number of sentence pairs, with an optional suffix ``k`` or ``m``."""

    name = "N"

    @override
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not (match := re.fullmatch(r"([1-9][0-9]{0,9})([kKmM]?)", str(value))):
            self.fail(f"{value!r} is not a number of pairs; expected a value such as 5000 or 5k", param, ctx)
        return int(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2].lower()]


json_option = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
seed_option = click.option("--seed", type=click.IntRange(0, MAX_SEED), default=1, metavar="N", help="Random seed.")
threads_option = click.option(
    "--threads", type=click.IntRange(1), metavar="N", help="Number of threads.  [default: all cores]"
)
device_option = click.option(
    "--device", default="auto", metavar="NAME", help="Device for neural networks: auto, cpu, cuda or cuda:N."
)
tokenized_option = click.option("--tokenized", is_flag=True, help="The text is already tokenised.")
trust_input_option = click.option(
    "--trust-input", is_flag=True, help="Skip the statistical validation of the input files."
)
columns_option = make_list_option(
    "--columns", "The source and target columns of a table, by number or heading, or fields of JSON Lines."
)
config_option = click.option(
    "-f", "--config", required=True, metavar="MOSES_INI", help="The model's configuration file."
)
links_option = make_path_option("--links", "Word alignment: one line of source-target positions per sentence pair.")
lex_option = make_path_option("--lex", "Use the lexical translation tables PREFIX.f2e and PREFIX.e2f.", "PREFIX")
heuristic_option = click.option(
    "--heuristic",
    type=click.Choice(HEURISTICS),
    default=DEFAULT_HEURISTIC,
    metavar="NAME",
    help=f"Symmetrisation heuristic of the word aligner: {', '.join(HEURISTICS)}.",
)
tuning_options = combine_decorators(
    click.option("--optimizer", type=click.Choice(OPTIMIZERS), default=DEFAULT_OPTIMIZER, help="Tuning algorithm."),
    click.option("--iterations", default=DEFAULT_ITERATIONS, metavar="N", help="Maximum number of tuning iterations."),
)
decoding_options = combine_decorators(
    click.option(
        "--pop-limit", default=DEFAULT_POP_LIMIT, metavar="N", help="Cube pruning pop limit: hypotheses per stack."
    ),
    make_path_option("--moses", "Decode with this installation of Moses (moses or moses2).", "DIR"),
)
memory_options = combine_decorators(
    click.option("--memory", metavar="SIZE", help="Memory limit for counting, such as 4G."),
    make_path_option("--temp-dir", "Directory for temporary count files.  [default: the output directory]", "DIR"),
)
comparison_options = combine_decorators(
    make_list_option("--metrics", f"Metrics, from {', '.join(METRICS)}.", ",".join(DEFAULT_METRICS)),
    click.option(
        "--significance",
        type=click.Choice(SIGNIFICANCE_TESTS),
        default=DEFAULT_SIGNIFICANCE_TEST,
        help="Significance test.",
    ),
    click.option(
        "--compare-with", metavar="NAME", help="The system that the others are tested against.  [default: the first]"
    ),
    click.option(
        "--resamples", default=DEFAULT_RESAMPLES, metavar="N", help="Resamples or trials of the significance test."
    ),
    make_path_option("--wordnet", "WordNet directory, for METEOR's English synonyms.", "DIR"),
    seed_option,
)
corpus_options = combine_decorators(
    click.argument("source"),
    click.argument("target", required=False),
    click.option("--source-lang", metavar="CODE", help="The source language, such as en."),
    click.option("--target-lang", metavar="CODE", help="The target language, such as es."),
    tokenized_option,
    click.option("--dev", nargs=2, metavar="SOURCE TARGET", help="Dev set.  [default: sampled from the corpus]"),
    click.option("--test", nargs=2, metavar="SOURCE TARGET", help="Test set.  [default: sampled from the corpus]"),
    click.option("--dev-size", type=int, metavar="N", help="Dev pairs to sample.  [default: 1,000, or a tenth]"),
    click.option("--test-size", type=int, metavar="N", help="Test pairs to sample.  [default: 2,000, or a tenth]"),
    click.option(
        "--max-tokens", default=MAX_SENTENCE_TOKENS, metavar="N", help="Drop pairs with more tokens on either side."
    ),
)
recipe_options = combine_decorators(
    click.option(
        "--extract-from",
        type=click.Choice(EXTRACT_FROM),
        help="Word alignment for phrase extraction; links is the word aligner's.",
    ),
    click.option("--max-length", type=int, metavar="N", help="Maximum length of an extracted phrase.  [default: 7]"),
    click.option(
        "--treebank-pairs", type=click.Choice(TREEBANK_PAIRS), help="Aligned node pairs to add as phrase pairs."
    ),
    click.option("--treebank-max-length", type=int, metavar="N", help="Maximum length of a treebank phrase."),
    click.option(
        "--extra-sources", metavar="NAME[=X],...", help="Additional registered sources of phrase pairs, with weights."
    ),
    click.option("--weight", type=float, metavar="X", help="Count of each treebank phrase pair instance."),
    click.option(
        "--combination", type=click.Choice(COMBINATIONS), help="How added and extracted phrase pairs are combined."
    ),
    click.option("--share", type=float, metavar="X", help="Interpolation weight of the added pairs.  [default: 0.5]"),
    click.option("--provenance", is_flag=True, help="Add two indicator scores: treebank only, and both sources."),
    click.option("--lexical-links", type=click.Choice(LEXICAL_LINKS), help="Word alignment for the lexical weights."),
    click.option(
        "--rewrite",
        type=click.Choice(PREORDERING_MODES),
        help="Pre-order and annotate the source, using its words or trees.",
    ),
    click.option(
        "--context", type=click.Choice(CONTEXTS), help="Score each phrase pair in its sentence with a neural model."
    ),
    click.option(
        "--context-epochs",
        type=int,
        metavar="N",
        help="Training epochs of the context model.  [default: 2 to 4, by corpus size]",
    ),
    click.option("--components", metavar="NAMES", help="Add these registered model components, separated by commas."),
    click.option(
        "--reordering",
        metavar="TYPES",
        help=f"Lexicalised reordering types, such as hier-mslr-bidirectional-fe.  [default: {DEFAULT_REORDERING}]",
    ),
    click.option("--smoothing", type=click.Choice(SMOOTHINGS), help="Discount the phrase probabilities."),
    click.option("--min-count", type=float, metavar="X", help="Prune phrase pairs with a lower count."),
    click.option(
        "--keep-length", type=int, metavar="N", help="Exempt pairs of at most N words per side from --min-count."
    ),
)


def select_explicit_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those `options` of the current command that the user set explicitly."""
    get_source = click.get_current_context().get_parameter_source
    return {name: value for name, value in options.items() if get_source(name) is not ParameterSource.DEFAULT}


def pop_recipe_overrides(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `Recipe` fields from a command's `options`, and return those that the user set explicitly."""
    return select_explicit_options(
        {field.name: options.pop(field.name) for field in fields(Recipe) if field.name in options}
    )


def replace_parameter_names(message: str, command: click.Command) -> str:
    """Return `message` with each parameter name in backticks replaced by that option or argument of `command`."""
    display_names = {
        parameter.name: max(parameter.opts, key=len)
        if isinstance(parameter, click.Option)
        else parameter.human_readable_name
        for parameter in command.params
    }

    def replace_match(match: re.Match[str]) -> str:
        if match["name"] not in display_names:
            return match[0]
        return display_names[match["name"]] + (" " if match["assignment"] == "=" else "")

    return re.sub(r"`(?P<name>\w+)`(?P<assignment>=True|=)?", replace_match, message)


def validate_required_options(options: Mapping[str, Any], *names: str) -> None:
    """Check options that are required only in some uses of a command.

    Args:
        options: The command's option values, by parameter name.
        *names: The required parameter names.

    Raises:
        click.UsageError: One of them has no value.
    """
    for name in names:
        if not options[name]:
            raise click.UsageError(f"Missing option '--{name.replace('_', '-')}'.")


class TerminalProgress(Progress):
    """Progress on standard error: a bar for the current task on a terminal, and a line for each finished task."""

    def __init__(self) -> None:
        self._bars: rich_progress.Progress | None = None
        self._bar_lock = Lock()  # one bar at a time
        self._has_reported_compilation = False

    @override
    @contextmanager
    def task(self, name: str, total: int | None = None) -> Iterator[Advance]:
        start_time = time.perf_counter()
        with self._show_bar(name, total) as advance, self._report_compilation():
            yield advance
        self.note(f"{name:<40}{time.perf_counter() - start_time:7.1f} s")

    @override
    def note(self, message: str) -> None:
        if self._bars:
            self._bars.console.print(message, markup=False, highlight=False)
        else:
            click.echo(message, err=True)

    @contextmanager
    def _show_bar(self, name: str, total: int | None) -> Iterator[Advance]:
        if not sys.stderr.isatty() or not self._bar_lock.acquire(blocking=False):
            yield lambda units: None
            return
        columns = (
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.TaskProgressColumn(),
            rich_progress.TimeElapsedColumn(),
        )
        bars = rich_progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        try:
            with bars:
                self._bars = bars
                bar = bars.add_task(name, total=total)
                yield lambda units: bars.advance(bar, units)
        finally:
            self._bars = None
            self._bar_lock.release()

    @contextmanager
    def _report_compilation(self) -> Iterator[None]:
        """Print a note when numba first compiles a kernel that is not in its cache, to explain the delay."""
        if self._has_reported_compilation or "numba" not in sys.modules:
            yield
            return
        terminal = self

        class CompileListener(event.Listener):
            def on_start(self, _: object) -> None:
                if not terminal._has_reported_compilation:
                    terminal._has_reported_compilation = True
                    terminal.note("compiling numba kernels; this happens only on their first use")

            def on_end(self, _: object) -> None:
                pass

        with event.install_listener("numba:compile", CompileListener()):
            yield


def pass_progress(command: Command) -> Command:
    """Add ``--quiet`` to `command`, and pass it a `progress` argument that prints to standard error."""

    @click.option("-q", "--quiet", is_flag=True, help="Do not show progress.")
    @wraps(command)
    def invoke_with_progress(quiet: bool, **options: Any) -> None:
        command(progress=SILENT if quiet else TerminalProgress(), **options)

    return invoke_with_progress


def print_json(data: object) -> None:
    """Print `data` as indented JSON."""
    click.echo(json.dumps(data, indent=2))


def print_statistics(statistics: Any, as_json: bool, err: bool = False) -> None:
    """Print named numbers, one per line.

    Args:
        statistics: A flat dataclass or mapping.
        as_json: Whether to print JSON instead.
        err: Whether to print to standard error.
    """
    values: Mapping[str, Any] = (
        asdict(statistics) if is_dataclass(statistics) and not isinstance(statistics, type) else statistics
    )
    if as_json:
        click.echo(json.dumps(values, indent=2), err=err)
        return
    width = max(map(len, values))
    for name, value in values.items():
        click.echo(f"{name.replace('_', ' '):<{width}}  {format_number(value):>12}", err=err)


def format_number(value: float | None) -> str:
    """Format `value` with thousands separators, and two decimals if it is a float. None is ``unknown``."""
    return "unknown" if value is None else f"{value:,.2f}" if isinstance(value, float) else f"{value:,}"
