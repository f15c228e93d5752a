"""Compare `combine` with Moses' tmcombine and combine-ptables: their scores, CPU time and memory.

Two models are built from consecutive parts of a word-aligned corpus. Every tool writes a phrase table and a reordering
table. Moses' tools read and write uncompressed files, which is fastest for them; treephrase reads and writes gzip.
"""

import argparse
from collections import Counter
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import treephrase
from moses_integration.phrase_table.reader import SCORES_FIELD, read_entries
from moses_integration.runtime.hashing import hash_pairs
from moses_integration.runtime.io import read_blocks, read_lines
from scripts.benchmarks.measurement import ResourceUsage, measure_command, measure_function, measure_process
from treephrase.io.atomic import write_blocks, write_lines

MODELS = ("first", "second")
TABLES = ("phrase-table", "reordering-table.wbe-msd-bidirectional-fe")
WEIGHTS = (0.7, 0.3)


def write_lexical_counts(corpus: list[list[str]], directory: Path) -> None:
    """Write the files of Moses' ``-write-lexical-counts`` to `directory`. `corpus` is source, target and links."""
    counts: Counter[tuple[str, str]] = Counter()
    for source_line, target_line, links in zip(*corpus, strict=True):
        source, target = source_line.split(" "), target_line.split(" ")
        points = [tuple(map(int, point.split("-"))) for point in links.split()]
        counts.update((source[s], target[t]) for s, t in points)
        counts.update((word, "NULL") for s, word in enumerate(source) if all(s != point[0] for point in points))
        counts.update(("NULL", word) for t, word in enumerate(target) if all(t != point[1] for point in points))
    for suffix, given_side in (("f2e", 0), ("e2f", 1)):
        totals: Counter[str] = Counter()
        for pair, count in counts.items():
            totals[pair[given_side]] += count
        write_lines(
            directory / f"lex.counts.{suffix}",
            (f"{pair[1 - given_side]} {pair[given_side]} {n} {totals[pair[given_side]]}" for pair, n in counts.items()),
        )


def build_model(corpus: list[list[str]], name: str) -> None:
    """Build a model of `corpus` in the directory `name`, and an uncompressed copy for Moses' tools."""
    for suffix, lines in zip(("source", "target", "links"), corpus, strict=True):
        write_lines(suffix, lines)
    treephrase.build_table("source", "target", "links", name, trust_input=True)
    for directory in (Path(name), Path(f"{name}-moses/model")):
        write_lexical_counts(corpus, directory)
    for table in TABLES:
        write_blocks(f"{name}-moses/model/{table}", (block for _, block in read_blocks(f"{name}/{table}.gz")))


def run_moses_tool(combination: str, table: str, moses: Path, python2: Path) -> ResourceUsage:
    """Write the file `table` by `combination`, with the tool in the source tree `moses`, run by `python2` or Perl."""
    if combination == "fill-up":
        mode = "fillup" if table == TABLES[0] else "backoff"
        script = moses / "contrib" / "combine-ptables" / "combine-ptables.pl"
        usage = measure_process("perl", script, f"--mode={mode}", *(f"{name}-moses/model/{table}" for name in MODELS))
        Path("stdout").rename(table)
        return usage
    if table == TABLES[0]:
        action = ["combine_given_weights", "-m", combination]
    else:
        action = ["combine_reordering_tables", "--number_of_features", "6"]
    script = moses / "contrib" / "tmcombine" / "tmcombine.py"
    directories = [f"{name}-moses" for name in MODELS]
    return measure_process(python2, "-B", script, *action, *directories, "-w", ",".join(map(str, WEIGHTS)), "-o", table)


def read_scores(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted hashes of the phrase pairs of the table `path`, and their scores."""
    hashes = []
    scores = []
    for entries in read_entries(path):
        hashes.append(hash_pairs(entries.source.compute_hashes(), entries.target.compute_hashes()))
        scores.append(entries.parse_scores(entries.count_field_tokens(SCORES_FIELD)))
    order = np.argsort(np.concatenate(hashes))
    return np.concatenate(hashes)[order], np.concatenate(scores)[order]


def compute_max_difference(table: str) -> float:
    """Return the largest relative difference between a score in Moses' `table` and in ours."""
    expected_hashes, expected = read_scores(table)
    actual_hashes, actual = read_scores(f"combined/{table}.gz")
    if not np.array_equal(expected_hashes, actual_hashes):
        raise SystemExit(f"{table} has other phrase pairs than ours: {len(expected)} and {len(actual)} entries")
    return float(np.max(np.abs(actual - expected) / expected))


def main() -> None:
    """Print a Markdown table with a row for each method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs=3, type=Path, help="the escaped source and target, and their word alignment")
    parser.add_argument("--moses", type=Path, required=True, help="Moses' source tree")
    parser.add_argument("--python2", type=Path, required=True, help="the Python 2.7 executable")
    parser.add_argument("--pairs", type=int, default=500, help="sentence pairs for each model")
    arguments = parser.parse_args()
    corpus = [read_lines(path) for path in arguments.corpus]
    tools = arguments.moses.absolute(), arguments.python2.absolute()
    with TemporaryDirectory() as directory, chdir(directory):
        for index, name in enumerate(MODELS):
            build_model([lines[index * arguments.pairs :][: arguments.pairs] for lines in corpus], name)
        configs = [f"{name}/moses.ini" for name in MODELS]
        print("| method | entries | Moses: s | MB | command: s | MB | Python: s | largest relative difference |")
        reordering_usage = run_moses_tool("interpolate", TABLES[1], *tools)  # counts have no method of their own
        for combination in ("interpolate", "counts", "fill-up"):
            if combination == "fill-up":
                reordering_usage = run_moses_tool(combination, TABLES[1], *tools)
            peer = run_moses_tool(combination, TABLES[0], *tools) + reordering_usage
            weights = None if combination == "fill-up" else WEIGHTS
            rows = treephrase.combine(configs, "combined", combination=combination, weights=weights).rows  # compiles
            options = {"output": "combined", "combination": combination, "threads": 1}
            weight_option = {"weights": ",".join(map(str, weights))} if weights else {}
            command = measure_command("combine", configs, **options, **weight_option)
            function = measure_function("combine", configs, **options, weights=weights)
            print(
                f"| {combination} | {rows:,} | {peer.cpu_seconds:.1f} | {peer.peak_megabytes:.0f} "
                f"| {command.cpu_seconds:.1f} | {command.peak_megabytes:.0f} | {function.cpu_seconds:.1f} "
                f"| {max(map(compute_max_difference, TABLES)):.3e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
