"""Parsing, parser training and context model training on a CUDA device, checked and timed against the CPU.

Run it with ``python -m scripts.benchmarks.commands EXPERIMENT --cuda``.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import torch

import treephrase
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from treephrase.io.atomic import write_lines
from treephrase.neural.context.settings import ContextTrainingSettings
from treephrase.neural.context.training import train_context_model

N_CHECKED_SENTENCES = 4_000
N_TIMED_SENTENCES = 300_000
N_TRAINING_TREES = 3_000
N_DEV_TREES = 300
EPOCHS_BY_PRESET = {"fast": 3, "paper": 1}
N_CONTEXT_PAIRS = 10_000
N_THREADS = 2


def _measure_wall_seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


class _LastEpochProgress(treephrase.Progress):
    """Keeps the statistics from the last progress message of a training run, in `statistics`."""

    @override
    def note(self, message: str) -> None:
        self.statistics = message.partition(": ")[2]


@dataclass(frozen=True)
class CudaBenchmark:
    """The benchmarks of one device. They write their files to the working directory, which must be temporary.

    Attributes:
        corpus_directory: The ``corpus`` directory of an experiment.
        source_lang: The source language, which must have a bundled parser.
        target_lang: The target language.
        device: The torch device to compare with the CPU.
    """

    corpus_directory: Path
    source_lang: str
    target_lang: str
    device: str

    def print_tables(self) -> None:
        """Run all benchmarks, and print Markdown tables for parsing and for training."""
        device_name = "no GPU" if self.device == "cpu" else torch.cuda.get_device_name(self.device)
        print(f"{device_name}, torch {torch.__version__}, {N_THREADS} threads")
        self._measure_parsing()
        print("\n| Training | Device | Seconds | Last epoch |\n|---|---|--:|---|")
        for device in (self.device, "cpu"):
            self._measure_parser_training(device)
            self._measure_context_training(device)

    def _measure_parsing(self) -> None:
        """Parse twice in each configuration, so that the time includes model loading but not JIT or CUDA start-up."""
        lines = read_lines(self.corpus_directory / f"train.cased.{self.source_lang}")
        write_lines("checked", lines[:N_CHECKED_SENTENCES])
        write_lines("timed", (lines[index % len(lines)] for index in range(N_TIMED_SENTENCES)))
        print("\n| Parsing | Sentences a second | Trees equal to the CPU's | F1 against them |\n|---|--:|--:|--:|")
        configurations = [
            (self.device, precision, tokenized) for precision in ("float32", "bfloat16") for tokenized in (True, False)
        ]
        for device, precision, tokenized in [("cpu", "float32", True), *configurations]:
            options: dict[str, Any] = {"model": self.source_lang, "device": device, "precision": precision}
            options |= {"tokenized": tokenized, "threads": N_THREADS}
            treephrase.parse("checked", "checked.mrg", **options)
            if not Path("cpu.mrg").exists():
                write_lines("cpu.mrg", read_lines("checked.mrg"))
            text = "checked" if device == "cpu" else "timed"
            seconds = _measure_wall_seconds(treephrase.parse, text, "timed.mrg", **options)
            label = f"{device}, {precision}{'' if tokenized else ', from raw text'}"
            sentences_per_second = len(read_lines(text)) / seconds
            agreement = _format_agreement("cpu.mrg", "checked.mrg") if tokenized else "|"
            print(f"| {label} | {sentences_per_second:,.0f} | {agreement} |", flush=True)

    def _measure_parser_training(self, device: str) -> None:
        """Train each preset on the CPU's parses. Without dropout, the devices differ only by rounding errors."""
        trees = read_lines("cpu.mrg")
        write_lines("train.mrg", trees[:N_TRAINING_TREES])
        write_lines("dev.mrg", trees[-N_DEV_TREES:])
        for preset, epochs in EPOCHS_BY_PRESET.items():
            progress = _LastEpochProgress()
            options: dict[str, Any] = {"preset": preset, "epochs": epochs, "dropout": 0.0, "word_dropout": 0.0}
            options |= {"dev": "dev.mrg", "lang": self.source_lang, "device": device, "threads": N_THREADS}
            seconds = _measure_wall_seconds(
                treephrase.train_parser, "train.mrg", "parser", progress=progress, **options
            )
            label = f"`{preset}` parser, {epochs} × {len(trees[:N_TRAINING_TREES]):,} trees"
            print(f"| {label} | {device} | {seconds:.1f} | {progress.statistics} |", flush=True)

    def _measure_context_training(self, device: str) -> None:
        """Train a context model for one epoch."""
        for suffix in (self.source_lang, self.target_lang, "links"):
            write_lines(f"pairs.{suffix}", read_lines(self.corpus_directory / f"train.{suffix}")[:N_CONTEXT_PAIRS])
        source = Corpus.read(f"pairs.{self.source_lang}")
        target = Corpus.read(f"pairs.{self.target_lang}")
        alignment = WordAlignment.read("pairs.links", source.lengths, target.lengths)
        # A warm-up run, to exclude JIT compilation.
        train_context_model(source[:100], target[:100], alignment[:100], ContextTrainingSettings(), device="cpu")
        progress = _LastEpochProgress()
        options = {"device": device, "threads": N_THREADS, "progress": progress}
        settings = ContextTrainingSettings(epochs=1)
        seconds = _measure_wall_seconds(train_context_model, source, target, alignment, settings, **options)
        label = f"context model, 1 × {len(source):,} pairs"
        print(f"| {label} | {device} | {seconds:.1f} | {progress.statistics} |", flush=True)


def _format_agreement(expected_path: str, actual_path: str) -> str:
    """Return the percentage of identical trees in two files, and their bracket F1, as two table cells."""
    tree_pairs = list(zip(read_lines(expected_path), read_lines(actual_path), strict=True))
    identical_fraction = sum(expected == actual for expected, actual in tree_pairs) / len(tree_pairs)
    return f"{identical_fraction:.2%} | {treephrase.evalb(expected_path, actual_path).all.f1:.2f}"
