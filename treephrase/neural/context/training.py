"""Resumable training of a context model.

The loss is the sum of the heads' negative log-likelihoods of the target sentences and their affiliations. Tensor shapes
use the symbols of `treephrase.neural.context.network`.
"""

import hashlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.text.corpus import Corpus
from parser.common.devices import resolve_device, use_torch_threads
from parser.config import Preset
from treephrase.neural.context.dictionary import NULL_WORD_ID, TranslationDictionary
from treephrase.neural.context.examples import ContextBatch, TrainingExamples, build_batch
from treephrase.neural.context.model import ContextModel
from treephrase.neural.context.network import (
    MAX_FERTILITY,
    NO_DROPOUT,
    CandidateWords,
    ContextNetwork,
    JointHead,
    SentenceDropout,
)
from treephrase.neural.context.oov_substitution import learn_oov_substitution
from treephrase.neural.context.settings import ContextTrainingSettings
from treephrase.neural.context.word_features import WordFeatureVocabulary
from treephrase.neural.trainer import EpochResult, Trainer
from treephrase.progress import SILENT, Progress

_MAX_HELD_OUT_PAIRS = 300
_HELD_OUT_FRACTION = 0.03
_MIN_BATCHES_PER_EPOCH = 60  # a small corpus gets smaller batches
_MAX_BATCHES_PER_EPOCH = 16_000  # a large corpus gets larger batches
_MICRO_BATCH_COUNT = 2


class ContextTask:
    """The `TrainingTask` of a context model. It holds out a few sentence pairs to select the best epoch.

    Args:
        examples: The training corpus.
        settings: The hyperparameters.
        device: The device to train on.

    Attributes:
        model: The network that is trained.
        context_model: That network with its vocabularies.
    """

    def __init__(self, examples: TrainingExamples, settings: ContextTrainingSettings, device: torch.device) -> None:
        architecture = settings.architecture
        source = examples.source
        target = examples.target
        source_features, target_features = (
            WordFeatureVocabulary.from_word_counts(
                {"": len(text), **text.count_words()}, architecture.min_count, architecture.max_features
            )
            for text in (source, target)
        )
        dictionary = TranslationDictionary.from_corpus(source, target, examples.affiliations)
        torch.manual_seed(settings.seed)
        self.model = ContextNetwork(architecture, len(source_features), len(target_features)).to(device)
        self.context_model = ContextModel(architecture, dictionary, source_features, target_features, self.model)

        self._examples = examples
        self._device = device
        self._dropout_rate = settings.dropout
        self._source_feature_ids = torch.from_numpy(source_features.encode(source.words)).to(device)
        self._target_feature_ids = torch.from_numpy(target_features.encode(target.words)).to(device)
        self._base_probabilities = torch.from_numpy(dictionary.base_probabilities).to(device)
        token_count = len(target.ids)
        self._batch_tokens = int(
            np.clip(
                settings.batch_words, token_count // _MAX_BATCHES_PER_EPOCH, token_count // _MIN_BATCHES_PER_EPOCH + 1
            )
        )

        rng = np.random.default_rng(0)
        indices = rng.permutation(len(source))
        held_out_count = min(int(_HELD_OUT_FRACTION * len(indices)), _MAX_HELD_OUT_PAIRS)
        self._training_indices = indices[held_out_count:]
        # A corpus that is too small to hold out a pair is evaluated on its training pairs.
        self._held_out_batches = examples.build_batches(
            indices[: held_out_count or len(indices)], self._batch_tokens, rng
        )

    def build_batches(self, rng: np.random.Generator) -> list[list[int]]:
        """Return one epoch's batches of sentence pair indices, shuffled with `rng`."""
        return self._examples.build_batches(self._training_indices, self._batch_tokens, rng)

    def compute_loss(self, batch: list[int], rng: np.random.Generator) -> Tensor:
        """Compute the training loss.

        Args:
            batch: The indices of the sentence pairs.
            rng: Draws the dropout masks.

        Returns:
            The heads' total loss divided by the nominal batch size, so that a token has the same weight in any batch.
        """
        losses = self._compute_head_losses(batch, SentenceDropout(self._dropout_rate, rng))
        return torch.stack(list(losses.values())).sum() / self._batch_tokens

    def compute_dev_score(self) -> float:
        """Return the negated sum of `compute_held_out_losses`."""
        return -sum(self.compute_held_out_losses().values())

    @torch.no_grad()
    def compute_held_out_losses(self) -> dict[str, float]:
        """Return each head's cross-entropy on the held-out pairs, in nats per target token."""
        totals: Counter[str] = Counter()
        for batch in self._held_out_batches:
            totals.update({name: loss.item() for name, loss in self._compute_head_losses(batch).items()})
        token_count = self._examples.target.lengths[np.concatenate(self._held_out_batches)].sum()
        return {name: total / float(token_count) for name, total in totals.items()}

    def _compute_head_losses(self, indices: list[int], dropout: SentenceDropout = NO_DROPOUT) -> dict[str, Tensor]:
        """Return each head's summed negative log-likelihood of the sentence pairs `indices`."""
        network = self.model
        batch = build_batch(self._examples, np.array(indices), self.context_model, self._device)
        states = network.encode(self._source_feature_ids[batch.source_ids], dropout)
        vocabulary = network.target_embedding(self._target_feature_ids[batch.vocabulary])
        embeddings = vocabulary.index_select(0, batch.candidates.flatten()).unflatten(0, batch.candidates.shape)
        base_probabilities = self._base_probabilities[batch.vocabulary][batch.candidates]
        candidates = CandidateWords.from_counts(
            embeddings, base_probabilities, batch.pair_counts, batch.translation_counts
        )

        previous_rows = batch.candidates.gather(1, functional.pad(batch.target_columns, (1, 0), value=NULL_WORD_ID))
        previous_embeddings = vocabulary.index_select(0, previous_rows.flatten()).unflatten(0, previous_rows.shape)
        jumps = _build_jumps(batch, last_position=states.shape[1] - 1)
        history = network.joint.encode_history(states, previous_embeddings, jumps.start_positions, dropout)
        return {
            **_compute_source_losses(network, states, candidates, batch, jumps),
            **_compute_joint_losses(network.joint, states, candidates, history, batch, jumps),
        }


class _Jumps(NamedTuple):
    """The jumps from the sentence start through all affiliations to the sentence end. Each tensor is [B, T + 1]."""

    start_positions: Tensor
    end_positions: Tensor
    mask: Tensor  # False for padding


def _build_jumps(batch: ContextBatch, last_position: int) -> _Jumps:
    steps = torch.arange(batch.affiliations.shape[1] + 1, device=batch.affiliations.device)
    end_positions = functional.pad(batch.affiliations, (0, 1)).masked_fill(
        steps == batch.target_lengths[:, None], last_position
    )
    return _Jumps(functional.pad(batch.affiliations, (1, 0)), end_positions, steps <= batch.target_lengths[:, None])


def _compute_source_losses(
    network: ContextNetwork, states: Tensor, candidates: CandidateWords, batch: ContextBatch, jumps: _Jumps
) -> dict[str, Tensor]:
    """Return the losses of the three heads that condition only on the source."""
    is_token = batch.affiliations > 0
    fertilities = torch.zeros_like(batch.source_ids).scatter_add(1, batch.affiliations, is_token.long())[:, 1:-1]
    lexical_scores = network.lexical(states, candidates).log_softmax(dim=-1)
    word_scores = _gather_cells(lexical_scores, batch.affiliations, batch.target_columns)
    deletion_scores = lexical_scores[:, 1:-1, NULL_WORD_ID]
    fertility_scores = network.fertility(states[:, 1:-1]).float().log_softmax(dim=-1)
    jump_scores = _gather_cells(network.score_jumps(states), jumps.start_positions, jumps.end_positions)
    return {
        "lexical": -(word_scores * is_token).sum() - (deletion_scores * (fertilities == 0)).sum(),
        "fertility": -_gather_columns(fertility_scores, fertilities.clamp(max=MAX_FERTILITY)).sum(),
        "order": -(jump_scores * jumps.mask).sum(),
    }


def _compute_joint_losses(
    head: JointHead, states: Tensor, candidates: CandidateWords, history: Tensor, batch: ContextBatch, jumps: _Jumps
) -> dict[str, Tensor]:
    """Return the joint head's losses. `history` [B, T + 1, H] is its state at the start and after each token."""
    is_covered = (jumps.start_positions[..., None] == torch.arange(states.shape[1], device=states.device)).cumsum(
        dim=1
    ) > 0
    jump_scores = _gather_columns(head.pointer(history, states, jumps.start_positions, is_covered), jumps.end_positions)
    logits = head.words(
        head.compute_word_states(history[:, :-1], states, batch.affiliations),
        candidates.select_positions(batch.affiliations),
    )
    word_scores = _gather_columns(logits.log_softmax(dim=-1), batch.target_columns)
    return {
        "joint words": -(word_scores * (batch.affiliations > 0)).sum(),
        "joint jumps": -(jump_scores * jumps.mask).sum(),
    }


def _gather_columns(values: Tensor, columns: Tensor) -> Tensor:
    """Return ``values[b, t, columns[b, t]]`` for all b and t."""
    return values.gather(2, columns[..., None])[..., 0]


def _gather_cells(matrices: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return ``matrices[b, rows[b, t], columns[b, t]]`` for all b and t."""
    return matrices.flatten(1).gather(1, rows * matrices.shape[2] + columns)


def train_context_model(
    source: Corpus,
    target: Corpus,
    alignment: WordAlignment,
    settings: ContextTrainingSettings,
    *,
    checkpoint_directory: Path | None = None,
    device: str = "auto",
    threads: int = 1,
    progress: Progress = SILENT,
) -> bytes:
    """Train a context model on a word-aligned corpus.

    Args:
        source: The source side of the corpus.
        target: The target side.
        alignment: Their word alignment.
        settings: The hyperparameters.
        checkpoint_directory: Where to write a checkpoint after each epoch. A call with the same corpus and settings
            resumes from it. It is deleted when training ends.
        device: The torch device to train on, or ``auto``.
        threads: The maximum number of CPU threads, of which at most two are used.
        progress: Receives the held-out loss of each epoch.

    Returns:
        The content of the model file.

    Raises:
        ValueError: `device` is not available, the corpus has no usable sentence pair, or the checkpoint is corrupt.
        MemoryError: The device ran out of memory.
    """
    examples = TrainingExamples.from_corpus(source, target, alignment)
    epochs = settings.get_epoch_count(len(examples.target.ids))
    fingerprint = _compute_fingerprint(examples, settings)
    checkpoint_path = checkpoint_directory and checkpoint_directory / f"context-{fingerprint[:16]}.checkpoint"
    preset = Preset(
        epochs=epochs,
        optimizer=settings.optimizer,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
    )
    task = ContextTask(examples, settings, resolve_device(device))
    trainer = Trainer(task, preset, settings.seed, None, fingerprint, _MICRO_BATCH_COUNT)
    # More threads would parallelize single operations, which gains little and changes the rounding.
    thread_count = min(threads, _MICRO_BATCH_COUNT)
    with use_torch_threads(thread_count):
        for _ in trainer.iter_updates("context model", _format_epoch, checkpoint_path, progress):
            pass
    if checkpoint_path:
        checkpoint_path.unlink(missing_ok=True)
    return replace(task.context_model, oov_substitution=learn_oov_substitution(source)).to_bytes()


def _format_epoch(epoch: EpochResult) -> str:
    return f"context model, epoch {epoch.number}: held-out loss {-epoch.dev_score:.3f}"


def _compute_fingerprint(examples: TrainingExamples, settings: ContextTrainingSettings) -> str:
    """Return a digest of everything that determines the trained weights."""
    # The fingerprints in existing checkpoints hash both class names without their prefix.
    digest = hashlib.sha256(repr(settings).replace("Context", "").encode())
    for text in (examples.source, examples.target):
        digest.update(text.to_bytes())
    digest.update(examples.affiliations.tobytes())
    return digest.hexdigest()
