"""The trainer's learning-rate schedule."""

from types import SimpleNamespace

import numpy as np
import torch

from parser.config import PRESETS
from treephrase.neural import trainer


class UnitGradientTask:
    """Its gradient is always 1, so each update decreases its weight by the learning rate."""

    def __init__(self):
        self.model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
        self.weight_history = []

    def build_batches(self, rng):
        return [[0], [0]]

    def compute_loss(self, batch, rng):
        self.weight_history.append(self.model.weight.item())
        return self.model.weight.sum()

    def compute_dev_score(self):
        return 0.0


def measure_learning_rates(monkeypatch, time_limit_seconds):
    """Return the learning rate of each update, under a mock clock that advances one second per update."""
    task = UnitGradientTask()
    monkeypatch.setattr(trainer, "time", SimpleNamespace(perf_counter=lambda: len(task.weight_history)))
    list(trainer.Trainer(task, PRESETS["paper"], 1, time_limit_seconds, "").iter_updates("model", str))
    return -np.diff([*task.weight_history, task.model.weight.item()])


def test_sgd_schedule_decays_per_epoch_after_epoch_50(monkeypatch):
    expected = np.repeat([0.9 ** max(0, epoch - 50) for epoch in range(1, 101)], 2)
    np.testing.assert_allclose(measure_learning_rates(monkeypatch, None), expected, rtol=1e-4)
    np.testing.assert_allclose(measure_learning_rates(monkeypatch, 1000), expected, rtol=1e-4)


def test_sgd_schedule_completes_decay_within_time_limit(monkeypatch):
    rates = measure_learning_rates(monkeypatch, 20)
    np.testing.assert_allclose(rates[:15], 1, rtol=1e-4)
    assert (np.diff(rates[14:]) < 0).all()
    assert len(rates) == 20
    assert 0.9**50 < rates[-1] < 0.02
