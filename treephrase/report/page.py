"""An experiment's report.html and its result tables in Markdown, CSV and LaTeX.

The report extends the page of `treephrase.report.comparison` with what only an experiment has: the phrase segmentation
of translations, sample tree pairs, the learning curve and the time of each stage.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.decoder.nbest_lists import parse_trace
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from treephrase.defaults import TableFormat
from treephrase.evaluation.reader import read_reference
from treephrase.experiment.layout import ExperimentLayout, get_trace_path
from treephrase.experiment.results import ExperimentResults, TrainingSizeResults
from treephrase.experiment.stage import split_stage_name
from treephrase.experiment.stages.attribution import PROVENANCE_NAMES
from treephrase.report import tables
from treephrase.report.comparison import render_page
from treephrase.report.drawing import draw_tree_pair, read_alignment_slice
from treephrase.treebank.formats import TreebankBlock, iter_treebank
from treephrase.treebank.tree_pairs import iter_block_pairs

_TABLE_FILES: dict[TableFormat, str] = {"markdown": "results.md", "csv": "results.csv", "latex": "results.tex"}

_SAMPLE_PAIR_COUNT = 3
_MIN_SAMPLE_WORDS = 6
_MAX_SAMPLE_WORDS = 10

# The plot of the learning curve, in pixels.
_PLOT_WIDTH = 440
_PLOT_HEIGHT = 250
_LEFT_MARGIN = 72
_RIGHT_MARGIN = 32
_TOP_MARGIN = 12
_BOTTOM_MARGIN = 30
_MAX_SERIES_SPACING = 4  # systems are offset horizontally, so that their confidence intervals do not overlap
_COLOR_COUNT = 5  # the classes series-0 to series-4 of report.css
_DASH_PATTERNS = ("none", "7 3", "2 3", "9 3 2 3")


def build_report_files(results: ExperimentResults) -> dict[str, bytes]:
    """Return the content of report.html and of the result tables, by file name.

    Args:
        results: The results of an experiment.
    """
    layout = results.layout
    tests = results.main.tests
    source_language, target_language = layout.experiment.corpus.canonical_languages
    seconds_by_stage_type: defaultdict[str, float] = defaultdict(float)
    for stage_name, seconds in results.seconds.items():
        _, stage_type, _ = split_stage_name(stage_name)
        seconds_by_stage_type[stage_type] += seconds
    page = render_page(
        "report.html",
        tests[0],
        results.analysis,
        results=results,
        experiment=layout.experiment,
        source_language=source_language,
        target_language=target_language,
        source_word_count=len(Corpus.read(layout.test_sets[0].source).ids),
        source_lines=_read_source_lines(results),
        derivations=_read_derivations(results),
        sample_pairs=_draw_sample_pairs(layout) if results.treebank else [],
        curve=_lay_out_curve(results.curve) if results.curve else None,
        seconds_by_stage_type=seconds_by_stage_type,
    )
    texts = {name: tables.FORMATTERS[table_format](tests) for table_format, name in _TABLE_FILES.items()}
    return {name: text.encode() for name, text in (texts | {"report.html": page}).items()}


class _DisplayedPhrase(NamedTuple):
    """A phrase pair that the decoder used. `provenance` is a value of `PROVENANCE_NAMES`."""

    target: str
    source: str
    provenance: str


@dataclass(frozen=True)
class _DisplayedDerivation:
    """How a system's first tuning run translated one sentence.

    Attributes:
        phrases: The phrase pairs in target order.
        preordered_source: The decoder's input, or None if the system does not pre-order the source.
    """

    phrases: list[_DisplayedPhrase]
    preordered_source: str | None


def _read_source_lines(results: ExperimentResults) -> list[str]:
    """Return the source side of the main test set as the user supplied it, normalised like a reference."""
    layout = results.layout
    return read_reference(layout.test_sets[0].raw_source, raw=not layout.experiment.corpus.tokenized)


def _read_derivations(results: ExperimentResults) -> dict[str, dict[int, _DisplayedDerivation]]:
    """Return the derivations of all sentences that the error analysis lists, by trained system and line number."""
    line_numbers = {change.line for system in results.analysis.systems for change in system.changes}
    return {system: _read_system_derivations(results, system, line_numbers) for system in results.main.systems}


def _read_system_derivations(
    results: ExperimentResults, system: str, line_numbers: set[int]
) -> dict[int, _DisplayedDerivation]:
    layout = results.layout
    test = layout.test_sets[0]
    input_path = layout.get_input_path(system, test.source)
    source = Corpus.read(input_path)
    traces = read_lines(get_trace_path(layout.get_translation_paths(system, test.name)[0]))
    provenance_codes = results.main.systems[system].usage.origins[0]

    def build_derivation(index: int) -> _DisplayedDerivation:
        tokens = source.get_sentence(index)
        phrases = [
            _DisplayedPhrase(
                " ".join(phrase.words), " ".join(tokens[phrase.start : phrase.end]), PROVENANCE_NAMES[code]
            )
            for phrase, code in zip(parse_trace(traces[index]), provenance_codes[index], strict=True)
        ]
        return _DisplayedDerivation(phrases, None if input_path == test.source else " ".join(tokens))

    return {line_number: build_derivation(line_number - 1) for line_number in line_numbers}


class _SamplePair(NamedTuple):
    """The drawing of one tree pair. `pair_number` counts from 1."""

    pair_number: int
    svg: Markup


def _draw_sample_pairs(layout: ExperimentLayout) -> list[_SamplePair]:
    """Draw typical pairs from the treebank's first block. Only the first drawing lists phrase pairs."""
    block = next(iter_treebank(layout.treebank))
    alignment = read_alignment_slice(layout.alignment, 0, [trees.lengths for trees in block.tree_batches])
    pairs = iter_block_pairs(block, rank_typical_pairs(block, alignment)[:_SAMPLE_PAIR_COUNT].tolist())
    return [
        _SamplePair(
            pair.number, draw_tree_pair(pair, alignment[pair.number - 1 : pair.number], with_phrases=index == 0)
        )
        for index, pair in enumerate(pairs)
    ]


def rank_typical_pairs(block: TreebankBlock, alignment: WordAlignment) -> np.ndarray:
    """Rank tree pairs by their suitability as samples in the report.

    Pairs with 6 to 10 words on each side fit the page and come first, and the others follow by their distance from
    that range. Ties are broken by the distance of a pair's alignment quality from the median. Quality is the F1
    between the treebank's alignment of single words and `alignment`.

    Args:
        block: The first block of a treebank.
        alignment: The word aligner's alignment of the pairs of `block`.

    Returns:
        The indexes of the pairs, the most suitable first.
    """
    lengths = np.column_stack([trees.lengths for trees in block.tree_batches])
    length_penalties = np.abs(lengths - np.clip(lengths, _MIN_SAMPLE_WORDS, _MAX_SAMPLE_WORDS)).sum(axis=1)
    treebank_alignment = block.node_pairs.to_word_alignment(len(lengths))
    point_counts = np.diff(treebank_alignment.offsets) + np.diff(alignment.offsets)
    intersection_sizes = point_counts - np.diff(treebank_alignment.union(alignment).offsets)
    f1_scores = 2 * intersection_sizes / np.maximum(point_counts, 1)
    return np.lexsort((np.abs(f1_scores - np.median(f1_scores)), length_penalties))


class _CurveMarker(NamedTuple):
    """One system at one training size. `interval` has the y coordinates of its confidence interval."""

    x: float
    y: float
    interval: list[float]
    is_significant: bool


class _CurveSeries(NamedTuple):
    """One system's markers, and the style of the line through them."""

    name: str
    markers: list[_CurveMarker]
    color_index: int
    dash_pattern: str


class _CurvePlot(NamedTuple):
    """The plot of a learning curve. `size` is (width, height), and each tick is (value, coordinate)."""

    size: tuple[int, int]
    x_ticks: list[tuple[int, float]]
    y_ticks: list[tuple[float, float]]
    series: list[_CurveSeries]


def _lay_out_curve(curve: Sequence[TrainingSizeResults]) -> _CurvePlot:
    """Plot each system's difference from the baseline by the primary metric, over a logarithmic axis of sizes."""
    metric = curve[0].evaluation.primary_metric
    sizes = [point.corpus.train for point in curve]
    by_system = list(zip(*(point.trained_systems for point in curve), strict=True))
    scores = [[results.scores[metric] for results in system] for system in by_system]
    values = [value for row in scores for score in row for value in (score.difference, *score.difference_interval)]
    ticks = _compute_ticks(min(values), max(values))

    def compute_x(size: int) -> float:
        axis_length = _PLOT_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN
        return round(_LEFT_MARGIN + axis_length * math.log(size / sizes[0], sizes[-1] / sizes[0]), 1)

    def compute_y(value: float) -> float:
        axis_length = _PLOT_HEIGHT - _TOP_MARGIN - _BOTTOM_MARGIN
        return round(_TOP_MARGIN + axis_length * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 1)

    series = []
    series_count = len(by_system) - 1  # the baseline has no series
    for index in range(series_count):
        x_offset = round((index - (series_count - 1) / 2) * min(_MAX_SERIES_SPACING, 30 / series_count), 1)
        markers = [
            _CurveMarker(
                x=compute_x(size) + x_offset,
                y=compute_y(score.difference),
                interval=list(map(compute_y, score.difference_interval)),
                is_significant=bool(score.verdict),
            )
            for size, score in zip(sizes, scores[index + 1], strict=True)
        ]
        dash_pattern = _DASH_PATTERNS[index // _COLOR_COUNT % len(_DASH_PATTERNS)]
        series.append(_CurveSeries(by_system[index + 1][0].name, markers, index % _COLOR_COUNT, dash_pattern))
    return _CurvePlot(
        size=(_PLOT_WIDTH, _PLOT_HEIGHT),
        x_ticks=[(size, compute_x(size)) for size in sizes],
        y_ticks=[(tick, compute_y(tick)) for tick in ticks],
        series=series,
    )


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return ticks that enclose the range from `low` to `high`, at a step of 1, 2 or 5 times a power of ten."""
    min_step = max(high - low, 0.04) / 5
    step = next(
        step for factor in (1, 2, 5, 10) if (step := factor * 10 ** math.floor(math.log10(min_step))) >= min_step
    )
    first_index = math.floor(low / step)
    return [round(index * step, 6) for index in range(first_index, max(math.ceil(high / step), first_index + 1) + 1)]
