"""Distillation for `augment`: the teacher is the existing model with a context model, and no experiment is run."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from moses_integration.alignment.heuristics import DEFAULT_HEURISTIC
from moses_integration.config.reader import MosesConfig
from moses_integration.decoder.model import list_unsupported_settings
from moses_integration.decoder.settings import DEFAULT_SEARCH
from moses_integration.runtime.executor import Workspace
from moses_integration.runtime.filesystem import compute_file_digest
from moses_integration.runtime.io import StrPath, iter_lines, read_lines
from moses_integration.text.corpus import Corpus
from moses_integration.text.languages import parse_language_code
from moses_integration.text.truecaser import Truecaser, detect_model_case
from treephrase.defaults import DEFAULT_ITERATIONS, DEFAULT_OPTIMIZER, Side
from treephrase.errors import ValidationError
from treephrase.io.atomic import write_lines
from treephrase.io.temp_directory import CheckpointingWorkers
from treephrase.model_directory import ModelDirectory, ModelFiles, detect_token_rules, load_text_pipeline
from treephrase.neural.component import TrainingJob
from treephrase.neural.registry import (
    add_components,
    apply_default_weights,
    remove_components,
    remove_rescoring,
    train_components,
)
from treephrase.progress import Progress
from treephrase.systems import SYSTEMS, Recipe
from treephrase.text.pipeline import TRUECASE_MODEL_FILE, TextPipeline
from treephrase.training import distill
from treephrase.training.existing_model import ExistingModel
from treephrase.training.phrase_sources import AlignedCorpus
from treephrase.training.teacher_input import Selection, SentenceSelector, validate_source_text
from treephrase.translation.decoder import open_decoder
from treephrase.translation.teacher import Teacher
from treephrase.translation.tuning import Tuner

TEACHER_SYSTEM = "context"
"""The only teacher of an existing model, whose table cannot translate pre-ordered text."""

_CHECKPOINT_DIRECTORY = ".teacher-shards"
_CASE_SAMPLE_LINES = 20_000
_SEED = 1


@dataclass(frozen=True)
class ModelDistiller:
    """Makes the synthetic text of an existing model, and tunes the teacher and the student.

    Attributes:
        model: The existing model.
        recipe: The student's configuration.
        dev: The source and the reference of the dev set in the model's case, or None to keep default weights.
        moses: A Moses executable, which decodes only if the built-in decoder does not support the model.
        output: The student's model directory, which holds the checkpoints.
        device: The torch device on which the context model is trained.
        workspace: The workers and the temporary directory.
        progress: Receives progress updates.
    """

    model: ExistingModel
    recipe: Recipe
    dev: Sequence[Corpus] | None
    moses: Path | None
    output: Path
    device: str
    workspace: Workspace
    progress: Progress

    def select_text(
        self,
        training: Corpus,
        source_text: Sequence[StrPath],
        source_limit: int | None,
        source_lang: str | None,
        excluded: Sequence[StrPath],
    ) -> Selection:
        """Select the teacher's input, and report the counts and the expected time.

        Args:
            training: The source side of the model's corpus.
            source_text: The monolingual text, raw or tokenised.
            source_limit: The maximum number of sentences, or None for the default.
            source_lang: The source language, if the model does not record it.
            excluded: Files of test sentences. Neither they nor the dev set's are selected.

        Returns:
            The sentences.

        Raises:
            ValidationError: The language is unknown, or `source_text` is in another one or has no usable sentence.
        """
        pipeline = self._load_pipeline(training, source_text[0], source_lang)
        validate_source_text(source_text, pipeline.languages[Side.SOURCE], tokenized=True)
        held_out = [self.dev[Side.SOURCE]] if self.dev else []
        for file in excluded:
            held_out += [Corpus.read(file), pipeline.preprocess(read_lines(file), file).tokens]
        limit = distill.SETTINGS.resolve_limit(source_limit, len(training))
        selector = SentenceSelector(training, held_out, pipeline, limit, _SEED, distill.SETTINGS)
        selection = selector.select_from_files(source_text, tokenized=True, progress=self.progress)
        self.progress.note(
            f"selected {selection.counts.selected:,} sentences, and {selection.counts.describe_dropped()}"
        )
        self.progress.note(distill.describe_expected_time(selection.counts.selected, self.workspace.workers.threads))
        return selection

    def _load_pipeline(self, training: Corpus, sample_file: StrPath, source_lang: str | None) -> TextPipeline:
        """Return the model's text pipeline, or infer one from its vocabulary and the start of `sample_file`."""
        config = self.model.config
        if ModelFiles(config).read_pipeline():
            return load_text_pipeline(config, source_lang)
        if not source_lang:
            raise ValidationError(f"{config.name} does not record its languages; give `source_lang` for `source_text`")
        vocabulary = self.model.table.word_counts[Side.SOURCE]
        language = parse_language_code(source_lang)
        pipeline = TextPipeline((language, language), "keep", detect_token_rules(config, vocabulary))
        sample = pipeline.tokenize(list(islice(iter_lines(sample_file), _CASE_SAMPLE_LINES)), sample_file, Side.SOURCE)
        truecase_model = self.workspace.temp_directory / TRUECASE_MODEL_FILE
        write_lines(truecase_model, Truecaser.train(training).format_lines())
        return replace(pipeline, case=detect_model_case(vocabulary, sample), truecase_models=[truecase_model])

    def translate_text(self, corpus: AlignedCorpus, selection: Selection) -> AlignedCorpus:
        """Train and tune the teacher, and translate. The shards of an interrupted call with that teacher are reused.

        Args:
            corpus: The model's word-aligned corpus.
            selection: The sentences to translate.

        Returns:
            The word-aligned synthetic text.
        """
        settings = distill.SETTINGS
        threads = self.workspace.workers.threads
        recipe = replace(SYSTEMS[TEACHER_SYSTEM], context_epochs=self.recipe.context_epochs)
        files = ModelDirectory(self.workspace.temp_directory, recipe).component_files
        job = TrainingJob(
            corpus.source, corpus.target, corpus.alignment, recipe, self.output, self.device, threads, self.progress
        )
        train_components(files, job)
        config = apply_default_weights(add_components(self.model.config, files), files, original=self.model.config)
        config = self.tune_config(config if settings.rescore else remove_rescoring(config), "teacher")

        teacher = Teacher(config, settings.pop_limit, settings.rescore, self.moses, self.device, threads)
        checkpoints = self.output / _CHECKPOINT_DIRECTORY / _compute_checkpoint_key(teacher, selection.tokens)
        workers = CheckpointingWorkers(threads, self.workspace.workers, checkpoints)
        path = self.workspace.temp_directory / "translations"
        teacher.write_translations(selection.tokens, selection.cased, path, workers, self.progress)
        target = Corpus.read(path)
        alignment = distill.align_synthetic_text(
            corpus, selection.tokens, target, DEFAULT_HEURISTIC, _SEED, threads, self.progress
        )
        return AlignedCorpus(selection.tokens, target, alignment)

    def tune_config(self, config: MosesConfig, role: str) -> MosesConfig:
        """Tune a model on the dev set, if there is one.

        Args:
            config: The model with its initial weights.
            role: The model's name in progress messages.

        Returns:
            `config` with the tuned weights, or unchanged without a dev set.
        """
        if not self.dev:
            return config
        source, reference = self.dev
        moses = self.moses if list_unsupported_settings(remove_components(config)) else None
        with self.progress.task(f"tune {role}", DEFAULT_ITERATIONS + 1) as advance:
            decoder = open_decoder(config, moses, filter_text=source)
            tuner = Tuner(decoder, source, reference, DEFAULT_SEARCH, self.workspace.workers.threads)
            tuned = tuner.tune(DEFAULT_OPTIMIZER, DEFAULT_ITERATIONS, _SEED, advance)
        self.progress.note(f"the {role} scores {tuned.bleu:.2f} BLEU on the dev set")
        return config.with_weights(tuned.weights)

    def remove_checkpoints(self) -> None:
        """Delete the teacher's shards, once the model is committed."""
        shutil.rmtree(self.output / _CHECKPOINT_DIRECTORY, ignore_errors=True)


def _compute_checkpoint_key(teacher: Teacher, text: Corpus) -> str:
    """Return a digest of all that determines the translations: the text, the search, the weights and the files."""
    config = teacher.config
    arguments = [{**feature.arguments, "path": None} for feature in config.features]
    digests = [compute_file_digest(file) for file in config.list_files() if file.is_file()]
    key = repr((teacher.pop_limit, teacher.rescore, arguments, config.weights, config.sections, digests))
    return hashlib.sha256(key.encode() + text.to_bytes()).hexdigest()
