"""The description of a pipeline stage: a name, a version, settings, input and output files, and a function."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from moses_integration.runtime.executor import Workers, Workspace
from treephrase.io.temp_directory import CheckpointingWorkers
from treephrase.progress import Progress


@dataclass(frozen=True)
class StageResources:
    """What a stage's function may use besides its settings and files. None of it changes a result.

    Attributes:
        workspace: The temporary directory, the memory limit and the workers, which may be a cluster's.
        threads: The number of local threads.
        device: The device for neural networks.
        progress: Receives tasks and notes.
        checkpoint_directory: Holds what an interrupted attempt with the same cache key has written there.
    """

    workspace: Workspace
    threads: int
    device: str
    progress: Progress
    checkpoint_directory: Path = Path()
    _loaded: dict[tuple, Any] = field(default_factory=dict)
    _reusable: list[Any] = field(default_factory=list)

    @property
    def resuming_workers(self) -> Workers:
        """Workers for a single `map` call, which skips the jobs that an interrupted attempt has completed."""
        return CheckpointingWorkers(self.workspace.workers.threads, self.workspace.workers, self.checkpoint_directory)

    def load_once[Value](self, files: tuple, read: Callable[[], Value]) -> Value:
        """Return the result of `read`, memoised by `files` for the run, so that stages with equal inputs share it."""
        if files not in self._loaded:
            self._loaded[files] = read()
        return self._loaded[files]

    def reuse_equal[Value](self, value: Value) -> Value:
        """Return the stored object, with its loaded state, if it equals `value`; else store and return `value`."""
        shared = next((previous for previous in self._reusable if previous == value), value)
        self._reusable[:] = [shared]
        return shared

    def clear_reused(self) -> None:
        """Release the object that `reuse_equal` stores."""
        self._reusable.clear()


@dataclass(frozen=True)
class Stage[Settings, Inputs, Outputs]:
    """A cacheable step of an experiment.

    `function` runs unless the outputs exist, and were written by this version from equal settings and inputs.

    Attributes:
        name: ``TYPE`` or ``TYPE DETAIL``. A stage must not depend on an adjacent stage of the same type.
        version: Increment it when a code change changes the outputs or the result.
        settings: JSON data, named tuples or dataclasses. A dataclass enters the cache key as the result of its method
            ``to_cache_key`` if it has one, and otherwise with the names and values of its fields.
        inputs: A path or None, or nested tuples and lists of those. The files enter the cache key by content.
        outputs: A path, or nested tuples and lists of paths.
        function: Takes `settings`, `inputs`, `outputs` and the resources. Returns the stage's result, as JSON data or a
            record of such data.
        preflight: Marks a short stage that may reject the user's files. All such stages run in a scratch directory
            before the experiment's directory changes, and in a dry run too.
        concurrent: Whether a cluster may run the stage concurrently with adjacent stages of the same type.
        invalidates: Files that are deleted before `function` runs, since they would not match the new outputs.
    """

    name: str
    version: int
    settings: Settings
    inputs: Inputs
    outputs: Outputs
    function: Callable[[Settings, Inputs, Outputs, StageResources], object]
    preflight: bool = False
    concurrent: bool = False
    invalidates: Sequence[Path] = ()


class MissingResultError(LookupError):
    """A stage's result was requested before the stage ran, as happens in a dry run."""


@dataclass(frozen=True)
class StageResults:
    """The results of the completed stages.

    Attributes:
        values: Each stage's result as JSON data, by its qualified name.
        prefix: Prepended to the names that `get_result` looks up.
    """

    values: dict[str, Any] = field(default_factory=dict)
    prefix: str = ""

    def get_result[Value](self, name: str, result_type: type[Value]) -> Value:
        """Return a stage's result.

        Args:
            name: The stage's name, without `prefix`.
            result_type: The type to convert the JSON data to.

        Raises:
            MissingResultError: The stage is not completed.
        """
        if self.prefix + name not in self.values:
            raise MissingResultError(self.prefix + name)
        return msgspec.convert(self.values[self.prefix + name], result_type)

    def with_subdirectory(self, subdirectory: str) -> StageResults:
        """Return a view of the results for the point of the learning curve in `subdirectory`."""
        return StageResults(self.values, qualify_stage_name(subdirectory, ""))


@dataclass(frozen=True)
class DeferredStage:
    """A stage whose definition depends on earlier results, as a translation depends on the tuned weights.

    Attributes:
        name: The name of the stage that `build` returns.
        build: Builds the stage from the earlier results, or returns None if they show that it is not needed.
        preflight: See `Stage`.
    """

    name: str
    build: Callable[[StageResults], Stage | None]
    preflight: bool = False


PipelineStage = Stage | DeferredStage


def resolve_stage(stage: PipelineStage, results: StageResults) -> Stage | None:
    """Return `stage`, built from the earlier `results` if it is deferred, or None if it is not needed."""
    return stage.build(results) if isinstance(stage, DeferredStage) else stage


def qualify_stage_name(subdirectory: str, name: str) -> str:
    """Return the full name of the stage `name` of the learning curve's point in `subdirectory`."""
    return f"{subdirectory}: {name}"


def split_stage_name(name: str) -> tuple[str, str, str]:
    """Split a stage's `name` into its subdirectory, type and detail. The first and the last may be empty.

    >>> split_stage_name("curve/5000: tune tree run-1")
    ('curve/5000', 'tune', 'tree run-1')
    """
    subdirectory, _, local_name = name.rpartition(": ")
    stage_type, _, detail = local_name.partition(" ")
    return subdirectory, stage_type, detail


def get_stage_group(stage: PipelineStage) -> tuple[str, str]:
    """Return the subdirectory and type of `stage`. Adjacent stages that agree in both are independent."""
    return split_stage_name(stage.name)[:2]


def iter_paths(files: Any) -> Iterator[Path | None]:
    """Flatten `files`, the inputs or outputs of a stage, in order. An absent file is yielded as None."""
    if files is None:
        yield None
    elif isinstance(files, str | os.PathLike):
        yield Path(files)
    else:
        for member in files:
            yield from iter_paths(member)
