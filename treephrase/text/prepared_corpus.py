"""The file layout of a corpus that `prepare` wrote, and the training of its recaser and typography model."""

from dataclasses import dataclass
from pathlib import Path

from moses_integration.runtime.filesystem import read_file_inside
from moses_integration.runtime.io import StrPath, read_lines
from moses_integration.text.corpus import Corpus
from moses_integration.text.detokenizer import Typography
from moses_integration.text.recaser import Recaser
from treephrase.defaults import SIDES, Side
from treephrase.io.atomic import write_blocks
from treephrase.progress import SILENT, Progress
from treephrase.text.pipeline import (
    PIPELINE_CONFIG_FILE,
    RECASER_FILE,
    TRUECASE_MODEL_FILE,
    PipelineConfig,
    TextPipeline,
    dump_recaser,
)


@dataclass(frozen=True)
class CorpusDirectory:
    """The paths of the files of a prepared corpus.

    Attributes:
        path: The directory.
        languages: The source and the target language code.
    """

    path: Path
    languages: tuple[str, str]

    def get_text_path(self, stem: str, side: int) -> Path:
        """Return the path of one side's file.

        Args:
            stem: The file name without its suffix. ``train``, ``dev`` and ``test`` are preprocessed for the model.
                ``train.cased`` is the tokenized training text in its original case, for parsers. ``dev.raw`` and the
                source side's ``test.raw`` are the unprocessed lines.
            side: A `Side`.

        Returns:
            A path whose suffix is the language code, or the side's name if both languages are the same.
        """
        suffix = self.languages[side] if len(set(self.languages)) == 2 else SIDES[side]
        return self.path / f"{stem}.{suffix}"

    def get_text_paths(self, stem: str) -> tuple[Path, Path]:
        """Return the `get_text_path` of `stem` for the source and for the target side."""
        return self.get_text_path(stem, Side.SOURCE), self.get_text_path(stem, Side.TARGET)

    @property
    def reference_path(self) -> Path:
        """The unprocessed target side of the test set, which translations are scored against."""
        return self.get_text_path("test.reference", Side.TARGET)

    @property
    def line_numbers_path(self) -> Path:
        """The file with the 1-based index in the input corpus of each training sentence pair."""
        return self.path / "train.lines"

    @property
    def sizes_path(self) -> Path:
        """With extra corpora, the file with the number of training pairs of each corpus, the main one first."""
        return self.path / "train.sizes"

    @property
    def weights_path(self) -> Path:
        """With extra corpora, the file with the weight of each corpus in the phrase tables."""
        return self.path / "train.weights"

    @property
    def raw_sample_path(self) -> Path:
        """A sample of raw target training lines for the typography model. It is empty if the input was tokenized."""
        return self.get_text_path("train.sample", Side.TARGET)

    @property
    def pipeline_config_path(self) -> Path:
        """The file of the corpus' `PipelineConfig`."""
        return self.path / PIPELINE_CONFIG_FILE

    @property
    def recaser_path(self) -> Path:
        """The file that `train_recaser` writes."""
        return self.path / RECASER_FILE

    @property
    def recaser_input_paths(self) -> list[Path]:
        """The files that `train_recaser` reads."""
        return [self.pipeline_config_path, self.raw_sample_path, *self.get_text_paths("train.cased")]

    def list_files(self, case: str) -> list[Path]:
        """Return the paths of all files that `prepare` writes with the casing mode `case`."""
        stems = ["train", "train.cased", "dev", "test", *[TRUECASE_MODEL_FILE] * (case == "true")]
        raw_paths = [
            self.reference_path,
            *self.get_text_paths("dev.raw"),
            self.get_text_path("test.raw", Side.SOURCE),
            self.raw_sample_path,
        ]
        return [
            self.line_numbers_path,
            self.pipeline_config_path,
            *raw_paths,
            *(path for stem in stems for path in self.get_text_paths(stem)),
        ]

    def read_pipeline(self) -> TextPipeline:
        """Return the text pipeline that the corpus was prepared with.

        Raises:
            ValidationError: The pipeline's configuration is corrupt or has a newer format version.
        """
        return TextPipeline.read(self.path, self.get_text_paths(TRUECASE_MODEL_FILE))

    def get_model_files(self, case: str) -> dict[str, Path]:
        """Return the files that a model with the casing mode `case` copies, by their names in the model directory."""
        truecaser_files = (
            {TRUECASE_MODEL_FILE: self.get_text_path(TRUECASE_MODEL_FILE, Side.SOURCE)} if case == "true" else {}
        )
        return {PIPELINE_CONFIG_FILE: self.pipeline_config_path, RECASER_FILE: self.recaser_path, **truecaser_files}


def read_corpus_sizes(path: Path) -> list[int]:
    """Return the number of training pairs of each corpus from `path`, a `CorpusDirectory.sizes_path`."""
    return list(map(int, read_lines(path)))


def train_recaser(corpus: CorpusDirectory, progress: Progress = SILENT) -> None:
    """Train the recaser and the typography model of the target side, and write them to `recaser_path`.

    Args:
        corpus: The prepared corpus, whose `recaser_input_paths` must exist.
        progress: Receives progress updates.
    """
    with progress.task("train recaser"):
        write_blocks(corpus.recaser_path, [_build_recaser_file(corpus)])


def collect_pipeline_files(source: StrPath, target: StrPath) -> dict[str, bytes]:
    """Collect the text pipeline's files for a model, and train the recaser if the corpus has no current one.

    Args:
        source: The source side of the model's training corpus.
        target: The target side.

    Returns:
        The content of each file by its name in the model directory. It is empty unless `source` and `target` are the
        training files that `prepare` wrote.

    Raises:
        ValueError: A file of the pipeline is corrupt, or is a link that leads out of the corpus directory.
    """
    config_path = Path(source).parent / PIPELINE_CONFIG_FILE
    if not config_path.is_file():
        return {}
    config = PipelineConfig.read(config_path)
    corpus = CorpusDirectory(config_path.parent, config.languages)
    training_paths = tuple(path.resolve() for path in corpus.get_text_paths("train"))
    if (Path(source).resolve(), Path(target).resolve()) != training_paths:
        return {}
    paths = corpus.get_model_files(config.case)
    files = {name: read_file_inside(path, corpus.path) for name, path in paths.items() if name != RECASER_FILE}
    if all(path.is_file() for path in corpus.recaser_input_paths):
        files[RECASER_FILE] = (
            read_file_inside(corpus.recaser_path, corpus.path)
            if _has_current_recaser(corpus)
            else _build_recaser_file(corpus)
        )
    return files


def _has_current_recaser(corpus: CorpusDirectory) -> bool:
    """Return whether an experiment has written the recaser of `corpus`, and none of its inputs is newer."""
    input_mtime = max(path.stat().st_mtime_ns for path in corpus.recaser_input_paths)
    return corpus.recaser_path.is_file() and corpus.recaser_path.stat().st_mtime_ns > input_mtime


def _build_recaser_file(corpus: CorpusDirectory) -> bytes:
    """Train and serialize the typography model, and a recaser if the pipeline lower-cases a cased target side."""
    pipeline = corpus.read_pipeline()
    language = pipeline.rule_languages[Side.TARGET]
    typography = Typography.train(
        language, map(pipeline.create_tokenizer(Side.TARGET).tokenize_with_spacing, read_lines(corpus.raw_sample_path))
    )
    recaser = None
    if pipeline.case == "lower":
        source, target = map(Corpus.read, corpus.get_text_paths("train.cased"))
        if any(word != word.lower() for word in target.words):
            recaser = Recaser.train(target, source, language)
    return dump_recaser(recaser, typography)
