"""Time every command, its Python function and its reference implementation on the files of completed experiments.

The result is one Markdown table for each experiment. Give a small, a medium and a large experiment to measure scaling.
After a new installation, run a small one first, because the first run includes JIT compilation.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import chdir
from functools import cache, reduce
from html import escape
from operator import add
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import treephrase
from moses_integration.runtime.io import read_lines
from moses_integration.text.escapes import unescape
from scripts.benchmarks.gold_alignments import align_with_gold_pairs, format_alignment_scores
from scripts.benchmarks.measurement import ResourceUsage, measure_command, measure_function, measure_process
from treephrase.defaults import Side
from treephrase.io.atomic import write_lines
lazy from scripts.benchmarks.cuda import CudaBenchmark

BENCHMARK_NAMES = (
    *("lzma", "prepare", "parse", "train-parser", "evalb", "align-words", "align-trees", "extract", "build-table"),
    *("augment", "rewrite", "train-lm", "score-lm", "translate", "context", "tune", "evaluate", "show", "run"),
)
"""The choices of ``--only``. Each names a ``measure_*`` method of `CommandBenchmark`."""

SUPAR_SCRIPT = """
import sys, supar
with open(sys.argv[2], encoding="utf-8") as text:
    sentences = [line.split(" ") for line in text.read().splitlines()]
supar.Parser.load(sys.argv[1]).predict(sentences, pred="supar.mrg", verbose=False)
"""
LZMA_SCRIPT = """
import lzma, sys
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor().map(lzma.compress, [open(sys.argv[1], "rb").read(6_000_000)] * 2))
"""
POP_LIMITS = (100, 150, 200, 250, 300, 350, 400, 500, 700, 1000, 1400, 2000, 3000, 4000, 5000, 7000, 10_000)
SCORE_RESOLUTION = 1e-4  # the last digit of the model scores that the decoders print
MOSES_TUNING_ITERATIONS = 5
USAGE_HEADINGS = "Wall s | CPU s | Peak MB"

type ReferenceResult = tuple[str, ResourceUsage]
"""The name of a reference implementation, and its resource usage."""


class CommandBenchmark:
    """The benchmarks on one experiment. Each ``measure_*`` method prints its table rows.

    The methods write their files to the working directory, which must be temporary.
    """

    def __init__(self, experiment_directory: Path, args: argparse.Namespace) -> None:
        """Locate the files in `experiment_directory`. `args` are the parsed command-line arguments."""
        self.directory = experiment_directory
        self.args = args
        self.moses = args.moses
        self.settings = json.loads((self.directory / "experiment.json").read_text())["settings"]
        self.source_lang = self.settings["source_lang"]
        self.target_lang = self.settings["target_lang"]
        self.source = self._get_corpus_path("train", self.source_lang)
        self.target = self._get_corpus_path("train", self.target_lang)
        self.alignment = self._get_corpus_path("train", "links")
        self.baseline_directory = self.directory / "systems" / "baseline" / "filtered"
        self.lexicon_prefix = self.baseline_directory / "lex"
        self.treebank = self.directory / "treebank" / "train.jsonl"
        self.lm = self.directory / "lm.arpa"
        self.tree_files = [self.directory / "treebank" / f"{side}.mrg" for side in ("source", "target")]
        self._reference_usage_by_command: dict[str, ResourceUsage] = {}
        self._get_filtered_configs = cache(self._build_filtered_configs)

    def _get_corpus_path(self, split: str, suffix: str) -> Path:
        return self.directory / "corpus" / f"{split}.{suffix}"

    def _measure_row(
        self, command: str, *arguments: Any, label: str = "", reference: ReferenceResult | None = None, **options: Any
    ) -> None:
        """Measure a command and its Python function, and print one table row.

        Args:
            command: The command's name.
            *arguments: The function's positional arguments.
            label: Text to append to the command's name in the first cell.
            reference: The reference implementation's result, if it was measured.
            **options: The function's keyword arguments.
        """
        function_cell = (
            "" if self.args.no_functions else f"{measure_function(command, *arguments, **options).cpu_seconds:.1f}"
        )
        shutil.rmtree("experiment", ignore_errors=True)  # or `run` would reuse the function's cached stages
        usage = measure_command(command, *arguments, **options)
        reference_cells = "| | | |"
        if reference:
            name, reference_usage = reference
            reference_cells = f"{name} | {reference_usage} | {reference_usage.cpu_seconds / usage.cpu_seconds:.1f}"
            self._reference_usage_by_command.setdefault(command, reference_usage)
        print(f"| `{command}`{label and ', '}{label} | {usage} | {function_cell} | {reference_cells} |", flush=True)

    def _measure_on_sample(self, items: list[str], measure: Callable[[], ResourceUsage]) -> ResourceUsage:
        """Extrapolate the usage of a slow program from a sample of `items`, and from one item for its start-up time.

        `measure` runs the program on the file ``sample``.
        """
        write_lines("sample", items[:1])
        startup = measure()
        write_lines("sample", items[:: self.args.sample])
        return measure().extrapolate(startup, self.args.sample)

    def measure_lzma(self) -> None:
        """Measure two independent compression jobs, which show the speed-up that this machine's second core allows."""
        print(f"| two jobs of LZMA | {measure_process(sys.executable, '-c', LZMA_SCRIPT, self.source)} |" + " |" * 6)

    def measure_prepare(self) -> None:
        """Compare `prepare` with Moses' tokenizer.perl."""
        files = {self.source_lang: self.settings["source"], self.target_lang: self.settings["target"]}
        reference = None
        for language, file in files.items():
            write_lines(f"raw.{language}", read_lines(file))
        if self.moses:
            script = self.moses / "scripts" / "tokenizer" / "tokenizer.perl"
            usages = [measure_process("perl", script, "-l", language, stdin=f"raw.{language}") for language in files]
            reference = "tokenizer.perl", reduce(add, usages)
        raw_files = f"raw.{self.source_lang}", f"raw.{self.target_lang}"
        languages = {"source_lang": self.source_lang, "target_lang": self.target_lang}
        self._measure_row("prepare", *raw_files, output="data", **languages, reference=reference)

    def measure_parse(self) -> None:
        """Compare `parse` of the source side with SuPar, in the default precision and in float32."""
        text = self._get_corpus_path("train.cased", self.source_lang)
        reference = None
        if self.args.supar:
            python, model = self.args.supar
            usage = self._measure_on_sample(
                read_lines(text), lambda: measure_process(python, "-c", SUPAR_SCRIPT, model, "sample")
            )
            reference = "SuPar", usage
        options = {"output": "trees", "model": self.source_lang, "tokenized": True}
        self._measure_row("parse", text, reference=reference, **options)
        self._measure_row("parse", text, label="in float32", reference=reference, **options, precision="float32")

    def measure_train_parser(self) -> None:
        """Measure one epoch of `train-parser`."""
        write_lines("train.mrg", read_lines(self.tree_files[Side.SOURCE])[:500])
        options = {"output": "parser", "dev": "train.mrg", "lang": self.source_lang, "epochs": 1}
        self._measure_row("train-parser", "train.mrg", label="an epoch of 500 trees", **options)

    def measure_evalb(self) -> None:
        """Measure `evalb` of the source trees against themselves."""
        self._measure_row("evalb", self.tree_files[Side.SOURCE], self.tree_files[Side.SOURCE])

    def measure_align_words(self) -> None:
        """Compare `align-words` with eflomal, and score it if there is a gold standard."""
        arguments = "-s", self.source, "-t", self.target, "-f", "forward", "-r", "reverse", "--overwrite"
        reference = self.args.eflomal and ("eflomal", measure_process(self.args.eflomal, *arguments))
        self._measure_row("align-words", self.source, self.target, output="links", reference=reference)
        if gold_prefix := self.args.gold_links:
            predicted = align_with_gold_pairs(gold_prefix, [self.source, self.target])
            print(f"| `align-words`, {format_alignment_scores(predicted, gold_prefix)} |" + " |" * 9)

    def measure_align_trees(self) -> None:
        """Compare `align-trees` with the Dublin aligner."""
        reference = None
        if self.args.dublin:
            trees = zip(*map(read_lines, self.tree_files), strict=True)
            tree_pairs = [f"{source}\n{target}\n\n".lower() for source, target in trees]
            lexicons = f"{self.lexicon_prefix}.f2e", f"{self.lexicon_prefix}.e2f"
            usage = self._measure_on_sample(tree_pairs, lambda: measure_process(self.args.dublin, *lexicons, "sample"))
            reference = "Dublin aligner", usage
        self._measure_row(
            "align-trees", *self.tree_files, output="treebank", lex=self.lexicon_prefix, reference=reference
        )

    def measure_extract(self) -> None:
        """Measure `extract`."""
        self._measure_row("extract", self.treebank, output="pairs")

    def measure_build_table(self) -> None:
        """Compare `build-table` with steps 4 to 7 of Moses' train-model.perl."""
        reference = None
        if self.moses:
            Path("aligned.grow-diag-final").symlink_to(self.alignment)
            Path("moses-training", "model").mkdir(parents=True)
            usage = measure_process(
                *("perl", self.moses / "scripts" / "training" / "train-model.perl"),
                *("-root-dir", Path("moses-training").absolute(), "-corpus", self.source.with_suffix("")),
                *("-f", self.source_lang, "-e", self.target_lang),
                *("-alignment-file", Path("aligned").absolute(), "-alignment", "grow-diag-final"),
                *("-first-step", 4, "-last-step", 7, "-reordering", "wbe-msd-bidirectional-fe", "-cores", 2),
            )
            reference = "train-model.perl", usage
        self._measure_row("build-table", self.source, self.target, self.alignment, output="built", reference=reference)

    def measure_augment(self) -> None:
        """Measure `augment` of an unfiltered baseline model."""
        treephrase.build_table(self.source, self.target, self.alignment, "plain")
        options: dict[str, Any] = {"treebank": self.treebank, "links": self.alignment, "lex": self.lexicon_prefix}
        self._measure_row("augment", "plain/moses.ini", output="augmented", **options)

    def measure_rewrite(self) -> None:
        """Measure training the pre-ordering system ``rewrite``, and pre-ordering the test set with it."""
        corpus = self.source, self.target, self.alignment
        options = {"treebank": self.treebank, "system": "rewrite", "source_parser": self.source_lang}
        self._measure_row("build-table", *corpus, output="preordering", label="`--system rewrite`", **options)
        text = self._get_corpus_path("test", self.source_lang)
        label = "`--input-only` with that model"
        self._measure_row("translate", "preordering/moses.ini", text, output="output", input_only=True, label=label)

    def measure_train_lm(self) -> None:
        """Compare `train-lm` with KenLM's lmplz."""
        reference = None
        if self.moses:
            options = "-o", 5, "-S", "4G", "-T", Path.cwd(), "--discount_fallback", "--arpa", "lmplz.arpa"
            reference = "lmplz", measure_process(self.moses / "bin" / "lmplz", *options, "--text", self.target)
        self._measure_row("train-lm", self.target, output="lm.arpa", reference=reference)

    def measure_score_lm(self) -> None:
        """Measure `score-lm` on the test set."""
        self._measure_row("score-lm", self.lm, self._get_corpus_path("test", self.target_lang))

    def _build_filtered_configs(self, split: str) -> tuple[Path, Path]:
        """Filter the baseline for `split`, and return its moses.ini for treephrase and for Moses.

        The language model is binarised for Moses, and is in the array cache for treephrase.
        """
        text = self._get_corpus_path(split, self.source_lang)
        config = Path(split, "moses.ini").absolute()
        moses_config = Path(split, "binarized.ini").absolute()
        if split == "dev":  # with Moses' default weights
            treephrase.build_table(self.source, self.target, self.alignment, split, lm=self.lm, filter_for=text)
        else:  # with tuned weights
            treephrase.augment(self.baseline_directory / "moses.ini", split, system="baseline", filter_for=text)
        write_lines("first-line", read_lines(text)[:1])
        treephrase.translate(config, "first-line", "output")  # fills the array cache
        if self.moses and not Path("lm.binary").exists():
            measure_process(self.moses / "bin" / "build_binary", self.lm, "lm.binary")
        moses_config.write_text(config.read_text().replace(str(self.lm), str(Path("lm.binary").absolute())))
        return config, moses_config

    def measure_translate(self) -> None:
        """Compare `translate` with moses2 and moses, at equal search quality."""
        config, moses_config = self._get_filtered_configs("test")
        text = self._get_corpus_path("test", self.source_lang)
        if not self.moses:
            return self._measure_row("translate", config, text, output="output")

        @cache
        def compute_model_scores(pop_limit: int) -> list[float]:
            treephrase.translate(config, text, "output", n_best_list=("best", 1), pop_limit=pop_limit)
            return [float(line.rpartition("|||")[2]) for line in read_lines("best")]

        def measure_at_equal_score(name: str, usage: ResourceUsage, step: int) -> None:
            """Use the lowest pop limit that reaches the reference's mean model score on every `step`th sentence."""
            reference_score = mean(float(line.split()[0]) for line in usage.stdout.splitlines())
            min_score = reference_score - SCORE_RESOLUTION / 2
            sufficient_limit = next(
                (limit for limit in POP_LIMITS if mean(compute_model_scores(limit)[::step]) >= min_score), None
            )
            pop_limit = sufficient_limit or POP_LIMITS[-1]
            label = f"pop limit {pop_limit} (score {mean(compute_model_scores(pop_limit)[::step]):.4f})"
            if not sufficient_limit:
                label += ", below the reference's score"
            reference = f"{name} ({reference_score:.4f})", usage
            self._measure_row(
                "translate", config, text, output="output", pop_limit=pop_limit, label=label, reference=reference
            )

        common_options = "-f", moses_config, "-threads", 2, "-output-hypo-score"
        for pop_limit in (400, 2000):
            search_options = "-search-algorithm", 1, "-cube-pruning-pop-limit", pop_limit
            usage = measure_process(self.moses / "bin" / "moses2", *common_options, *search_options, stdin=text)
            measure_at_equal_score(f"moses2 at {pop_limit}", usage, 1)
        if (moses := self.moses / "bin" / "moses").exists():
            usage = self._measure_on_sample(
                read_lines(text), lambda: measure_process(moses, *common_options, "-v", 0, stdin="sample")
            )
            measure_at_equal_score("moses", usage, self.args.sample)

    def measure_context(self) -> None:
        """Compare `translate` with a context model, if the experiment has one, with moses2 on the baseline model."""
        config = self.directory / "systems" / "context" / "filtered" / "moses.ini"
        if not config.exists():
            return
        text = self._get_corpus_path("test", self.source_lang)
        reference = None
        if self.moses:
            _, moses_config = self._get_filtered_configs("test")
            options = "-threads", 2, "-search-algorithm", 1, "-cube-pruning-pop-limit", 2000
            usage = measure_process(self.moses / "bin" / "moses2", "-f", moses_config, *options, stdin=text)
            reference = "moses2 at 2000", usage
        self._measure_row("translate", config, text, output="output", label="with a context model", reference=reference)

    def measure_tune(self) -> None:
        """Compare `tune` with mert-moses.pl, using moses2 and kbmira. Both rows show the resulting dev BLEU."""
        config, moses_config = self._get_filtered_configs("dev")
        dev = self._get_corpus_path("dev", self.source_lang), self._get_corpus_path("dev", self.target_lang)
        reference = None
        if self.moses:
            moses2 = self.moses / "bin" / "moses2"
            usage = measure_process(
                *("perl", self.moses / "scripts" / "training" / "mert-moses.pl", *dev, moses2, moses_config),
                *("--mertdir", self.moses / "bin", "--batch-mira", "--return-best-dev", "--no-filter-phrase-table"),
                *("--maximum-iterations", MOSES_TUNING_ITERATIONS, "--working-dir", Path("mert").absolute()),
                "--decoder-flags=-threads 2 -search-algorithm 1 -cube-pruning-pop-limit 400",
            )
            result = treephrase.tune("mert/moses.ini", *dev, "kbmira.ini", iterations=0, moses=moses2, pop_limit=400)
            reference = f"moses2 and kbmira ({result.bleu:.2f})", usage
        label = f"dev BLEU {treephrase.tune(config, *dev, 'tuned.ini').bleu:.2f}"
        self._measure_row("tune", config, *dev, output="tuned.ini", label=label, reference=reference)

    def measure_evaluate(self) -> None:
        """Compare `evaluate` with sacrebleu's paired bootstrap plus mteval's NIST score."""
        reference_file = self._get_corpus_path("test.reference", self.target_lang)
        outputs = sorted(self.directory.glob(f"systems/*/run-1/test.{self.target_lang}"))
        reference = None
        if self.moses:
            sacrebleu = Path(sys.executable).with_name("sacrebleu")
            options = "-m", "bleu", "chrf", "--paired-bs", "--force", "-f", "text"
            usages = [measure_process(sacrebleu, reference_file, "-i", *outputs, *options)]
            script = self.moses / "scripts" / "generic" / "mteval-v13a.pl"
            for output in outputs:
                for role, file in (("src", reference_file), ("ref", reference_file), ("tst", output)):
                    _write_mteval_sgml(role, file)
                usages.append(measure_process("perl", script, "-c", "-s", "src.sgm", "-r", "ref.sgm", "-t", "tst.sgm"))
            reference = "sacrebleu and mteval", reduce(add, usages)
        label = f"{len(outputs)} systems"
        self._measure_row(
            "evaluate", reference_file, outputs, lang=self.target_lang, lowercase=True, label=label, reference=reference
        )

    def measure_show(self) -> None:
        """Measure `show` of one tree pair."""
        self._measure_row("show", self.treebank, output="pair.svg")

    def measure_run(self) -> None:
        """Compare `run` with the sum of the reference implementations of its stages, if all were measured."""
        keys = "source", "target", "source_lang", "target_lang", "tokenized", "dev", "test"
        settings = {key: self.settings[key] for key in keys if self.settings[key]}
        settings |= {"systems": ["baseline", "tree", "strict"], "smoothing": "none"}
        write_lines("experiment.toml", (f"{key} = {json.dumps(value)}" for key, value in settings.items()))
        commands = ["align-words", "parse", "parse", "align-trees", "train-lm", "evaluate"]
        commands += ["build-table", "tune", "translate"] * 3
        reference = None
        if self._reference_usage_by_command.keys() >= set(commands):
            usage = reduce(add, map(self._reference_usage_by_command.__getitem__, commands))
            reference = "the sum of the references above", usage
        label = "three systems, one tuning run each"
        self._measure_row("run", "experiment.toml", output="experiment", runs=1, label=label, reference=reference)


def _write_mteval_sgml(role: str, text: Path) -> None:
    """Convert the tokenised file `text` to ``ROLE.sgm``, where `role` is ``src``, ``ref`` or ``tst``."""
    segments = (
        f'<seg id="{line_number}">{escape(unescape(line), False)}</seg>'
        for line_number, line in enumerate(read_lines(text), 1)
    )
    start_tags = f'<{role}set setid="s" srclang="f" trglang="e">', '<doc docid="d" genre="g" sysid="s">'
    write_lines(f"{role}.sgm", [*start_tags, *segments, "</doc>", f"</{role}set>"])


def _to_absolute_path(path: str) -> Path:
    return Path(path).absolute()


def main() -> None:
    """Parse the command line, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "experiments", nargs="+", type=_to_absolute_path, help="output directories of run, with absolute input paths"
    )
    parser.add_argument("--moses", type=_to_absolute_path, metavar="DIR", help="Moses, with bin/ and scripts/")
    parser.add_argument("--dublin", type=_to_absolute_path, metavar="PROGRAM", help="the Dublin aligner")
    parser.add_argument("--eflomal", type=_to_absolute_path, metavar="PROGRAM", help="eflomal-align")
    parser.add_argument(
        "--supar", type=_to_absolute_path, nargs=2, metavar=("PYTHON", "MODEL"), help="SuPar's interpreter and model"
    )
    parser.add_argument(
        "--gold-links",
        type=_to_absolute_path,
        metavar="PREFIX",
        help="a gold word alignment in PREFIX.links, with its text in PREFIX.LANGUAGE",
    )
    parser.add_argument(
        "--sample", type=int, default=1, metavar="N", help="time the slowest reference programs on every Nth line"
    )
    parser.add_argument("--cores", type=int, metavar="N", help="use at most N cores")
    parser.add_argument("--only", nargs="+", choices=BENCHMARK_NAMES, default=BENCHMARK_NAMES, metavar="COMMAND")
    parser.add_argument("--no-functions", action="store_true", help="do not time the Python functions")
    parser.add_argument(
        "--cuda", nargs="?", const="cuda", metavar="DEVICE", help="instead, check and time a GPU against the CPU"
    )
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    for directory in args.experiments:
        print(f"\n{directory.name}\n")
        with TemporaryDirectory() as temp_directory, chdir(temp_directory):
            benchmark = CommandBenchmark(directory, args)
            if args.cuda:
                CudaBenchmark(
                    directory / "corpus", benchmark.source_lang, benchmark.target_lang, args.cuda
                ).print_tables()
                continue
            print(f"| Command | {USAGE_HEADINGS} | Function CPU s | Reference | {USAGE_HEADINGS} | CPU ratio |")
            print("|---" * 10 + "|")
            for name in args.only:
                getattr(benchmark, f"measure_{name.replace('-', '_')}")()


if __name__ == "__main__":
    main()
