"""The `paper` preset must converge with each technique of Suzuki et al. (2018)."""

import random

import pytest
import torch

from parser.common.devices import use_torch_threads
from parser.config import PRESETS
from parser.modules import vocabulary
from parser.trees.tree import Tree
from treephrase.neural.trainer import Trainer
from treephrase.parsing.training_tasks import ParsingTask

TECHNIQUES = ["subwords", "unknown_bias", "pos_task"]
MIN_TRAINED_F1 = 52  # Chance is an F1 of 25, and these training runs reach 70 to 90.


def generate_lexically_labeled_trees(tree_count):
    """Yield two-word trees in which each label depends only on its word."""
    rng = random.Random(0)
    labels = {"".join(rng.choices("abcdefghijklmnopqrst", k=7)): label for label in "ABCD" * 10}
    for _ in range(tree_count):
        words = rng.choices(list(labels), k=2)
        spans = [(labels[word], k, k + 1) for k, word in enumerate(words)]
        yield Tree(words, [labels[word].lower() for word in words], [("ROOT", 0, 2), *spans])


@pytest.fixture(autouse=True)
def limit_bpe_merges(monkeypatch):
    """Keep several subwords per word, as in real text. Otherwise BPE would merge each word of this small vocabulary."""
    monkeypatch.setattr(vocabulary, "_BPE_MERGES", 20)


def build_task(techniques):
    flags = {name: name in techniques for name in TECHNIQUES}
    preset = PRESETS["paper"].with_overrides(epochs=7, embedding_size=100, encoder_size=32, decoder_size=32, **flags)
    trees = list(generate_lexically_labeled_trees(480))
    torch.manual_seed(2)
    return ParsingTask(trees[:-100], [], trees[-100:], "en", preset, {}, torch.device("cpu"))


@use_torch_threads(1)
def train_and_get_f1(task):
    trainer = Trainer(task, task.model.preset, seed=2, time_limit_seconds=None, fingerprint="")
    list(trainer.iter_updates("parser", str))
    return trainer.best_score


@pytest.mark.parametrize("techniques", [TECHNIQUES[:1], TECHNIQUES[:2], TECHNIQUES], ids="+".join)
def test_training_converges_with_each_added_technique(techniques):
    assert train_and_get_f1(build_task(techniques)) > MIN_TRAINED_F1


def test_training_fails_if_unknown_bias_has_random_initialization():
    task = build_task(TECHNIQUES)
    task.model.encoder.embedding.weight.data[task.model.vocabulary.unknown_id].normal_(std=0.4)
    assert train_and_get_f1(task) < MIN_TRAINED_F1
