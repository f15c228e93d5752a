"""Scoring the word aligner against a small, manually aligned gold standard that is appended to a corpus.

A gold standard with the prefix P consists of ``P.links`` and one text file ``P.LANGUAGE`` for each side.
"""

from collections.abc import Sequence
from pathlib import Path

import treephrase
from moses_integration.runtime.io import read_lines
from treephrase.defaults import Side
from treephrase.io.atomic import write_lines

type AlignmentPoint = tuple[int, int]
"""A source index and a target index, from 0."""


def read_alignment_points(path: str) -> list[set[AlignmentPoint]]:
    """Return the alignment points of each line of the Pharaoh-format file `path`."""
    return [
        {(int(source), int(target)) for source, target in (point.split("-") for point in line.split())}
        for line in read_lines(path)
    ]


def align_with_gold_pairs(gold_prefix: Path, corpus: Sequence[Path]) -> list[set[AlignmentPoint]]:
    """Align a corpus followed by the gold sentence pairs, into the file ``links`` in the working directory.

    Args:
        gold_prefix: The prefix of the gold standard's files.
        corpus: The source and target files, whose suffixes are their languages.

    Returns:
        The predicted alignment points of each gold sentence pair.
    """
    for path in corpus:
        write_lines(f"all{path.suffix}", read_lines(path) + read_lines(f"{gold_prefix}{path.suffix}"))
    treephrase.align_words(f"all{corpus[Side.SOURCE].suffix}", f"all{corpus[Side.TARGET].suffix}", "links")
    return read_alignment_points("links")[-len(read_lines(f"{gold_prefix}.links")) :]


def format_alignment_scores(predicted: Sequence[set[AlignmentPoint]], gold_prefix: Path) -> str:
    """Score a word alignment. All gold points count as sure.

    Args:
        predicted: The predicted alignment points of each gold sentence pair.
        gold_prefix: The prefix of the gold standard's files.

    Returns:
        The precision, recall and alignment error rate (AER) in percent, as text.
    """
    gold = read_alignment_points(f"{gold_prefix}.links")
    n_correct = sum(len(expected & actual) for expected, actual in zip(gold, predicted, strict=True))
    n_predicted = sum(map(len, predicted))
    n_gold = sum(map(len, gold))
    error_rate = 100 - 200 * n_correct / (n_predicted + n_gold)
    return f"precision {100 * n_correct / n_predicted:.1f}, recall {100 * n_correct / n_gold:.1f}, AER {error_rate:.1f}"
