"""Preflight validation: the stages that may reject the user's files run first, in a scratch directory.

Invalid input therefore leaves the experiment's directory unchanged.
"""

import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from treephrase.experiment.executor import StageCache, StageExecutor, StageRecord
from treephrase.experiment.pipeline import build_pipeline
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import PipelineStage, StageResources, resolve_stage
from treephrase.io.output_directory import StagingDirectory


@dataclass(frozen=True)
class PreflightResult:
    """The preflight stages that had to run, before their outputs are committed.

    Attributes:
        cache: The stage cache of the experiment's directory, where the outputs belong.
        scratch_directory: The directory that holds the outputs.
        records: The record of each stage that ran, by name.
    """

    cache: StageCache
    scratch_directory: Path
    records: dict[str, StageRecord] = field(default_factory=dict)

    @property
    def changes_files(self) -> bool:
        """Whether `commit` would add or change an output file."""
        outputs = (output for record in self.records.values() for output in record.outputs.items())
        return not all(self.cache.has_output(self.cache.directory / path, digest) for path, digest in outputs)

    def commit(self, staging: StagingDirectory) -> None:
        """Move the outputs into the experiment's directory, and then store their stages' records.

        Args:
            staging: The experiment's staging directory, on the same file system as `scratch_directory`.
        """
        for path in {path for record in self.records.values() for path in record.outputs}:
            (staging.path / path).parent.mkdir(parents=True, exist_ok=True)
            (self.scratch_directory / path).rename(staging.path / path)
        staging.commit()
        for name, record in self.records.items():
            self.cache.write_record(name, record)


def run_preflight(resolved: ResolvedExperiment, executor: StageExecutor, resources: StageResources) -> PreflightResult:
    """Complete all preflight stages without writing to the experiment's directory.

    Args:
        resolved: The resolved experiment.
        executor: Receives the stages' results.
        resources: The resources, whose workspace provides the scratch directory.

    Returns:
        The stages that were not up to date, for the caller to commit.

    Raises:
        ValidationError: A stage rejects an input file.
    """
    scratch_directory = resources.workspace.temp_directory / "preflight"
    for item in _list_preflight_stages(resolved):
        stage = resolve_stage(item, executor.results)
        record = stage and executor.cache.get_current_record(stage)
        if not record:
            break
        resources.progress.note(f"{item.name}: up to date")
        executor.mark_completed(item.name, record)
    else:
        return PreflightResult(executor.cache, scratch_directory)

    scratch_executor = replace(executor, cache=executor.cache.with_directory(scratch_directory), executed=set())
    stages = _list_preflight_stages(replace(resolved, directory=scratch_directory))
    for item in stages:
        _copy_stage(item.name, executor.cache, scratch_executor.cache)
    try:
        scratch_executor.run_stages(stages, resources)
    except ValueError as error:  # the scratch directory is deleted before the user reads the message
        error.args = (str(error).replace(f"{scratch_directory}{os.sep}", ""),)
        raise
    records = {
        item.name: scratch_executor.cache.read_record(item.name)
        for item in stages
        if item.name in scratch_executor.executed
    }
    return PreflightResult(
        executor.cache, scratch_directory, {name: record for name, record in records.items() if record}
    )


def _list_preflight_stages(resolved: ResolvedExperiment) -> list[PipelineStage]:
    return [stage for stage in build_pipeline(resolved) if stage.preflight]


def _copy_stage(name: str, source: StageCache, target: StageCache) -> None:
    """Copy a stage's record and outputs, so that it need not run if it is still up to date."""
    record = source.read_record(name)
    if record is None or not all(
        source.has_output(source.directory / path, digest) for path, digest in record.outputs.items()
    ):
        return
    for path in record.outputs:
        (target.directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source.directory / path, target.directory / path)
    target.write_record(name, record)
