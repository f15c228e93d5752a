"""Choices, defaults and limits that the command line shows without importing the libraries behind them.

Each choice is a `Literal` type, for annotations, and a tuple of its values, for validation and help texts.
"""

from enum import IntEnum
from typing import Final, Literal, get_args

Case = Literal["lower", "keep", "true"]
CASES: tuple[Case, ...] = get_args(Case)
SideName = Literal["source", "target"]
SIDES: tuple[SideName, ...] = get_args(SideName)


class Side(IntEnum):
    """A side of a parallel corpus, as an index into `SIDES` or any (source, target) pair."""

    SOURCE = 0
    TARGET = 1


MAX_SENTENCE_TOKENS = 100
DEV_SIZE = 1_000
TEST_SIZE = 2_000
LM_ORDER = 5

Optimizer = Literal["mira", "mert"]
OPTIMIZERS: tuple[Optimizer, ...] = get_args(Optimizer)
DEFAULT_OPTIMIZER: Final = "mira"
DEFAULT_ITERATIONS = 12
MAX_ITERATIONS = 1_000
DEFAULT_RUNS = 3
MAX_RUNS = 100

MetricName = Literal["bleu", "nist", "meteor", "chrf", "chrf++", "ter"]
METRICS: tuple[MetricName, ...] = get_args(MetricName)
DEFAULT_METRICS: tuple[MetricName, ...] = ("bleu", "nist", "meteor", "chrf")
SignificanceTest = Literal["bootstrap", "randomization"]
SIGNIFICANCE_TESTS: tuple[SignificanceTest, ...] = get_args(SignificanceTest)
DEFAULT_SIGNIFICANCE_TEST: Final = "bootstrap"
DEFAULT_RESAMPLES = 2_000
MAX_RESAMPLES = 100_000

TableFormat = Literal["text", "markdown", "csv", "latex", "html"]
TABLE_FORMATS: tuple[TableFormat, ...] = get_args(TableFormat)
PairFormat = Literal["moses", "tsv", "csv"]
PAIR_FORMATS: tuple[PairFormat, ...] = get_args(PairFormat)

EUROPARL_URL = "https://www.statmt.org/europarl/v7"
MAX_SEED = 2**31 - 1
