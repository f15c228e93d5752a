"""The paths of an experiment's files. Tuning runs are numbered from 1."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from moses_integration.runtime.filesystem import is_inside
from moses_integration.runtime.io import StrPath
from treephrase.defaults import SIDES, Side
from treephrase.errors import ValidationError
from treephrase.experiment.setting_groups import MAIN_TEST
from treephrase.experiment.settings import MODEL_DIRECTORIES, Experiment
from treephrase.text.prepared_corpus import CorpusDirectory

MARKER_NAME = "experiment.json"
"""The file that identifies an experiment's directory, and stores its format version and settings."""

FILTERED_DIRECTORY = "filtered"
RESULTS_NAME = "results.json"
PREVIOUS_RESULTS_DIRECTORY = Path("stages", "previous-results")
RESULT_FILE_NAMES = (RESULTS_NAME, "results.md", "results.csv", "results.tex", "report.html")
MANAGED_NAMES = ("corpus", "treebank", "lm.arpa", "systems", "curve", *MODEL_DIRECTORIES, "stages", *RESULT_FILE_NAMES)
"""The top-level files and directories that an experiment writes and may replace."""


def is_managed_path(directory: Path, file: Path) -> bool:
    """Check whether a file is one of those that an experiment writes.

    Args:
        directory: The experiment's directory.
        file: Any path.

    Returns:
        Whether `file`, with symbolic links resolved, is under one of `MANAGED_NAMES` in `directory`.
    """
    root = directory.resolve()
    resolved = file.resolve()
    return any(resolved.is_relative_to(root / name) for name in MANAGED_NAMES)


def validate_managed_paths(directory: Path, paths: Iterable[Path]) -> None:
    """Check that an experiment would not read or write a foreign file instead of its own.

    Args:
        directory: The experiment's directory.
        paths: Paths below `directory` that the experiment writes.

    Raises:
        ValidationError: A symbolic link redirects one of `paths` elsewhere.
    """
    for path in paths:
        if not is_managed_path(directory, path) or not is_inside(path, directory):
            raise ValidationError(
                f"{path} leads to {path.resolve()} through a symbolic link, outside the experiment's files; "
                "remove the link, or replace it with a copy"
            )


@dataclass(frozen=True)
class TestSet:
    """The files of a test set.

    Attributes:
        name: The test set's name.
        source: The source text, tokenised and cased for the models.
        target: The first reference, tokenised and cased likewise.
        raw_source: The source text before preprocessing.
        references: All references before preprocessing.
    """

    name: str
    source: Path
    target: Path
    raw_source: Path
    references: Sequence[StrPath]


@dataclass(frozen=True)
class ExperimentLayout:
    """The paths in an experiment's directory.

    Attributes:
        directory: The experiment's directory, or the subdirectory of a point of its learning curve.
        experiment: The settings, which determine the languages, systems and test sets.
    """

    directory: Path
    experiment: Experiment

    @property
    def corpus(self) -> CorpusDirectory:
        """The directory of the prepared corpus."""
        return CorpusDirectory(self.directory / "corpus", self.experiment.languages)

    @property
    def test_sets(self) -> list[TestSet]:
        """The test sets, the main one first."""
        test_sets = []
        for name, files in self.experiment.test_files.items():
            split = "test" if name == MAIN_TEST else f"test-{name}"
            references = [self.corpus.get_text_path(f"{split}.reference", Side.TARGET), *files[2:]]
            raw_source = self.corpus.get_text_path(f"{split}.raw", Side.SOURCE)
            test_sets.append(TestSet(name, *self.corpus.get_text_paths(split), raw_source, references))
        return test_sets

    @property
    def sources(self) -> list[Path]:
        """The preprocessed source texts to translate: the dev set, then each test set."""
        return [self.corpus.get_text_path("dev", Side.SOURCE), *(test.source for test in self.test_sets)]

    @property
    def raw_sources(self) -> list[Path]:
        """The `sources` before preprocessing."""
        return [self.corpus.get_text_path("dev.raw", Side.SOURCE), *(test.raw_source for test in self.test_sets)]

    @property
    def alignment(self) -> Path:
        """The word alignment of the training corpus."""
        return self.corpus.path / "train.links"

    @property
    def treebank(self) -> Path:
        """The parallel treebank of the training corpus."""
        return self.directory / "treebank" / "train.jsonl"

    def get_trees_path(self, side: Side) -> Path:
        """Return the path of the trees of one `side` of the training corpus."""
        return self.treebank.with_name(f"{SIDES[side]}.mrg")

    @property
    def language_model(self) -> Path:
        """The language model that the experiment trains."""
        return self.directory / "lm.arpa"

    def get_system_directory(self, name: str) -> Path:
        """Return the directory of the system `name`."""
        return self.directory / "systems" / name

    def get_filtered_directory(self, system: str) -> Path:
        """Return the directory of the model of `system` that is filtered for the dev and test sets."""
        return self.get_system_directory(system) / FILTERED_DIRECTORY

    def get_input_path(self, system: str, source: Path) -> Path:
        """Return the decoder input of `system` for one of the `sources`: `source` itself, or its pre-ordered form."""
        if self.experiment.recipes[system].rewrite == "none":
            return source
        return self.get_system_directory(system) / "input" / source.name

    def get_translation_path(self, system: str, run: int, test: str) -> Path:
        """Return the path of the translation of the test set `test` by `system`, with the weights of tuning `run`."""
        return self.get_system_directory(system) / f"run-{run}" / f"{test}.{self.experiment.languages[Side.TARGET]}"

    def get_translation_paths(self, system: str, test: str) -> list[Path]:
        """Return the paths of the translations of the test set `test` by `system`, one per tuning run."""
        return [self.get_translation_path(system, run, test) for run in self.experiment.tuning.run_numbers]

    def get_translations_by_system(self, test: str) -> dict[str, list[StrPath]]:
        """Return the translations of the test set `test` by system name: the trained systems, then the external."""
        trained: dict[str, list[StrPath]] = {
            name: [*self.get_translation_paths(name, test)] for name in self.experiment.recipes
        }
        return trained | self.experiment.get_external_translations(test)


def get_trace_path(translation: Path) -> Path:
    """Return the path of the phrase segmentation of the file `translation`."""
    return translation.with_suffix(".trace")
