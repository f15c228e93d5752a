"""Measure the latency of translating one sentence at a time: through a pipe, and with a call of `Translator`.

With --moses, moses2 is measured in the same way, with a ProbingPT table and a binary language model. All times are
CPU time, on one thread. This needs Linux.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import groupby
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import treephrase
from moses_integration.config.reader import LANGUAGE_MODEL, LEXICAL_REORDERING, MosesConfig, read_config
from moses_integration.runtime.io import iter_lines, read_lines
from moses_integration.text.escapes import unescape
from scripts.benchmarks.measurement import measure_process
from treephrase.io.atomic import write_lines

POP_LIMITS = (100, 150, 200, 250, 300, 400, 500, 700, 1000, 1400, 2000, 3000, 5000)
MOSES2_POP_LIMIT = 400
MOSES2_TABLE_LIMIT = 100  # entries for each source phrase, by p(e|f), as in Moses' binarize4moses2.perl
SCORE_RESOLUTION = 1e-4  # the last digit of the model scores that moses2 prints


@dataclass(frozen=True)
class PipeLatency:
    """The CPU time of a program that translates one line at a time.

    Attributes:
        first_line_seconds: The time until the first output line, including start-up.
        seconds_per_line: The mean time for each later line.
        output_lines: The program's output.
    """

    first_line_seconds: float
    seconds_per_line: float
    output_lines: list[str]

    def __str__(self) -> str:
        """Format the two times, in seconds and in milliseconds, as cells of a Markdown table."""
        return f"{self.first_line_seconds:.2f} | {1000 * self.seconds_per_line:.1f}"


def _measure_pipe_latency(command: Sequence[object], lines: list[str]) -> PipeLatency:
    """Run `command`, and write each of `lines` to it only after it has printed the output for the previous one."""
    pipe = subprocess.PIPE
    with subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        assert process.stdin and process.stdout
        output_lines = []
        seconds = []
        for line in lines:
            process.stdin.write(f"{line}\n".encode())
            process.stdin.flush()
            output_lines.append(process.stdout.readline().decode())
            if not output_lines[-1]:
                sys.exit(f"{command[0]} exited without output for line {len(output_lines)}")
            if len(output_lines) in (1, len(lines)):
                seconds.append(_read_cpu_seconds(process.pid))
        process.stdin.close()
    return PipeLatency(seconds[0], (seconds[-1] - seconds[0]) / (len(lines) - 1), output_lines)


def _read_cpu_seconds(pid: int) -> float:
    """Return the user and system time of the running process `pid`."""
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def _iter_moses2_entries(config: MosesConfig) -> Iterator[str]:
    """Yield the pruned phrase table with its reordering scores. Both tables must have the same order of entries."""
    (table,) = config.tables
    (reordering,) = config.get_features(LEXICAL_REORDERING)
    lines = zip(iter_lines(config.get_file(table)), iter_lines(config.get_file(reordering)), strict=True)
    for _, group in groupby(lines, lambda pair: pair[0].partition("|||")[0]):
        entries = list(group)
        if len(entries) > MOSES2_TABLE_LIMIT:
            entries = nlargest(MOSES2_TABLE_LIMIT, entries, lambda pair: float(pair[0].split("|||")[2].split()[2]))
        for phrase_entry, reordering_entry in entries:
            yield f"{phrase_entry} {{{{LexRO{reordering_entry.rpartition('|||')[2]}}}}}"


def _binarize_model(config: MosesConfig, moses: Path) -> Path:
    """Write a binary model for moses2 to the working directory, and return its moses.ini."""
    write_lines("moses2-table", _iter_moses2_entries(config))
    measure_process(
        *(moses / "bin" / "CreateProbingPT", "--input-pt", "moses2-table", "--output-dir", "probing"),
        *("--num-scores", config.get_score_count(config.tables[0]), "--num-lex-scores", 6, "--log-prob"),
    )
    features = []
    for feature in config.features:
        if feature.is_table:
            feature = replace(feature, feature_type="ProbingPT").with_arguments({"path": Path("probing").absolute()})
        elif feature.feature_type == LEXICAL_REORDERING:
            arguments = {key: value for key, value in feature.arguments.items() if key != "path"}
            feature = replace(feature, arguments={**arguments, "property-index": "0"})
        elif feature.feature_type == LANGUAGE_MODEL:
            measure_process(moses / "bin" / "build_binary", config.get_file(feature), feature.name)
            feature = feature.with_arguments({"path": Path(feature.name).absolute()})
        features.append(feature)
    write_lines("moses2.ini", replace(config, features=features).format_lines("."))
    return Path("moses2.ini")


def _compute_mean_score(config_path: Path, lines: list[str], pop_limit: int) -> float:
    """Return the mean model score of the best translations of `lines`."""
    n_best_lists = treephrase.Translator(config_path, raw=False, pop_limit=pop_limit).translate(lines, n_best=1)
    return mean(best.score for (best,) in n_best_lists)


def print_latency(config_path: Path, lines: list[str], languages: Sequence[str], moses: Path | None) -> None:
    """Print the latency table. Files are written to the working directory, which must be temporary.

    Args:
        config_path: The moses.ini of a lower-cased model.
        lines: Tokenised source sentences.
        languages: The source and target language codes.
        moses: The directory of a Moses installation, to compare with moses2.
    """
    source_lang, target_lang = languages
    command = Path(sys.executable).with_name("treephrase"), "translate", "-f", config_path, "--threads", 1
    raw_options = "--raw", "--source-lang", source_lang, "--target-lang", target_lang, "--case", "lower"
    raw_lines = [unescape(line) for line in lines]
    _measure_pipe_latency([*command, *raw_options], raw_lines[:2])  # a warm-up run builds the index and compiles
    print(f"| {len(lines):,} sentences | First line, s | Each line, ms |\n|---|---|---|")
    import_usage = measure_process(sys.executable, "-c", "import click, numba, sacremoses")
    print(f"| importing click, numba and sacremoses | {import_usage.cpu_seconds:.2f} | |")
    print(f"| `translate` | {_measure_pipe_latency(command, lines)} |")
    print(f"| `translate --raw` | {_measure_pipe_latency([*command, *raw_options], raw_lines)} |")
    translator = treephrase.Translator(
        config_path, source_lang=source_lang, target_lang=target_lang, case="lower", threads=1
    )
    start = time.process_time()
    for line in raw_lines:
        translator.translate(line)
    print(f"| `Translator.translate`, raw | | {1000 * (time.process_time() - start) / len(raw_lines):.1f} |")
    if moses:
        moses2_config = _binarize_model(read_config(config_path), moses)
        moses2_command = [moses / "bin" / "moses2", "-f", moses2_config, "-threads", 1, "-output-hypo-score"]
        search_options = "-search-algorithm", 1, "-cube-pruning-pop-limit", MOSES2_POP_LIMIT
        moses2_latency = _measure_pipe_latency([*moses2_command, *search_options], lines)
        moses2_score = mean(float(line.split()[0]) for line in moses2_latency.output_lines)
        print(f"| moses2 with ProbingPT, pop limit {MOSES2_POP_LIMIT}: {moses2_score:.4f} | {moses2_latency} |")
        for pop_limit in POP_LIMITS:  # find the lowest that reaches moses2's mean model score
            if (score := _compute_mean_score(config_path, lines, pop_limit)) >= moses2_score - SCORE_RESOLUTION / 2:
                break
        latency = _measure_pipe_latency([*command, "--pop-limit", pop_limit], lines)
        print(f"| `translate`, pop limit {pop_limit}: {score:.4f} | {latency} |")


def main() -> None:
    """Parse the command line, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the moses.ini of a lower-cased model")
    parser.add_argument("text", type=Path, help="tokenised sentences")
    parser.add_argument("languages", nargs=2, metavar="LANGUAGE", help="the source and target language codes")
    parser.add_argument("--sentences", type=int, default=1000, help="the number of sentences to time")
    parser.add_argument(
        "--moses", type=Path, metavar="DIR", help="Moses, with moses2, CreateProbingPT and build_binary"
    )
    args = parser.parse_args()
    config_path = args.model.absolute()
    moses = args.moses and args.moses.absolute()
    lines = [line for line in read_lines(args.text) if line][: args.sentences]
    with TemporaryDirectory() as temp_directory, chdir(temp_directory):
        print_latency(config_path, lines, args.languages, moses)


if __name__ == "__main__":
    main()
