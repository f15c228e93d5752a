"""Training a parser or a reranker, with checkpoints from which an interrupted run resumes."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from moses_integration.runtime.io import StrPath, iter_lines
from moses_integration.runtime.validation import validate_choice, validate_range
from moses_integration.text.languages import resolve_language
from parser.common.devices import resolve_device, use_torch_threads
from parser.config import PRESET_FIELDS, PRESETS, RERANKER_PRESET, OptimizerName, Preset, PresetName
from parser.modules.pretrained_embeddings import read_word_vectors
from parser.serialization import dump_network, dump_reranker
from parser.trees.tree import Tree
from treephrase.defaults import MAX_SEED
from treephrase.errors import ValidationError
from treephrase.io.atomic import to_path_list, validate_outputs_are_not_inputs, write_blocks
from treephrase.neural.trainer import EpochResult, Trainer
from treephrase.parsing.training_tasks import ParsingTask, RerankingTask
from treephrase.parsing.treebank_reader import TreebankReader, find_treebank_files
from treephrase.progress import SILENT, Progress, resolve_thread_count


def train_parser(
    treebanks: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    dev: StrPath | Sequence[StrPath],
    lang: str = "en",
    preset: PresetName = "fast",
    reranker: bool = False,
    silver: StrPath | Sequence[StrPath] = (),
    vectors: StrPath | None = None,
    minutes: float | None = None,
    seed: int = 1,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress = SILENT,
    epochs: int | None = None,
    batch_words: int | None = None,
    batch_sentences: int | None = None,
    optimizer: OptimizerName | None = None,
    learning_rate: float | None = None,
    encoder_learning_rate: float | None = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    word_dropout: float | None = None,
    lowercase_rate: float | None = None,
    label_smoothing: float | None = None,
    pos_task: bool | None = None,
    silver_ratio: float | None = None,
    pieces_from: str | None = None,
    decoder: PresetName | None = None,
    affixes: bool | None = None,
    subwords: bool | None = None,
    unknown_bias: bool | None = None,
    min_count: int | None = None,
    max_features: int | None = None,
    embedding_size: int | None = None,
    encoder_size: int | None = None,
    encoder_layers: int | None = None,
    context_size: int | None = None,
    decoder_size: int | None = None,
    output_size: int | None = None,
    encoder: str | None = None,
    fine_tune: bool | None = None,
    beam: int | None = None,
    length_control: bool | None = None,
    dependencies: bool | None = None,
) -> float:
    """Train a parser or a reranker, and store the epoch with the best dev score.

    ``OUTPUT.checkpoint`` is written between epochs, and the same call resumes from it. The parameters from `epochs` on
    override the preset's value unless they are None.

    Args:
        treebanks: Files or directories of gold trees: bracketed, CoNLL-U or CoNLL-X.
        output: The model file to write.
        dev: Files or directories of trees that select the best epoch.
        lang: The language whose tokeniser retokenises the trees. With ``mul``, they keep their tokens.
        preset: The parser's architecture and training settings.
        reranker: Whether to train a language model of trees for reranking, instead of a parser.
        silver: Files or directories of a stronger parser's output. These trees keep their tokens.
        vectors: A GloVe or word2vec text file that initialises the word embeddings.
        minutes: A time budget, into which the learning-rate schedule is compressed.
        seed: The seed of all random choices.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        threads: The number of CPU threads. None keeps torch's setting.
        progress: Receives a message after each epoch.
        epochs: The number of passes over the gold trees.
        batch_words: The maximum number of tokens in a padded batch.
        batch_sentences: The maximum number of sentences in a batch.
        optimizer: The optimiser, which also selects the learning-rate schedule.
        learning_rate: The peak learning rate.
        encoder_learning_rate: The peak learning rate of a fine-tuned `encoder`.
        weight_decay: The optimiser's weight decay.
        dropout: The dropout rate of the network's layers.
        word_dropout: The probability of dropping each feature of a word.
        lowercase_rate: The probability of lowercasing a training sentence.
        label_smoothing: The label smoothing of the cross-entropy loss.
        pos_task: Whether POS tagging is an auxiliary task.
        silver_ratio: The number of `silver` trees sampled per gold tree in each epoch.
        pieces_from: A Hugging Face model whose subword embeddings become word features.
        decoder: The preset whose decoder is used.
        affixes: Whether word shapes, prefixes and suffixes are features.
        subwords: Whether BPE subwords are features.
        unknown_bias: Whether the unknown-word embedding is added to each feature's embedding.
        min_count: The minimum frequency of a feature in the vocabulary.
        max_features: The maximum number of features in the vocabulary.
        embedding_size: The dimension of the feature embeddings. That of `vectors` takes precedence.
        encoder_size: The hidden size of each direction of the BiLSTM.
        encoder_layers: The number of BiLSTM layers.
        context_size: The input size of the ``fast`` decoder's LSTM.
        decoder_size: The hidden size of the decoder's LSTM.
        output_size: The size of the ``fast`` decoder's last hidden layer.
        encoder: The name or directory of a Hugging Face encoder to add below the BiLSTM.
        fine_tune: Whether `encoder` is trained too.
        beam: The beam width that the stored parser uses by default.
        length_control: Whether the stored parser masks invalid brackets by default, instead of repairing them.
        dependencies: Whether bracketed trees encode dependencies. CoNLL input implies it.

    Returns:
        The best dev score: bracket F1, labelled attachment score for dependencies, or perplexity for a `reranker`.

    Raises:
        ValueError: A parameter or an input file is invalid, or the checkpoint belongs to other settings or data.
        MemoryError: The device ran out of memory.
    """
    overrides = {name: value for name, value in locals().items() if name in PRESET_FIELDS and value is not None}
    validate_choice("preset", preset, PRESETS)
    validate_range("seed", seed, 0, MAX_SEED)
    resolve_thread_count(threads)
    if minutes is not None and not minutes > 0:
        raise ValidationError(f"`minutes` must be above 0, got {minutes}")
    if output == "-" or Path(output).is_dir():
        raise ValidationError(f"`output` must be a file, got {output}")
    settings = (RERANKER_PRESET if reranker else PRESETS[preset]).with_overrides(**overrides)
    language = resolve_language(lang)
    treebanks, dev, silver = map(to_path_list, (treebanks, dev, silver))
    torch_device = resolve_device(device)
    validate_outputs_are_not_inputs(
        [*find_treebank_files([*treebanks, *dev, *silver]), vectors], [output, _get_checkpoint_path(output)]
    )

    with progress.task("read treebanks"):
        treebank = TreebankReader(treebanks)
        if treebank.has_dependencies:
            settings = settings.with_overrides(dependencies=True)
        gold_trees = treebank.read_examples(language)
        dev_trees = TreebankReader(dev).read_examples(language)
        silver_trees = TreebankReader(silver).read_examples(None) if silver else []
        words = {form for tree in gold_trees + silver_trees for word in tree.words for form in (word, word.lower())}
        word_vectors = read_word_vectors(iter_lines(vectors), words, str(vectors)) if vectors else {}
        data = ParserTrainingData(gold_trees, silver_trees, dev_trees, language, word_vectors)
        training = ParserTraining(data, settings, Path(output), reranker, seed, minutes, torch_device)
    with use_torch_threads(threads):
        for _ in training.iter_updates(progress):
            pass
    return training.best_score


class ParserTrainingData(NamedTuple):
    """The input of a training run. All trees are cleaned and non-empty.

    Attributes:
        gold: The gold training trees.
        silver: Training trees that a stronger parser produced.
        dev: The trees that select the best epoch.
        language: The language whose tokenisation the trees have.
        vectors: Initial embeddings by word, or an empty mapping.
    """

    gold: list[Tree]
    silver: list[Tree]
    dev: list[Tree]
    language: str
    vectors: Mapping[str, np.ndarray]


class ParserTraining:
    """The training run of one parser or reranker.

    Args:
        data: The trees and word vectors.
        settings: The architecture and training settings.
        output: The model file to write. The checkpoint is ``OUTPUT.checkpoint``.
        reranker: Whether to train a reranker instead of a parser.
        seed: The seed of the initialisation, the dropout and the batches.
        minutes: A time budget, or None.
        device: The device to train on.
    """

    def __init__(
        self,
        data: ParserTrainingData,
        settings: Preset,
        output: Path,
        reranker: bool,
        seed: int,
        minutes: float | None,
        device: torch.device,
    ) -> None:
        gold, silver, dev, language, vectors = data
        torch.manual_seed(seed)
        self._task: ParsingTask | RerankingTask
        if reranker:
            self._task = RerankingTask(gold, silver, dev, settings, device)
        else:
            self._task = ParsingTask(gold, silver, dev, language, settings, vectors, device)
        description = repr([settings, language, seed, minutes, gold, silver, dev, sorted(vectors)])
        fingerprint = hashlib.sha256(description.encode()).hexdigest()
        self._trainer = Trainer(self._task, settings, seed, minutes and 60 * minutes, fingerprint)
        self._metric_name = "perplexity" if reranker else "LAS" if settings.architecture.dependencies else "F1"
        self._output = output

    @property
    def best_score(self) -> float:
        """The dev score of the best epoch so far."""
        return abs(self._trainer.best_score)

    def iter_updates(self, progress: Progress) -> Iterator[None]:
        """Train, resuming from the checkpoint if there is one, and finally write the model file.

        Args:
            progress: Receives a message after each epoch.

        Yields:
            None after each update, so that the caller can interleave several runs.

        Raises:
            ValueError: The checkpoint belongs to other settings or data.
        """
        task = self._task
        checkpoint_path = _get_checkpoint_path(self._output)
        model_name = "parser" if isinstance(task, ParsingTask) else "reranker"
        yield from self._trainer.iter_updates(model_name, self._format_epoch, checkpoint_path, progress)
        content = dump_network(task.export_network()) if isinstance(task, ParsingTask) else dump_reranker(task.model)
        write_blocks(self._output, [content])
        checkpoint_path.unlink(missing_ok=True)

    def _format_epoch(self, epoch: EpochResult) -> str:
        return f"epoch {epoch.number}: loss {epoch.loss:.3f}, dev {self._metric_name} {abs(epoch.dev_score):.2f}"


def _get_checkpoint_path(output: StrPath) -> Path:
    return Path(f"{output}.checkpoint")
