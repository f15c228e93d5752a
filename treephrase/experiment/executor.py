"""The stage cache, and the executor that runs the stages that are not up to date.

Each completed stage leaves a JSON record with its cache key: a hash of its version, its settings and the contents of
its input files. It runs again only if the key or one of its output files has changed.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, override

import msgspec

from moses_integration.runtime.filesystem import compute_file_digest, is_inside, is_safe_relative_path
from moses_integration.runtime.io import StrPath
from treephrase.errors import ValidationError
from treephrase.experiment.layout import is_managed_path, validate_managed_paths
from treephrase.experiment.stage import (
    PipelineStage,
    Stage,
    StageResources,
    StageResults,
    get_stage_group,
    iter_paths,
    qualify_stage_name,
    resolve_stage,
    split_stage_name,
)
from treephrase.io.atomic import write_lines
from treephrase.progress import Progress

_RECORDS_DIRECTORY = "stages"


@dataclass(frozen=True)
class StageRecord:
    """The content of a completed stage's file in ``stages/``.

    Attributes:
        key: The cache key. The user's own input files count only here.
        outputs: The SHA-256 digest of each output file, by its path relative to the stage's directory.
        seconds: The wall time.
        result: The return value of the stage's function, as JSON data.
        inputs: Like `outputs`, for the inputs that other stages wrote. None in records of version 0.1.0.
    """

    key: str
    outputs: dict[str, str]
    seconds: float
    result: Any
    inputs: dict[str, str] | None = None


class StageCache:
    """The stage records of an experiment, including those of its learning curve.

    Args:
        directory: The experiment's directory.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._digests: dict[tuple[Path, int, int, int], str] = {}

    def with_directory(self, directory: Path) -> StageCache:
        """Return a cache for another `directory` that shares this one's memoised file digests."""
        other = StageCache(directory)
        other._digests = self._digests
        return other

    def iter_stage_names(self) -> Iterator[str]:
        """Yield the name of each stage that has a record file."""
        pattern = f"{_RECORDS_DIRECTORY}/*.json"
        for file in [*self.directory.glob(pattern), *self.directory.glob(f"curve/*/{pattern}")]:
            name = file.stem.replace(",", " ")
            stage_directory = file.parents[1]
            if stage_directory != self.directory:
                name = qualify_stage_name(stage_directory.relative_to(self.directory).as_posix(), name)
            # A file name such as "..: prepare.json" would select another directory.
            if self.get_record_path(name) == file:
                yield name

    def get_stage_directory(self, name: str) -> Path:
        """Return the directory that the paths in the record of the stage `name` are relative to."""
        return self.directory / split_stage_name(name)[0]

    def get_record_path(self, name: str) -> Path:
        """Return the path of the record of the stage `name`."""
        _, stage_type, detail = split_stage_name(name)
        return self.get_stage_directory(name) / _RECORDS_DIRECTORY / f"{','.join([stage_type, *detail.split()])}.json"

    def read_record(self, name: str) -> StageRecord | None:
        """Return the record of the stage `name`, or None if it is missing, corrupt or lists a file elsewhere."""
        try:
            record = msgspec.convert(json.loads(self.get_record_path(name).read_bytes()), StageRecord)
        except FileNotFoundError, ValueError, msgspec.ValidationError:
            return None
        return record if all(map(is_safe_relative_path, record.outputs)) else None

    def write_record(self, name: str, record: StageRecord) -> None:
        """Store `record` for the stage `name`, and delete unmodified outputs that only its previous record lists."""
        previous = self.read_record(name)
        stage_directory = self.get_stage_directory(name)
        for stale_path in previous.outputs.keys() - record.outputs.keys() if previous else ():
            if previous and self.has_output(stage_directory / stale_path, previous.outputs[stale_path]):
                (stage_directory / stale_path).unlink()
        write_lines(self.get_record_path(name), [format_json(record)])

    def get_current_record(self, stage: Stage) -> StageRecord | None:
        """Return a stage's record if the stage is up to date.

        Args:
            stage: The stage.

        Returns:
            The record, or None if the stage must run.

        Raises:
            ValidationError: A symbolic link redirects one of the stage's outputs outside the experiment's files.
        """
        validate_managed_paths(self.directory, filter(None, [*iter_paths(stage.outputs), *stage.invalidates]))
        record = self.read_record(stage.name)
        if record is None or not all(path.exists() for path in iter_paths(stage.inputs) if path):
            return None
        is_current = record.key == self._compute_key(stage) and record.outputs == self._compute_managed_digests(
            stage.name, stage.outputs
        )
        return record if is_current else None

    def run_stage(self, stage: Stage, resources: StageResources) -> StageRecord:
        """Run a stage and store its record.

        Args:
            stage: The stage.
            resources: Passed to the stage's function, with a checkpoint directory for this cache key.

        Returns:
            The new record.

        Raises:
            ValidationError: An input file changed while the stage ran.
        """
        key = self._compute_key(stage)
        input_digests = {path: self.compute_digest(path) for path in iter_paths(stage.inputs) if path}
        checkpoint_root = self.get_record_path(stage.name).with_suffix(".shards")
        for path in stage.invalidates:
            path.unlink(missing_ok=True)

        start_time = time.perf_counter()
        result = stage.function(
            stage.settings, stage.inputs, stage.outputs, replace(resources, checkpoint_directory=checkpoint_root / key)
        )
        seconds = round(time.perf_counter() - start_time, 2)

        for path, digest in input_digests.items():
            if self.compute_digest(path) != digest:
                shutil.rmtree(checkpoint_root, ignore_errors=True)
                raise ValidationError(f"{path} changed while it was being read; run the experiment again")
        outputs = self._compute_managed_digests(stage.name, stage.outputs)
        inputs = self._compute_managed_digests(stage.name, stage.inputs)
        record = StageRecord(key, outputs, seconds, json.loads(format_json(result)), inputs)
        self.write_record(stage.name, record)
        shutil.rmtree(checkpoint_root, ignore_errors=True)
        return record

    def compute_digest(self, path: StrPath) -> str:
        """Return the SHA-256 digest of the file `path`, or of the files in it if it is a directory."""
        file = Path(path)
        if file.is_dir():
            return _hash_strings(map(self.compute_digest, sorted(file.iterdir())))
        file_status = file.stat()
        identity = file, file_status.st_ino, file_status.st_mtime_ns, file_status.st_size
        if identity not in self._digests:
            self._digests[identity] = compute_file_digest(file)
        return self._digests[identity]

    def has_output(self, path: Path, digest: str) -> bool:
        """Return whether `path` is a file that the experiment manages, and has the recorded `digest`."""
        is_managed_file = path.is_file() and is_inside(path, self.directory) and is_managed_path(self.directory, path)
        return is_managed_file and self.compute_digest(path) == digest

    def _compute_key(self, stage: Stage) -> str:
        """Return the cache key. Users' experiments store it, so a change of format would rerun all their stages."""
        digests = [path and self.compute_digest(path) for path in iter_paths(stage.inputs)]
        return _hash_strings(
            [json.dumps([stage.version, stage.settings, digests], sort_keys=True, default=_to_key_value)]
        )

    def _compute_managed_digests(self, name: str, files: object) -> dict[str, str]:
        """Return the digests, by relative path, of those `files` of the stage `name` that the experiment manages."""
        stage_directory = self.get_stage_directory(name)
        managed_paths = (
            path
            for path in iter_paths(files)
            if path and path.is_relative_to(stage_directory) and is_managed_path(stage_directory, path)
        )
        return {
            path.relative_to(stage_directory).as_posix(): self.compute_digest(path)
            for path in managed_paths
            if path.is_file()
        }


def format_json(data: object) -> str:
    """Serialise `data`, which may contain dataclasses and paths, as indented JSON."""
    return json.dumps(data, indent=2, default=_to_json_value)


def _to_json_value(value: Any) -> Any:
    return vars(value) if is_dataclass(value) else os.fspath(value)


def _to_key_value(value: Any) -> Any:
    return value.to_cache_key() if hasattr(value, "to_cache_key") else _to_json_value(value)


def _hash_strings(texts: Iterable[str]) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()


@dataclass(frozen=True)
class StageExecutor:
    """Runs stages in order, skips those that are up to date, and collects their results.

    Attributes:
        cache: The stage cache.
        results: The result of each completed stage, whether it ran or was cached.
        seconds: The wall time of each completed stage when it last ran, by name.
        executed: The names of the stages that were not cached.
    """

    cache: StageCache
    results: StageResults = field(default_factory=StageResults)
    seconds: dict[str, float] = field(default_factory=dict)
    executed: set[str] = field(default_factory=set)

    def run_stages(self, pipeline: Iterable[PipelineStage], resources: StageResources) -> None:
        """Bring stages up to date.

        Args:
            pipeline: The stages in dependency order. Those that this executor has completed already are skipped.
            resources: Passed to each stage's function.
        """
        pending = [item for item in pipeline if item.name not in self.seconds]
        for _, group in groupby(pending, get_stage_group):
            stages = [stage for item in group if (stage := resolve_stage(item, self.results))]
            update_stage = partial(self._update_stage, resources)
            if all(stage.concurrent for stage in stages):
                records = resources.workspace.workers.map_concurrently(update_stage, stages)
            else:
                records = list(map(update_stage, stages))
            for stage, record in zip(stages, records, strict=True):
                self.mark_completed(stage.name, record)
            resources.clear_reused()

    def mark_completed(self, name: str, record: StageRecord) -> None:
        """Take the result and the wall time of the stage `name` from its `record`."""
        self.results.values[name] = record.result
        self.seconds[name] = record.seconds

    def _update_stage(self, resources: StageResources, stage: Stage) -> StageRecord:
        if record := self.cache.get_current_record(stage):
            resources.progress.note(f"{stage.name}: up to date")
            return record
        self.executed.add(stage.name)
        return self.cache.run_stage(
            stage, replace(resources, progress=_PrefixedProgress(resources.progress, stage.name))
        )


class _PrefixedProgress(Progress):
    """Prefixes a stage's tasks with its point of the learning curve and its system or side."""

    def __init__(self, progress: Progress, stage_name: str) -> None:
        self._progress = progress
        self._subdirectory, _, self._detail = split_stage_name(stage_name)

    @override
    def task(self, name: str, total: int | None = None) -> Any:
        return self._progress.task(": ".join(filter(None, [self._subdirectory, self._detail, name])), total)

    @override
    def note(self, message: str) -> None:
        self._progress.note(": ".join(filter(None, [self._subdirectory, message])))
