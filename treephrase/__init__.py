"""Does syntax help your phrase table? Each command is a function here; docs/python.md shows them at work."""

from importlib.util import find_spec
from pathlib import Path

from treephrase.version import __version__ as __version__

# These load on first use, so that nobody waits for torch or numba who does not need them.
lazy from treephrase.corpus.download import fetch
lazy from treephrase.evaluation.evaluate import evaluate
lazy from treephrase.experiment.experiment_file import read_experiment
lazy from treephrase.experiment.settings import Experiment
lazy from treephrase.parsing.parse import Parser, parse
lazy from treephrase.parsing.scoring import evalb
lazy from treephrase.parsing.training import train_parser
lazy from treephrase.progress import Progress
lazy from treephrase.report.drawing import show
lazy from treephrase.report.tree_pairs import TreePair, read_treebank
lazy from treephrase.run_experiment import plan, run
lazy from treephrase.systems import SYSTEMS, Recipe, recipe
lazy from treephrase.text.pipeline import detokenize, tokenize
lazy from treephrase.training.build import build_table
lazy from treephrase.training.combine import combine
lazy from treephrase.training.language_model import score_lm, train_lm
lazy from treephrase.training.prepare import prepare
lazy from treephrase.training.word_alignment import align_words
lazy from treephrase.translation.augment import augment
lazy from treephrase.translation.lookup import PhraseEntry, lookup
lazy from treephrase.translation.nbest import Translation
lazy from treephrase.translation.translate import translate
lazy from treephrase.translation.translator import Translator
lazy from treephrase.translation.tuning import tune
lazy from treephrase.treebank.align import align_trees
lazy from treephrase.treebank.extract import extract

__all__ = [
    "SYSTEMS",
    "Experiment",
    "Parser",
    "PhraseEntry",
    "Progress",
    "Recipe",
    "Translation",
    "Translator",
    "TreePair",
    "align_trees",
    "align_words",
    "augment",
    "build_table",
    "combine",
    "detokenize",
    "evalb",
    "evaluate",
    "extract",
    "fetch",
    "lookup",
    "parse",
    "plan",
    "prepare",
    "read_experiment",
    "read_treebank",
    "recipe",
    "run",
    "score_lm",
    "show",
    "tokenize",
    "train_lm",
    "train_parser",
    "translate",
    "tune",
]


def _validate_not_shadowed(package: str) -> None:
    """Raise ImportError if a module of the user's hides `package`, which is installed beside this one."""
    spec = find_spec(package)
    expected = Path(__file__).parents[1] / package / "__init__.py"
    if spec and spec.origin and not expected.samefile(spec.origin):
        raise ImportError(f"{spec.origin} hides the package {package!r}, which treephrase needs; rename it")


_validate_not_shadowed("parser")
_validate_not_shadowed("moses_integration")
