"""Running an experiment from its corpus to its report, and planning such a run."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from moses_integration.runtime.io import StrPath
from treephrase.evaluation.results import JsonResults
from treephrase.experiment.directory import (
    FORMAT_KEY,
    FORMAT_VERSION,
    commit_results,
    lock_experiment,
    migrate_legacy_records,
    remove_outdated_stages,
)
from treephrase.experiment.executor import StageCache, StageExecutor, format_json
from treephrase.experiment.layout import MARKER_NAME, PREVIOUS_RESULTS_DIRECTORY, RESULTS_NAME
from treephrase.experiment.pipeline import build_pipeline
from treephrase.experiment.preflight import run_preflight
from treephrase.experiment.resolve import ResolvedExperiment, RuntimeOptions, resolve_experiment
from treephrase.experiment.results import ExperimentResults, collect_results
from treephrase.experiment.settings import Experiment
from treephrase.experiment.stage import (
    MissingResultError,
    PipelineStage,
    StageResources,
    get_stage_group,
    resolve_stage,
)
from treephrase.experiment.stages.export import build_unrequested_stages, write_configs
from treephrase.io.atomic import join_lines
from treephrase.io.cluster import connect_to_cluster
from treephrase.io.output_directory import StagingDirectory
from treephrase.io.temp_directory import open_workspace
from treephrase.progress import SILENT, Progress, resolve_thread_count
from treephrase.report.page import build_report_files

UP_TO_DATE = "up to date"
TO_RUN = "to run"
TO_CHECK = "to check"


def run(
    experiment: Experiment,
    output: StrPath,
    *,
    device: str = "auto",
    threads: int | None = None,
    memory: str | None = None,
    temp_dir: StrPath | None = None,
    scheduler: str | None = None,
    progress: Progress = SILENT,
) -> JsonResults[ExperimentResults]:
    """Run the stages of an experiment that are not up to date. Of the keywords, only `device` can change a result.

    Args:
        experiment: The corpus, the systems and their settings.
        output: The experiment's directory.
        device: The device for neural networks. It determines the precision of parsing.
        threads: The number of threads; by default, one for each CPU.
        memory: A bound such as ``4G`` on the memory for counting.
        temp_dir: Where counts spill to disk; by default, `output`.
        scheduler: The address of a Dask scheduler.
        progress: Receives tasks and notes.

    Returns:
        The content of results.json.

    Raises:
        ValidationError: A setting or an input file is invalid, or another run is using `output`.
    """
    runtime = RuntimeOptions(device, threads, memory, temp_dir, scheduler)
    resolved = resolve_experiment(experiment, output, runtime, progress)
    with lock_experiment(resolved.directory) as staging, _open_resources(resolved, progress) as resources:
        try:
            return JsonResults(_run_stages(resolved, staging, resources))
        finally:
            if (resolved.directory / PREVIOUS_RESULTS_DIRECTORY).is_dir():
                progress.note(
                    f"the results of the previous run are in {resolved.directory / PREVIOUS_RESULTS_DIRECTORY}"
                )


def _run_stages(
    resolved: ResolvedExperiment, staging: StagingDirectory, resources: StageResources
) -> ExperimentResults:
    """Bring all stages up to date, then commit the results and reports through `staging`."""
    cache = StageCache(resolved.directory)
    progress = resources.progress
    input_digests = {str(file): cache.compute_digest(file) for file in resolved.user_files}
    executor = StageExecutor(cache)
    # The preflight stages write to the experiment's file system, so that their outputs can be renamed into place.
    with open_workspace(resolved.directory, resources.threads) as scratch:
        preflight = run_preflight(resolved, executor, replace(resources, workspace=scratch))
        migrate_legacy_records(cache)
        preflight.commit(staging)
    executor.run_stages(build_pipeline(resolved), resources)
    write_configs(resolved, executor.results, progress)

    results = collect_results(resolved, executor.results, executor.seconds)
    with progress.task("write report"):
        files = dict(build_report_files(results))
    files[MARKER_NAME] = join_lines([format_json(_describe_provenance(resolved.experiment, results, input_digests))])
    files[RESULTS_NAME] = join_lines([format_json(results.to_json())])
    superseded = [
        stage.name
        for stage in build_unrequested_stages(resolved, executor.results)
        if not cache.get_current_record(stage)
    ]
    commit_results(staging, files, partial(remove_outdated_stages, cache, executor.seconds, superseded, progress))
    return results


@contextmanager
def _open_resources(resolved: ResolvedExperiment, progress: Progress) -> Iterator[StageResources]:
    """Create the workspace, and connect to the cluster if there is one."""
    runtime = resolved.runtime
    with ExitStack() as stack:
        workspace = stack.enter_context(
            open_workspace(runtime.temp_dir or resolved.directory, runtime.threads, runtime.memory)
        )
        if runtime.scheduler:
            cluster = stack.enter_context(connect_to_cluster(runtime.scheduler, workspace.temp_directory, progress))
            workspace = replace(workspace, workers=cluster)
        yield StageResources(workspace, resolve_thread_count(runtime.threads), runtime.device, progress)


def _describe_provenance(experiment: Experiment, results: ExperimentResults, digests: dict[str, str]) -> dict[str, Any]:
    """Return the content of experiment.json: what is needed to repeat the run, with the `digests` of its inputs."""
    return {
        FORMAT_KEY: FORMAT_VERSION,
        "settings": experiment.get_options(),
        "tuning_seeds": experiment.tuning_seeds,
        "versions": results.versions,
        "sha256": digests,
    }


def plan(
    experiment: Experiment,
    output: StrPath,
    *,
    device: str = "auto",
    threads: int | None = None,
    memory: str | None = None,
    temp_dir: StrPath | None = None,
    scheduler: str | None = None,
) -> dict[str, str]:
    """Validate an experiment as `run` does before its long stages, and report which stages would run.

    Args:
        experiment: The corpus, the systems and their settings.
        output: The experiment's directory, which is only read.
        device: The device for neural networks. It determines the precision of parsing.
        threads: The number of threads; by default, one for each CPU.
        memory: A bound such as ``4G`` on the memory for counting.
        temp_dir: Where counts spill to disk; by default, `output`.
        scheduler: The address of a Dask scheduler.

    Returns:
        The status of each stage: ``up to date``, ``to run``, or ``to check`` if it has run but an earlier stage must
        run first.

    Raises:
        ValidationError: A setting or an input file is invalid.
    """
    runtime = RuntimeOptions(device, threads, memory, temp_dir, scheduler)
    resolved = resolve_experiment(experiment, output, runtime, SILENT)
    executor = StageExecutor(StageCache(resolved.directory))
    threads = resolve_thread_count(runtime.threads)
    temp_dir = runtime.temp_dir if runtime.temp_dir and Path(runtime.temp_dir).is_dir() else tempfile.gettempdir()
    with open_workspace(temp_dir, threads) as workspace:
        preflight = run_preflight(resolved, executor, StageResources(workspace, threads, runtime.device, SILENT))
    statuses = {name: TO_RUN if name in preflight.records else UP_TO_DATE for name in executor.seconds}

    inputs_are_final = not preflight.changes_files
    for _, group in groupby(build_pipeline(resolved), get_stage_group):
        pending = [stage for stage in group if stage.name not in statuses]
        group_statuses = {
            stage.name: status for stage in pending if (status := _get_stage_status(stage, executor, inputs_are_final))
        }
        inputs_are_final = inputs_are_final and TO_RUN not in group_statuses.values()
        statuses |= group_statuses
    return statuses


def _get_stage_status(item: PipelineStage, executor: StageExecutor, inputs_are_final: bool) -> str | None:
    """Return a stage's status, or None if it is not needed. With `inputs_are_final`, no earlier stage will run."""
    try:
        stage = resolve_stage(item, executor.results)
        if stage is None:
            return None
        if inputs_are_final and (record := executor.cache.get_current_record(stage)):
            executor.mark_completed(item.name, record)
            return UP_TO_DATE
    except MissingResultError:
        pass
    return TO_CHECK if not inputs_are_final and executor.cache.read_record(item.name) else TO_RUN
