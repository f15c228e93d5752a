"""The command line. Each command is a thin wrapper of a function of `treephrase`; only this package prints."""

import os
import signal
import sys
from typing import override

import click

import treephrase
from treephrase.cli import common, corpus, evaluation, experiments, models, parsers, tables

_COMMANDS = [
    experiments.run,
    corpus.fetch,
    corpus.prepare,
    parsers.parse,
    parsers.train_parser,
    parsers.evalb,
    corpus.align_words,
    corpus.align_trees,
    corpus.extract,
    models.build_table,
    models.augment,
    tables.combine,
    tables.lookup,
    models.train_lm,
    models.score_lm,
    models.tune,
    models.translate,
    evaluation.evaluate,
    corpus.show,
]


def _is_interrupt(error: BaseException | None) -> bool:
    """Detect a Ctrl-C. numba reports one that arrives while a kernel returns as the cause of a SystemError."""
    while isinstance(error, SystemError):
        error = error.__cause__
    return isinstance(error, KeyboardInterrupt)


class _CommandGroup(click.Group):
    """Converts interrupts and errors in the user's input to one-line messages and exit statuses."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in pipeline order, not alphabetically

    @override
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except (KeyboardInterrupt, SystemError) as error:
            if not _is_interrupt(error):
                raise
            click.echo("Interrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except OSError as error:
            raise click.ClickException(
                f"{error.filename}: {error.strerror}" if error.filename else str(error)
            ) from None
        except ValueError as error:
            command = self.commands.get(ctx.invoked_subcommand or "", self)
            raise click.ClickException(common.replace_parameter_names(str(error), command)) from None
        except MemoryError:
            raise click.ClickException("out of memory") from None


@click.group(
    cls=_CommandGroup,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
)
@click.version_option(treephrase.__version__, prog_name="treephrase")
def main() -> None:
    """Add the aligned constituents of a parsed corpus to a Moses phrase table, and test whether translation improves.

    `run` runs the whole pipeline; the other commands are its steps. Any text file may be .gz or .xz, and - is standard
    input or output.
    """
    # No matrix here is large enough to benefit from BLAS threads, and idle ones busy-wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
