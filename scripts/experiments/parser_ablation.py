"""Reproduce Tables 4 and 5 of Suzuki et al. (2018) on a treebank, and print them as Markdown.

Parsers that are already in the working directory are reused, so a run can be resumed or extended with more seeds. As in
the paper, the test set is scored only for the first and last row of each series. A row's gain in dev F1 has a 95%
confidence interval from a bootstrap over sentences and seeds.
"""

import argparse
import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple, override

import numpy as np
import torch

import treephrase
from moses_integration.runtime.io import iter_lines
from parser.common.devices import resolve_device
from parser.config import PRESETS, RERANKER_PRESET, Preset
from parser.metrics.evalb import BracketScores, EvalbParameters, compare_trees, compute_bracket_scores
from parser.modules.pretrained_embeddings import read_word_vectors
from parser.trees.tree import clean_tree
from treephrase.evaluation.significance import bootstrap_scores, compute_confidence_interval, resample_sentences
from treephrase.io.atomic import write_lines
from treephrase.parsing.options import ParserOptions
from treephrase.parsing.training import ParserTraining, ParserTrainingData
from treephrase.parsing.treebank_reader import TreebankReader

TECHNIQUES = {"subwords": "subwords", "unknown_bias": "unknown bias", "pos_task": "POS task"}
"""The label of each technique by its hyperparameter, in the order in which the rows add them."""
RERANKING_CANDIDATES = 80
RESAMPLES = 2000
STATISTIC_NAMES = ("valid", "matched", "gold", "test", "complete")  # sufficient for F1 and complete match
MAX_CONCURRENT_RUNS = 16  # torch has 32 CUDA streams, and a training run uses two


class ModelSpec(NamedTuple):
    """A parser or reranker to train.

    Attributes:
        path: The output file.
        preset: The hyperparameters.
        seed: The random seed.
        has_vectors: Whether its embeddings are initialized with pretrained word vectors.
    """

    path: Path
    preset: Preset
    seed: int
    has_vectors: bool


class AblationRow(NamedTuple):
    """A row of the result table.

    Attributes:
        name: The label, which starts with the row's letter in parentheses.
        runs: For each run, the file of one parser or the files of an ensemble.
        splits: The data splits to score.
        search_options: Keyword arguments of `ParserOptions`.
        baseline_letter: The letter of the row that the gain is relative to, if any.
    """

    name: str
    runs: list[list[Path]]
    splits: Sequence[str]
    search_options: dict[str, Any]
    baseline_letter: str | None

    @property
    def letter(self) -> str:
        """The row's letter in the paper."""
        return self.name[1]


@dataclass
class AblationPlan:
    """The rows of the result table, and the models that they need.

    Attributes:
        arguments: The command line.
        rows: The rows, in table order.
        models: The models to train, by their path.
    """

    arguments: argparse.Namespace
    rows: list[AblationRow] = field(default_factory=list)
    models: dict[Path, ModelSpec] = field(default_factory=dict)

    def add_series(self, letters: str, has_vectors: bool) -> None:
        """Add a series of rows, each of which adds one technique. Length control needs no separate training.

        Args:
            letters: The rows' letters: the base parser, length control, `TECHNIQUES`, the ensemble and reranking.
            has_vectors: Whether the parsers use pretrained word vectors.
        """
        base_letter, length_letter, *technique_letters, ensemble_letter, reranking_letter = list(letters)
        dev_only = ["dev"]
        dev_and_test = ["dev", "test"]
        runs = self._add_parsers(base_letter, 0, has_vectors)
        base_name = "(a) + pretrained vectors" if has_vectors else "attention, bracket repair"
        self.rows.append(
            AblationRow(
                f"({base_letter}) {base_name}",
                runs,
                dev_and_test,
                {"length_control": False},
                "a" if has_vectors else None,
            )
        )
        self.rows.append(AblationRow(f"({length_letter}) + length control", runs, dev_only, {}, base_letter))
        for technique_count, (letter, technique) in enumerate(
            zip(technique_letters, TECHNIQUES.values(), strict=True), 1
        ):
            runs = self._add_parsers(letter, technique_count, has_vectors)
            splits = dev_and_test if letter == technique_letters[-1] else dev_only
            self.rows.append(
                AblationRow(f"({letter}) + {technique}", runs, splits, {}, baseline_letter=letters[technique_count])
            )

        ensemble = [[path for (path,) in runs]]
        reranking = {
            "beam": RERANKING_CANDIDATES,
            "reranker": self._add_model("reranker", RERANKER_PRESET, 1, has_vectors=False),
        }
        self.rows.append(
            AblationRow(
                f"({ensemble_letter}) ensemble of {len(runs)}", ensemble, dev_and_test, {}, technique_letters[-1]
            )
        )
        self.rows.append(
            AblationRow(
                f"({reranking_letter}) + reranking of {RERANKING_CANDIDATES}",
                ensemble,
                dev_and_test,
                reranking,
                ensemble_letter,
            )
        )
        interpolated = {**reranking, "rerank_weight": 0.5}
        self.rows.append(
            AblationRow(
                f"({reranking_letter}) with reranker weight 0.5", ensemble, dev_and_test, interpolated, ensemble_letter
            )
        )

    def _add_parsers(self, letter: str, technique_count: int, has_vectors: bool) -> list[list[Path]]:
        """Add a parser with the first `technique_count` techniques for each seed, and return them as runs."""
        switches = {name: index < technique_count for index, name in enumerate(TECHNIQUES)}
        preset = PRESETS["paper"].with_overrides(epochs=self.arguments.epochs, **switches)
        # The parsers with all techniques form the ensemble, which needs two.
        seed_count = max(self.arguments.seeds, 2) if all(switches.values()) else self.arguments.seeds
        return [[self._add_model(letter, preset, seed, has_vectors)] for seed in range(1, seed_count + 1)]

    def _add_model(self, name: str, preset: Preset, seed: int, has_vectors: bool) -> Path:
        """Add a model to `models`, and return its path."""
        time_suffix = f".minutes{self.arguments.minutes:g}" if self.arguments.minutes else ""
        path = (
            self.arguments.work
            / f"{name}.seed{seed}.words{self.arguments.max_words}.epochs{preset.epochs}{time_suffix}"
        )
        self.models[path] = ModelSpec(path, preset, seed, has_vectors)
        return path


@dataclass
class PrefixedProgress(treephrase.Progress):
    """Prints progress messages.

    Attributes:
        model_name: The prefix of each message.
    """

    model_name: str

    @override
    def note(self, message: str) -> None:
        print(f"{self.model_name}, {message}", flush=True)


def write_splits(arguments: argparse.Namespace) -> None:
    """Write the non-empty trees of each split that are within the length limit of `arguments` to SPLIT.mrg."""
    for split in ("train", "dev", "test"):
        trees = [(tree, len(clean_tree(tree).words)) for tree in TreebankReader(getattr(arguments, split)).read_trees()]
        selected = [(tree, length) for tree, length in trees if 0 < length <= arguments.max_words]
        write_lines(arguments.work / f"{split}.mrg", (str(tree) for tree, _ in selected))
        print(f"{split}: {len(selected):,} trees of {sum(length for _, length in selected):,} words", flush=True)


def train_models(arguments: argparse.Namespace, models: Sequence[ModelSpec]) -> None:
    """Train `models` concurrently on the device of `arguments`: in CUDA streams, or in CPU processes."""
    device = resolve_device(arguments.device)
    data = read_training_data(arguments)
    if device.type == "cuda":
        for group in batched(models, MAX_CONCURRENT_RUNS, strict=False):
            run_interleaved([start_training(arguments, data, model) for model in group], device)
    else:
        with create_process_pool(arguments.jobs) as pool:
            list(pool.map(partial(train_model, arguments, data), models))


def create_process_pool(process_count: int) -> ProcessPoolExecutor:
    """Return a pool of `process_count` single-threaded workers, since batches of 16 gain nothing from threads."""
    return ProcessPoolExecutor(process_count, get_context("spawn"), initializer=torch.set_num_threads, initargs=(1,))


def read_training_data(arguments: argparse.Namespace) -> ParserTrainingData:
    """Read the training and dev trees from the working directory of `arguments`, and any word vectors."""
    gold, dev = (
        TreebankReader([arguments.work / f"{split}.mrg"]).read_examples(arguments.lang) for split in ("train", "dev")
    )
    words = {form for tree in gold for word in tree.words for form in (word, word.lower())}
    vectors = (
        read_word_vectors(iter_lines(arguments.vectors), words, str(arguments.vectors)) if arguments.vectors else {}
    )
    return ParserTrainingData(gold, [], dev, arguments.lang, vectors)


def start_training(arguments: argparse.Namespace, data: ParserTrainingData, model: ModelSpec) -> Iterator[None]:
    """Set up the training of one model.

    Args:
        arguments: The command line.
        data: The trees and word vectors.
        model: The model to train.

    Returns:
        An iterator that runs one update per step, and finally writes the model.
    """
    if not model.has_vectors:
        data = data._replace(vectors={})
    is_reranker = model.preset == RERANKER_PRESET
    device = resolve_device(arguments.device)
    training = ParserTraining(data, model.preset, model.path, is_reranker, model.seed, arguments.minutes, device)
    return training.iter_updates(PrefixedProgress(model.path.name))


def train_model(arguments: argparse.Namespace, data: ParserTrainingData, model: ModelSpec) -> None:
    """Train `model` on `data` to completion, with the device and time limit of `arguments`."""
    deque(start_training(arguments, data, model), maxlen=0)


def run_interleaved(training_runs: Sequence[Iterator[None]], device: torch.device) -> None:
    """Advance training runs round-robin, each on its own CUDA stream, since batches of 16 leave most of a GPU idle.

    Args:
        training_runs: Results of `start_training`.
        device: Their CUDA device.
    """
    torch.cuda.synchronize(device)
    queue = deque((updates, torch.cuda.Stream(device)) for updates in training_runs)
    while queue:
        updates, stream = queue.popleft()
        with torch.cuda.stream(stream):
            if next(updates, "done") != "done":
                queue.append((updates, stream))


def compute_statistics(treebank_path: Path, options: ParserOptions) -> np.ndarray:
    """Parse the treebank `treebank_path` with `options`, and return the counts [sentences, `STATISTIC_NAMES`]."""
    gold = TreebankReader([treebank_path]).read_examples(options.language)
    predicted = options.parser.parse([tree.words for tree in gold])
    sentence_counts = [compare_trees(*pair, EvalbParameters()) for pair in zip(gold, predicted, strict=True)]
    return np.array([[counts[name] for name in STATISTIC_NAMES] for counts in sentence_counts], float)


def compute_scores(totals: np.ndarray) -> BracketScores:
    """Return the bracket scores for `totals`, which has the sum of each of `STATISTIC_NAMES`."""
    return compute_bracket_scores(Counter(dict(zip(STATISTIC_NAMES, totals.tolist(), strict=True))))


def format_gain(statistics: np.ndarray, baseline_statistics: np.ndarray) -> str:
    """Format the difference in F1 between two rows.

    Args:
        statistics: [runs, sentences, `STATISTIC_NAMES`], the counts of one row.
        baseline_statistics: Those of its baseline.

    Returns:
        The mean difference with its 95% confidence interval.
    """
    system, baseline = resample_sentences(
        [statistics, baseline_statistics], lambda totals: compute_scores(totals).f1, RESAMPLES, seed=1
    )
    interval = compute_confidence_interval(bootstrap_scores(system, baseline, seed=1))
    return f"{system.mean - baseline.mean:+.2f} ({interval.low:+.2f} to {interval.high:+.2f})"


def print_table(arguments: argparse.Namespace, rows: Sequence[AblationRow]) -> None:
    """Evaluate the parsers of `rows` on the splits in the working directory of `arguments`, and print the scores."""
    print("\n| Method | Gain, 95% | Dev F1 | Dev complete | Test F1 | Test complete |\n|---|---|--:|--:|--:|--:|")
    build_options = partial(ParserOptions, device=arguments.device, precision="float32")
    with create_process_pool(arguments.jobs) as pool:
        futures = {
            (row.name, split): [
                pool.submit(
                    compute_statistics, arguments.work / f"{split}.mrg", build_options(run, **row.search_options)
                )
                for run in row.runs
            ]
            for row in reversed(rows)  # the last rows are the slowest
            for split in row.splits
        }
        dev_statistics: dict[str, np.ndarray] = {}
        for row in rows:
            statistics = {
                split: np.array([future.result() for future in futures[row.name, split]]) for split in row.splits
            }
            cells = [
                row.name,
                format_gain(statistics["dev"], dev_statistics[row.baseline_letter]) if row.baseline_letter else "",
            ]
            for runs in statistics.values():
                scores = [compute_scores(run.sum(axis=0)) for run in runs]
                cells += [
                    format_mean([score.f1 for score in scores]),
                    format_mean([score.complete_match for score in scores]),
                ]
            print("| " + " | ".join([*cells, "", ""][:6]) + " |", flush=True)
            dev_statistics[row.letter] = statistics["dev"]


def format_mean(values: Sequence[float]) -> str:
    """Format the mean of `values`, with their standard deviation if there are several."""
    return f"{mean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")


def main() -> None:
    """Train the models that are missing, and print the result table."""
    argument_parser = argparse.ArgumentParser(description=__doc__)
    for split in ("train", "dev", "test"):
        argument_parser.add_argument(f"--{split}", nargs="+", type=Path, required=True, metavar="TREEBANK")
    argument_parser.add_argument(
        "--work", type=Path, required=True, help="the working directory, which must be specific to the treebank"
    )
    argument_parser.add_argument("--lang", default="en")
    argument_parser.add_argument("--seeds", type=int, default=10)
    argument_parser.add_argument("--epochs", type=int, default=100)
    argument_parser.add_argument("--minutes", type=float, help="compress each model's training schedule into this time")
    argument_parser.add_argument("--max-words", type=int, default=1000, help="exclude longer sentences")
    argument_parser.add_argument(
        "--vectors", type=Path, help="word vectors in GloVe or word2vec text format, for rows f to j"
    )
    argument_parser.add_argument("--device", default="auto")
    argument_parser.add_argument(
        "--jobs", type=int, default=1, help="the number of processes for evaluation and CPU training"
    )
    arguments = argument_parser.parse_args()
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # by default, streams block each other in 8 queues
    torch.set_num_threads(1)

    plan = AblationPlan(arguments)
    plan.add_series("abcdekl", has_vectors=False)
    if arguments.vectors:
        plan.add_series("fghijmn", has_vectors=True)
    write_splits(arguments)
    train_models(arguments, [model for path, model in plan.models.items() if not path.exists()])
    print_table(arguments, plan.rows)


if __name__ == "__main__":
    main()
