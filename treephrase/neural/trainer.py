"""The training loop of all networks: epochs, learning-rate schedule, mixed precision, time limit and checkpoints.

A `TrainingTask` supplies the model, the batches and the loss, and a `Trainer` optimizes it.

On a GPU, an update is thousands of small kernels, which take longer to launch than to run. The update of a
`CudaGraphTask` is therefore captured as a CUDA graph, once for each batch shape.
"""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import reduce
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from parser.common.devices import enable_autocast, enable_tf32, use_torch_threads
from parser.config import Preset
from parser.serialization import dump_tensors, open_tensors
from treephrase.errors import ValidationError
from treephrase.io.atomic import write_blocks
from treephrase.neural.soap import Soap
from treephrase.progress import SILENT, Progress

_WARMUP_FRACTION = 0.04
_ADAM_BETAS = (0.9, 0.98)
_SOAP_RATE_FACTOR = 2.0  # the learning rate of SOAP's matrices, relative to that of the other weights
_SGD_TOTAL_DECAY = 0.9**50
_SGD_DECAY_START_BY_EPOCHS = 0.5  # as a fraction of the epochs
_SGD_DECAY_START_BY_TIME = 0.7  # as a fraction of the time limit; later, since a shortened run is still learning fast


class TrainingTask(Protocol):
    """A model with its training data, loss function and dev metric."""

    @property
    def model(self) -> nn.Module:
        """The network. Its parameters that require gradients are trained."""

    def build_batches(self, rng: np.random.Generator, /) -> list[list[int]]:
        """Return one epoch's batches of example indices, shuffled with `rng`."""

    def compute_loss(self, batch: list[int], rng: np.random.Generator, /) -> Tensor:
        """Return the scalar training loss of the examples whose indices are `batch`, drawing any noise from `rng`."""

    def compute_dev_score(self) -> float:
        """Return the metric that selects the best epoch. Higher is better."""


@runtime_checkable
class CudaGraphTask(Protocol):
    """A task that splits `TrainingTask.compute_loss` into batch preparation and a part that a CUDA graph can run."""

    @property
    def supports_cuda_graph(self) -> bool:
        """Whether `compute_loss_from_tensors` can be captured for this task's model."""

    def build_tensors(self, batch: list[int], rng: np.random.Generator, /) -> list[Tensor]:
        """Return all inputs of the loss of `batch`, padded to one of few shapes, drawing any noise from `rng`."""

    def compute_loss_from_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the scalar training loss of the `tensors` that `build_tensors` returned."""


class EpochResult(NamedTuple):
    """The result of one epoch.

    Attributes:
        number: The epoch, counting from 1.
        loss: The mean training loss of its updates.
        dev_score: The result of `TrainingTask.compute_dev_score` after it.
    """

    number: int
    loss: float
    dev_score: float


class _BatchGradients(NamedTuple):
    """The loss of one micro-batch and each weight's gradient, which is None if the loss does not use the weight."""

    loss: Tensor
    by_weight: tuple[Tensor | None, ...]


class _CapturedGraph(NamedTuple):
    """A CUDA graph that reads the memory of `arguments` and writes that of `result`."""

    graph: torch.cuda.CUDAGraph
    arguments: list[Tensor]
    result: Tensor


class CudaGraphRunner:
    """Wraps a function of tensors, and runs it as one CUDA graph for each combination of argument shapes.

    Args:
        function: The function to capture. It must not synchronize with the device or read a changing Python value.
        device: The CUDA device of its arguments.
    """

    def __init__(self, function: Callable[[Sequence[Tensor]], Tensor], device: torch.device) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()  # shared, since the graphs never run concurrently
        self._graphs: dict[tuple[torch.Size, ...], _CapturedGraph] = {}
        self._is_warmed_up = False

    def __call__(self, arguments: Sequence[Tensor]) -> Tensor:
        """Return the function's result for `arguments`, after capturing a graph if their shapes are new."""
        if not self._is_warmed_up:  # the first call initializes libraries and optimizers, which a graph must not repeat
            self._is_warmed_up = True
            with self._use_side_stream():
                return self._function(arguments)
        shapes = tuple(argument.shape for argument in arguments)
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture_graph(arguments)
        captured = self._graphs[shapes]
        for static_argument, argument in zip(captured.arguments, arguments, strict=True):
            static_argument.copy_(argument)
        captured.graph.replay()
        return captured.result.clone()

    def _capture_graph(self, arguments: Sequence[Tensor]) -> _CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        static_arguments = [argument.clone() for argument in arguments]
        with self._use_side_stream(), _disable_garbage_collection():
            graph.capture_begin(self._memory_pool)  # unlike `torch.cuda.graph`, this does not block other streams
            try:
                result = self._function(static_arguments)
            finally:
                graph.capture_end()
        return _CapturedGraph(graph, static_arguments, result)

    @contextmanager
    def _use_side_stream(self) -> Iterator[None]:
        """Switch to this runner's stream, since the default stream cannot be captured."""
        caller_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller_stream)
        with torch.cuda.stream(self._stream):
            yield
        caller_stream.wait_stream(self._stream)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Suspend the garbage collector, since freeing the graphs of an earlier training would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _build_optimizer(weights: Mapping[str, Tensor], preset: Preset, capturable: bool) -> torch.optim.Optimizer:
    """Create the optimizer of `preset`. Each parameter group has its maximum learning rate under the key ``peak``."""
    default_group: dict[str, Any] = {"params": [], "peak": preset.learning_rate}
    soap_group: dict[str, Any] = {
        "params": [],
        "peak": _SOAP_RATE_FACTOR * default_group["peak"],
        "rotated": True,
        "fused": False,
    }
    pretrained_group: dict[str, Any] = {"params": [], "peak": preset.encoder_learning_rate}
    for name, weight in weights.items():
        is_rotated = preset.optimizer == "soap" and weight.ndim == 2 and "embedding" not in name
        group = pretrained_group if ".pretrained." in name else soap_group if is_rotated else default_group
        group["params"].append(weight)
    groups = [group for group in (default_group, soap_group, pretrained_group) if group["params"]]
    if capturable:  # a CUDA graph would freeze the first value of a Python float
        for group in groups:
            group["lr"] = torch.zeros((), device=group["params"][0].device)
    if preset.optimizer == "sgd":
        return torch.optim.SGD(groups, weight_decay=preset.weight_decay, fused=True)
    optimizer_class = Soap if preset.optimizer == "soap" else torch.optim.AdamW
    return optimizer_class(
        groups, betas=_ADAM_BETAS, weight_decay=preset.weight_decay, fused=True, capturable=capturable
    )


class Trainer:
    """Trains the model of a task, and keeps the weights of the epoch with the best dev score.

    Args:
        task: The model and its data.
        preset: The number of epochs, the optimizer, its learning rates and its weight decay.
        seed: The random seed of batch order and dropout.
        time_limit_seconds: If given, the learning-rate schedule is compressed so that training ends within this time,
            which includes the runs that a checkpoint resumes.
        fingerprint: A digest of the settings and data. A checkpoint with another fingerprint is rejected.
        micro_batch_count: The number of batches whose gradients are computed concurrently and averaged in an update.
            If it exceeds 1, `task` must draw random numbers only from the generator that it is passed.

    Attributes:
        completed_epochs: The number of epochs so far, including those of a resumed checkpoint.
        best_score: The highest dev score so far.
    """

    def __init__(
        self,
        task: TrainingTask,
        preset: Preset,
        seed: int,
        time_limit_seconds: float | None,
        fingerprint: str,
        micro_batch_count: int = 1,
    ) -> None:
        self._micro_batch_count = micro_batch_count
        self._task = task
        self._preset = preset
        self._seed = seed
        self._time_limit_seconds = time_limit_seconds
        self._fingerprint = fingerprint
        self._weights = {name: weight for name, weight in task.model.named_parameters() if weight.requires_grad}
        self._device = next(iter(self._weights.values())).device
        self._best_weights: dict[str, Tensor] = {}
        self.completed_epochs = 0
        self.best_score = -np.inf
        self._elapsed_seconds = 0.0
        self._graph_step = self._build_graph_step() if self._device.type == "cuda" and micro_batch_count == 1 else None
        self._optimizer = _build_optimizer(self._weights, preset, capturable=bool(self._graph_step))

    def iter_updates(
        self,
        model_name: str,
        format_epoch: Callable[[EpochResult], str],
        checkpoint_path: Path | None = None,
        progress: Progress = SILENT,
    ) -> Iterator[None]:
        """Train, resuming from any checkpoint, and leave the model with the weights of its best epoch.

        Args:
            model_name: What progress messages call the model, such as ``parser``.
            format_epoch: Formats the progress message of an epoch.
            checkpoint_path: The checkpoint, which is written after each epoch but the last. The caller deletes it once
                the model is stored.
            progress: Receives the messages and the count of epochs.

        Yields:
            After each update, so that several training runs can be interleaved.

        Raises:
            ValidationError: The checkpoint belongs to other settings or data.
            MemoryError: The device ran out of memory.
        """
        if checkpoint_path and checkpoint_path.exists():
            self._load_checkpoint(checkpoint_path)
            progress.note(f"resuming the {model_name} after epoch {self.completed_epochs}")
        start_time = time.perf_counter() - self._elapsed_seconds
        with progress.task(f"train {model_name}", self._preset.epochs - self.completed_epochs) as advance:
            while self.completed_epochs < self._preset.epochs and (
                not self._best_weights or self._get_time_fraction(start_time) < 1
            ):
                losses = []
                try:
                    for loss in self._train_epoch(start_time):
                        losses.append(loss)
                        yield
                except torch.OutOfMemoryError:
                    raise MemoryError from None
                dev_score = self._evaluate_epoch()
                self.completed_epochs += 1
                self._elapsed_seconds = time.perf_counter() - start_time
                if checkpoint_path and self.completed_epochs < self._preset.epochs:
                    write_blocks(checkpoint_path, [self._dump_checkpoint()])
                mean_loss = torch.stack(losses).mean().item()
                progress.note(format_epoch(EpochResult(self.completed_epochs, mean_loss, dev_score)))
                advance(1)
        self._task.model.load_state_dict(self._best_weights, strict=False)

    def _evaluate_epoch(self) -> float:
        """Return the dev score, and keep a copy of the weights if it is the best so far."""
        self._task.model.eval()
        dev_score = self._task.compute_dev_score()
        if dev_score >= self.best_score or not self._best_weights:
            self.best_score = dev_score
            self._best_weights = {name: weight.detach().clone() for name, weight in self._weights.items()}
        return dev_score

    def _get_time_fraction(self, start_time: float) -> float:
        """Return the fraction of the time limit that has elapsed, or 0 if there is no limit."""
        return (time.perf_counter() - start_time) / self._time_limit_seconds if self._time_limit_seconds else 0.0

    def _train_epoch(self, start_time: float) -> Iterator[Tensor]:
        """Run one epoch, and yield the loss of each update."""
        # Each epoch is seeded separately, so a resumed run draws the same random numbers as an uninterrupted one.
        rng = np.random.default_rng([self._seed, self.completed_epochs])
        torch.manual_seed(int(rng.integers(2**62)))
        self._task.model.train()
        steps = list(batched(self._task.build_batches(rng), self._micro_batch_count, strict=False))
        with self._open_parallel_map() as parallel_map:
            for step, batches in enumerate(steps):
                epoch_fraction = (self.completed_epochs + (step + 0.5) / len(steps)) / self._preset.epochs
                time_fraction = self._get_time_fraction(start_time)
                if time_fraction >= 1 and step:
                    break
                self._set_learning_rates(self._compute_rate_factor(epoch_fraction, min(time_fraction, 1.0)))
                with enable_tf32(self._device):
                    if self._graph_step:
                        loss = self._graph_step(batches[0], rng)
                    else:
                        batch_rngs = rng.spawn(len(batches)) if self._micro_batch_count > 1 else [rng]
                        loss = self._apply_gradients(list(parallel_map(self._run_micro_batch, batches, batch_rngs)))
                yield loss

    def _set_learning_rates(self, rate_factor: float) -> None:
        """Set each parameter group's learning rate to `rate_factor` times its peak."""
        for group in self._optimizer.param_groups:
            if self._graph_step:
                group["lr"].fill_(group["peak"] * rate_factor)
            else:
                group["lr"] = group["peak"] * rate_factor

    def _build_graph_step(self) -> Callable[[list[int], np.random.Generator], Tensor] | None:
        """Return a function that runs a whole update as a CUDA graph, or None if the update cannot be captured.

        SOAP cannot be captured, since its operations differ from step to step.
        """
        task = self._task
        if not isinstance(task, CudaGraphTask) or not task.supports_cuda_graph or self._preset.optimizer == "soap":
            return None
        runner = CudaGraphRunner(
            lambda tensors: self._apply_gradients([self._compute_gradients(task.compute_loss_from_tensors(tensors))]),
            self._device,
        )
        return lambda batch, rng: runner(task.build_tensors(batch, rng))

    @contextmanager
    def _open_parallel_map(self) -> Iterator[Callable[..., Iterator[_BatchGradients]]]:
        """Yield a `map` that divides torch's threads among the micro-batches.

        With small batches, this uses two cores far better than torch's parallelism within an operation.
        """
        threads = torch.get_num_threads()
        if self._device.type != "cpu" or not 1 < self._micro_batch_count <= threads:
            yield map
            return
        with use_torch_threads(threads // self._micro_batch_count), ThreadPoolExecutor(self._micro_batch_count) as pool:
            yield pool.map

    def _run_micro_batch(self, batch: list[int], rng: np.random.Generator) -> _BatchGradients:
        """Run the forward and the backward pass of one micro-batch."""
        with enable_autocast(self._device):
            loss = self._task.compute_loss(batch, rng) / self._micro_batch_count
        return self._compute_gradients(loss)

    def _compute_gradients(self, loss: Tensor) -> _BatchGradients:
        return _BatchGradients(
            loss.detach(), torch.autograd.grad(loss, list(self._weights.values()), allow_unused=True)
        )

    def _apply_gradients(self, micro_batches: list[_BatchGradients]) -> Tensor:
        """Update the weights with the clipped sum of the gradients of `micro_batches`, and return their total loss."""
        for index, weight in enumerate(self._weights.values()):
            gradients = [gradient for batch in micro_batches if (gradient := batch.by_weight[index]) is not None]
            if gradients:  # copied, since two weights can share a gradient tensor, which clipping would scale twice
                weight.grad = reduce(Tensor.add_, gradients[1:], torch.empty_like(weight).copy_(gradients[0]))
        nn.utils.clip_grad_norm_(self._weights.values(), 1.0, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return reduce(torch.add, (batch.loss for batch in micro_batches))

    def _compute_rate_factor(self, epoch_fraction: float, time_fraction: float) -> float:
        """Return the learning rate relative to its peak, given the used fractions of the epochs and the time limit.

        SGD has a constant rate and then an exponential decay. Other optimizers have a linear warm-up and decay.
        """
        if self._preset.optimizer == "sgd":
            epoch_end_fraction = (self.completed_epochs + 1) / self._preset.epochs  # constant within an epoch
            decay_by_epochs = (epoch_end_fraction - _SGD_DECAY_START_BY_EPOCHS) / (1 - _SGD_DECAY_START_BY_EPOCHS)
            decay_by_time = (time_fraction - _SGD_DECAY_START_BY_TIME) / (1 - _SGD_DECAY_START_BY_TIME)
            return _SGD_TOTAL_DECAY ** max(0.0, decay_by_epochs, decay_by_time)
        completed_fraction = max(epoch_fraction, time_fraction)
        return min(completed_fraction / _WARMUP_FRACTION, 1 - completed_fraction)

    def _dump_checkpoint(self) -> bytes:
        """Serialize the current weights (``now/``), the best weights (``best/``) and the optimizer state."""
        tensors = {f"now/{name}": weight.detach() for name, weight in self._weights.items()}
        tensors |= {f"best/{name}": weight for name, weight in self._best_weights.items()}
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in state.items() if value is not None}
        header = {
            "identity": self._fingerprint,
            "epochs": self.completed_epochs,
            "best": self.best_score,
            "seconds": self._elapsed_seconds,
        }
        return dump_tensors("checkpoint", header, tensors)

    def _load_checkpoint(self, path: Path) -> None:
        with open_tensors(path, "checkpoint") as (header, tensors):
            if header["identity"] != self._fingerprint:
                raise ValidationError(f"{path} is a checkpoint for other settings or data; delete it to restart")
            tensors_by_prefix: dict[str, dict[str, Tensor]] = {}
            for key, value in tensors.items():
                prefix, _, name = key.partition("/")
                tensors_by_prefix.setdefault(prefix, {})[name] = value
            self._task.model.load_state_dict(tensors_by_prefix.pop("now"), strict=False)
            self._best_weights = tensors_by_prefix.pop("best")
            state = {int(index): values for index, values in tensors_by_prefix.items()}
            self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})
            self.completed_epochs = header["epochs"]
            self.best_score = header["best"]
            self._elapsed_seconds = header["seconds"]
