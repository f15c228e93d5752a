"""Time what scripts.benchmarks.commands omits: the objects of the Python API, and the commands' other modes.

The experiment must be one that `run` made from raw text. Each job runs in this process, twice on a few lines and then
on as many lines as the test set has. Only the first call imports, compiles, and creates the objects that are reused.
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import chdir
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import treephrase
from moses_integration.runtime.io import iter_lines, read_lines
from parser.config import TreeFormat
from treephrase.io.atomic import write_lines

SMALL_LINE_COUNT = 10
N_BEST = 10

type Job = Callable[[int], object]
"""A function that processes the given number of lines."""


class ApiBenchmark:
    """The jobs on one experiment. They write their files to the working directory, which must be temporary.

    Attributes:
        raw_lines: The raw source side of the test set.
    """

    def __init__(self, experiment_directory: Path) -> None:
        """Read the settings and source text in `experiment_directory`."""
        self._directory = experiment_directory
        settings = json.loads((self._directory / "experiment.json").read_text())["settings"]
        self._source_lang = settings["source_lang"]
        self._target_lang = settings["target_lang"]
        corpus_directory = self._directory / "corpus"
        self.raw_lines = read_lines(corpus_directory / f"test.raw.{self._source_lang}")
        self._sentences = [line.split() for line in read_lines(corpus_directory / f"train.cased.{self._source_lang}")]
        self._translators: dict[str, treephrase.Translator] = {}

    def create_jobs(self) -> dict[str, Job]:
        """Return the jobs by the label of their table row."""
        language = self._source_lang
        jobs: dict[str, Job] = {
            "`tokenize`": lambda n: [treephrase.tokenize(line, language) for line in self.raw_lines[:n]],
            "`detokenize`": lambda n: [treephrase.detokenize(tokens, language) for tokens in self._sentences[:n]],
            "`Parser.parse`, a list": lambda n: self._parser.parse(self.raw_lines[:n]),
            "`parse`, brackets": lambda n: self._parse_file(n, "brackets"),
            "`read_treebank`": lambda n: list(treephrase.read_treebank(self._copy_treebank(n))),
            "`extract`, terms": lambda n: treephrase.extract(self._copy_treebank(n), "terms.tsv"),
            "`show --find`": lambda n: treephrase.show(self._copy_treebank(n), "pair.svg", find=self._sentences[0][0]),
            "`align-words --model`": self._align_with_saved_model,
            "`build-table --reordering hier-mslr-bidirectional-fe`": self._build_hierarchical_model,
            "`evaluate --analysis`": self._analyze_errors,
            "`Translator`, n-best": lambda n: self._get_translator("model").translate(
                self.raw_lines[:n], n_best=N_BEST
            ),
        }
        if language not in ("en", "es", "fr"):  # their bundled parsers have no dependency relations
            jobs["`parse --format conllu`"] = lambda n: self._parse_file(n, "conllu")
        for config in sorted(self._directory.glob("*model/moses.ini")):
            model_name = config.parent.name
            jobs[f"`Translator`, `{model_name}`"] = partial(self._translate_lines, model_name)
        return jobs

    def _copy_first_lines(self, relative_path: str, n_lines: int) -> str:
        """Copy the first lines of one of the experiment's files to the working directory, and return the new name."""
        name = relative_path.replace("/", "-")
        write_lines(name, islice(iter_lines(self._directory / relative_path), n_lines))
        return name

    def _copy_corpus(self, n_lines: int) -> tuple[str, str]:
        return (
            self._copy_first_lines(f"corpus/train.{self._source_lang}", n_lines),
            self._copy_first_lines(f"corpus/train.{self._target_lang}", n_lines),
        )

    def _copy_treebank(self, n_lines: int) -> str:
        return self._copy_first_lines("treebank/train.jsonl", n_lines)

    def _get_translator(self, model_name: str) -> treephrase.Translator:
        """Return the translator for a model directory of the experiment, which is loaded on first use."""
        if model_name not in self._translators:
            self._translators[model_name] = treephrase.Translator(self._directory / model_name / "moses.ini", threads=1)
        return self._translators[model_name]

    @cached_property
    def _parser(self) -> treephrase.Parser:
        return treephrase.Parser(self._source_lang, threads=1)

    @cached_property
    def _aligner_path(self) -> str:
        """A saved word aligner, which is trained on first use."""
        treephrase.align_words(*self._copy_corpus(5_000), "links", save="aligner", threads=1)
        return "aligner"

    def _translate_lines(self, model_name: str, n_lines: int) -> None:
        self._get_translator(model_name).translate(self.raw_lines[:n_lines])

    def _parse_file(self, n_lines: int, tree_format: TreeFormat) -> None:
        text = self._copy_first_lines(f"corpus/test.raw.{self._source_lang}", n_lines)
        treephrase.parse(text, "trees", model=self._source_lang, format=tree_format, threads=1)

    def _align_with_saved_model(self, n_lines: int) -> None:
        aligner_path = self._aligner_path  # first, because training overwrites the copy of the corpus
        treephrase.align_words(*self._copy_corpus(n_lines), "links", model=aligner_path, threads=1)

    def _build_hierarchical_model(self, n_lines: int) -> None:
        files = *self._copy_corpus(n_lines), self._copy_first_lines("corpus/train.links", n_lines)
        treephrase.build_table(
            *files, "built", system=treephrase.recipe("baseline", reordering="hier-mslr-bidirectional-fe"), threads=1
        )

    def _analyze_errors(self, n_lines: int) -> None:
        reference = self._copy_first_lines(f"corpus/test.reference.{self._target_lang}", n_lines)
        outputs = sorted(self._directory.glob(f"systems/*/run-1/test.{self._target_lang}"))[:2]
        systems = [self._copy_first_lines(str(output.relative_to(self._directory)), n_lines) for output in outputs]
        treephrase.evaluate(reference, systems, lang=self._target_lang, lowercase=True, analysis=True)


def _measure_cpu_seconds(job: Job, n_lines: int) -> float:
    start = time.process_time()
    job(n_lines)
    return time.process_time() - start


def main() -> None:
    """Parse the command line, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", type=Path, help="an output directory of run")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the jobs whose label contains TEXT")
    args = parser.parse_args()
    experiment_directory = args.experiment.absolute()
    with TemporaryDirectory() as temp_directory, chdir(temp_directory):
        benchmark = ApiBenchmark(experiment_directory)
        line_counts = SMALL_LINE_COUNT, len(benchmark.raw_lines)
        print(f"| Job | First call, CPU s | {line_counts[0]} lines | {line_counts[1]:,} lines |\n|---|--:|--:|--:|")
        for label, job in benchmark.create_jobs().items():
            if args.only in label:
                cells = [f"{_measure_cpu_seconds(job, n_lines):.3f}" for n_lines in (SMALL_LINE_COUNT, *line_counts)]
                print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
