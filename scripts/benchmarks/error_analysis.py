"""Check the error analysis of `evaluate` against compare-mt, and time both.

    python -m scripts.benchmarks.error_analysis VENV reference baseline system... --train TEXT --lang es

The files must have the same tokenisation and casing. compare-mt has no tagger, so it gets the bundled parser's tags.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import treephrase
from moses_integration.runtime.io import read_lines
from moses_integration.text.escapes import unescape
from scripts.benchmarks.measurement import measure_process
from treephrase.io.atomic import write_lines

_PRECISIONS_SCRIPT = """
import sys
from compare_mt import corpus_utils, scorers
reference, *outputs = map(corpus_utils.load_tokens, sys.argv[1:])
for output in outputs:
    counts = [stats[2] for stats in scorers.BleuScorer().cache_stats(reference, output)]
    print(*(100 * sum(c[n][0] for c in counts) / sum(c[n][1] for c in counts) for n in range(4)))
"""
_N_REPEATS = 3

type _Comparison = tuple[str, float, float]
"""The name of a statistic, its value in treephrase, and its value in compare-mt."""


def main() -> None:
    """Parse the command line, and run the comparison on unescaped copies of the files."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path, help="a virtual environment with compare-mt")
    parser.add_argument("files", nargs="+", type=Path, help="the reference, the baseline's output and other outputs")
    parser.add_argument("--train", type=Path, required=True, help="the target side of the training data")
    parser.add_argument("--lang", required=True, help="the target language")
    args = parser.parse_args()
    texts = [list(map(unescape, read_lines(path))) for path in (args.train, *args.files)]
    bin_directory = args.venv.absolute() / "bin"
    with tempfile.TemporaryDirectory() as temp_directory:
        os.chdir(temp_directory)
        files = [f"text{index}" for index in range(len(args.files))]
        for name, lines in zip(["train", *files], texts, strict=True):
            write_lines(name, lines)
        print_comparison(bin_directory, files, args.lang)


def print_comparison(bin_directory: Path, files: Sequence[str], language: str) -> None:
    """Print the statistics that differ between the two tools, and a table of their CPU times.

    Args:
        bin_directory: The directory with compare-mt and its Python interpreter.
        files: The reference, the baseline's output and other outputs, in the working directory beside ``train``.
        language: The language of the files.
    """
    parser = treephrase.Parser(language)
    for file in files:
        trees = parser.parse(read_lines(file), tokenized=True)
        write_lines(f"{file}.tags", (" ".join(tag for _, tag in tree.pos()) for tree in trees))
    write_lines("all", [line for file in files for line in read_lines(file)])
    program = Path(sys.executable).with_name("treephrase")
    evaluate = [
        program,
        "evaluate",
        *files,
        "--lang",
        language,
        "--train",
        "train",
        "--metrics",
        "bleu",
        "--resamples",
        1,
    ]
    analysis = json.loads(measure_process(*evaluate, "--json").stdout)["analysis"]
    tags = list(analysis["sizes"]["f1_by_tag"])
    tags = [tag for tag in tags if not re.search("[+,=]", tag)]  # these are separators in compare-mt's options

    by_frequency = "bucket_type=freq,freq_corpus_file=train"
    labels = f"ref_labels={files[0]}.tags,out_labels={';'.join(f'{file}.tags' for file in files[1:])}"
    by_tag = f"bucket_type=label,{labels},label_set={'+'.join(tags)}"
    compare_mt = [
        *(bin_directory / "compare-mt", *files, "--decimals", 8, "--compare_sentence_examples"),
        *("--compare_scores", "score_type=bleu", "score_type=length", "score_type=ribes"),
        *("--compare_sentence_buckets", "bucket_type=length,statistic_type=score,score_measure=bleu"),
        *("--compare_ngrams", "compare_directions=" + ";".join(f"{index}-0" for index in range(1, len(files) - 1))),
        *("--compare_word_accuracies", by_frequency),
    ]
    report = measure_process(*compare_mt, by_tag).stdout
    precisions = measure_process(bin_directory / "python", "-c", _PRECISIONS_SCRIPT, *files).stdout
    comparisons = [*_compare_scores(analysis, report, precisions, tags), *_compare_ngram_fractions(analysis, report)]
    mismatches = [
        (name, actual, expected)
        for name, actual, expected in comparisons
        if not math.isclose(actual, expected, abs_tol=1e-5)
    ]
    print(f"{len(comparisons) - len(mismatches)} of {len(comparisons)} statistics are equal", *mismatches, sep="\n")

    tagging_usage = measure_process(program, "parse", "all", "--model", language, "--tokenized")
    print(f"parsing the files for compare-mt: {tagging_usage.cpu_seconds:.1f}")
    print("| Output | treephrase | compare-mt |")
    html_options = ["--format", "html"]
    plot_options = ["--output_directory", "plots"]
    for label, *commands in (
        ("figures", [*evaluate, "--json", "--parser", "none"], compare_mt),
        ("page", [*evaluate, *html_options, "--parser", "none"], [*compare_mt, *plot_options]),
        ("figures, with tags", [*evaluate, "--json"], [*compare_mt, by_tag]),
        ("page, with tags", [*evaluate, *html_options], [*compare_mt, by_tag, *plot_options]),
    ):
        # The two tools alternate, so that drift in the machine's speed affects both.
        seconds = [[measure_process(*command).cpu_seconds for command in commands] for _ in range(_N_REPEATS)]
        print(f"| {label} |", *(f"{min(tool_seconds):.1f} |" for tool_seconds in zip(*seconds, strict=True)))


def _compare_scores(
    analysis: Mapping[str, Any], report: str, precisions: str, tags: Sequence[str]
) -> Iterator[_Comparison]:
    """Pair each score in `analysis` with that in compare-mt's `report`, or in its n-gram `precisions`."""
    rows = [line.split("\t") for line in report.splitlines() if "\t" in line]
    cells_by_name = {row[0]: row[1:] for row in reversed(rows)}  # the first row of a name: later ones are n-grams
    frequency_rows = [row[1:] for row in rows[[row[0] for row in rows].index("<1") :]]
    length_rows = [row[1:] for row in rows[[row[0] for row in rows].index("<10") :]]
    for index, system in enumerate(analysis["systems"]):
        yield "RIBES", system["ribes"], float(cells_by_name["RIBES"][index])
        yield "length ratio", system["length_ratio"], float(cells_by_name["length ratio"][index].split()[0])
        expected_precisions = precisions.splitlines()[index].split()
        for (order, value), expected in zip(system["precisions"].items(), expected_precisions, strict=True):
            yield f"precision {order}", value, float(expected)
        for (name, value), row in zip(system["f1_by_frequency"].items(), frequency_rows, strict=False):
            yield f"frequency {name}", value, 100 * float(row[index])
        for (name, value), row in zip(system["bleu_by_length"].items(), length_rows, strict=False):
            yield f"length {name}", value, float(row[index])
        for tag in tags:
            yield f"tag {tag}", system["f1_by_tag"][tag], 100 * float(cells_by_name[tag][index])


def _compare_ngram_fractions(analysis: Mapping[str, Any], report: str) -> Iterator[_Comparison]:
    """Pair the system's smoothed fraction of the matches at each rank of the n-gram lists.

    The n-grams themselves are not compared, because compare-mt breaks ties arbitrarily.
    """
    expected_lists = re.split(r"--- \d+ n-grams where .*\n", report)[1:]
    actual_lists = [system[key] for system in analysis["systems"][1:] for key in ("gained", "lost")]
    for changes, expected_list in zip(actual_lists, expected_lists, strict=True):
        for change, line in zip(changes, expected_list.splitlines(), strict=False):
            fraction = (change["system"] + 1) / (change["system"] + change["baseline"] + 2)
            yield change["ngram"], fraction, float(line.split("\t")[1].split()[0])


if __name__ == "__main__":
    main()
