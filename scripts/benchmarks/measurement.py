"""Measuring the time and memory of a program or a function call, each in its own process.

The measured process writes the files ``stdout``, ``stderr`` and ``usage`` to the working directory.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_FUNCTION_CALL_SCRIPT = """
import json, sys, time, treephrase
name, arguments, options = json.loads(sys.argv[1])
function = getattr(treephrase, name)
if name == "run":
    output = options.pop("output")
    arguments = [treephrase.read_experiment(*arguments, **options), output]
    options = {}
wall_start = time.perf_counter()
cpu_start = time.process_time()
function(*arguments, **options)
print(time.perf_counter() - wall_start, time.process_time() - cpu_start)
"""
# A process inherits its parent's peak memory, so a minimal launcher process starts the program.
_LAUNCHER_SCRIPT = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=open("usage", "w"))
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class ResourceUsage:
    """The measurements of one run.

    Attributes:
        wall_seconds: The elapsed time.
        cpu_seconds: User and system time, including that of all child processes.
        peak_megabytes: The maximum resident set size of the largest process.
        stdout: The standard output.
    """

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    stdout: str = ""

    def __str__(self) -> str:
        """Format the three measurements as cells of a Markdown table."""
        return f"{self.wall_seconds:.1f} | {self.cpu_seconds:.1f} | {self.peak_megabytes:,.0f}"

    def __add__(self, other: ResourceUsage) -> ResourceUsage:
        """Return the usage of this run followed by `other`."""
        return ResourceUsage(
            self.wall_seconds + other.wall_seconds,
            self.cpu_seconds + other.cpu_seconds,
            max(self.peak_megabytes, other.peak_megabytes),
        )

    def extrapolate(self, startup: ResourceUsage, factor: int) -> ResourceUsage:
        """Return the usage for `factor` times the input. The fixed `startup` time is counted once."""
        wall_seconds = startup.wall_seconds + factor * (self.wall_seconds - startup.wall_seconds)
        cpu_seconds = startup.cpu_seconds + factor * (self.cpu_seconds - startup.cpu_seconds)
        return ResourceUsage(wall_seconds, cpu_seconds, self.peak_megabytes, self.stdout)


def measure_process(*command: object, stdin: Path | str = os.devnull) -> ResourceUsage:
    """Run and measure a program.

    Args:
        *command: The program and its arguments, which are converted to strings.
        stdin: The file to use as its standard input.

    Returns:
        Its resource usage and standard output.

    Raises:
        SystemExit: The program failed. The message has the end of its standard error.
    """
    with (
        Path(stdin).open("rb") as input_stream,
        Path("stdout").open("wb") as output_stream,
        Path("stderr").open("wb") as error_stream,
    ):
        argv = [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, *map(str, command)]
        if subprocess.run(argv, stdin=input_stream, stdout=output_stream, stderr=error_stream).returncode:
            sys.exit(f"{command[0]} failed:\n{Path('stderr').read_text(errors='replace')[-2000:]}")
    wall_seconds, cpu_seconds, peak_megabytes = map(float, Path("usage").read_text().split())
    return ResourceUsage(wall_seconds, cpu_seconds, peak_megabytes, Path("stdout").read_text(errors="replace"))


def measure_command(name: str, *arguments: Any, **options: Any) -> ResourceUsage:
    """Measure the treephrase command that is equivalent to a call of its Python function.

    Args:
        name: The command, such as ``build-table``.
        *arguments: The function's positional arguments. A list becomes several command-line arguments.
        **options: The function's keyword arguments, which become options. True becomes a flag.

    Returns:
        The resource usage of the whole process.
    """
    argv: list[object] = ["-f"] * (name in ("tune", "translate"))
    for argument in arguments:
        argv += argument if isinstance(argument, list) else [argument]
    for option, value in options.items():
        argv += [f"--{option.replace('_', '-').removesuffix('-for')}", *[value] * (value is not True)]
    return measure_process(Path(sys.executable).with_name("treephrase"), name, *argv)


def measure_function(name: str, *arguments: Any, **options: Any) -> ResourceUsage:
    """Measure a call of a command's Python function.

    Args:
        name: The command, such as ``build-table``.
        *arguments: The function's positional arguments.
        **options: The function's keyword arguments.

    Returns:
        The time of the call, without importing the function's module, and the peak memory of the process.
    """
    call = json.dumps([name.replace("-", "_"), arguments, options], default=str)
    usage = measure_process(sys.executable, "-c", _FUNCTION_CALL_SCRIPT, call)
    wall_seconds, cpu_seconds = map(float, usage.stdout.split()[-2:])
    return ResourceUsage(wall_seconds, cpu_seconds, usage.peak_megabytes)
