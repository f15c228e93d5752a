"""An experiment's directory: validating and locking it, replacing its models and results, removing outdated files."""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count, filterfalse
from pathlib import Path

from moses_integration.config.reader import MosesConfig
from moses_integration.runtime.filesystem import is_inside, read_file_inside
from moses_integration.runtime.io import StrPath
from treephrase.errors import ValidationError
from treephrase.experiment.executor import StageCache, StageRecord
from treephrase.experiment.layout import (
    FILTERED_DIRECTORY,
    MANAGED_NAMES,
    MARKER_NAME,
    PREVIOUS_RESULTS_DIRECTORY,
    RESULT_FILE_NAMES,
    RESULTS_NAME,
    is_managed_path,
    validate_managed_paths,
)
from treephrase.experiment.settings import MODEL_DIRECTORIES
from treephrase.experiment.stage import qualify_stage_name, split_stage_name
from treephrase.io.atomic import join_lines, remove_partial_files, write_blocks
from treephrase.io.output_directory import OutputDirectory, StagingDirectory
from treephrase.model_directory import CONFIG_NAME
from treephrase.progress import Progress

FORMAT_VERSION = 1
FORMAT_KEY = "treephrase_format"

_COMMAND = "run"
_EMPTY_MARKER = join_lines([json.dumps({FORMAT_KEY: FORMAT_VERSION})])


def validate_experiment_directory(path: Path, inputs: Sequence[StrPath]) -> None:
    """Check that a run would overwrite neither its inputs nor files that no experiment wrote.

    Args:
        path: The experiment's directory, which need not exist.
        inputs: The user's input files.

    Raises:
        ValidationError: `path` is not writable, has a newer format version, or has an input, a foreign file or a
            symbolic link to elsewhere at a path that the experiment writes.
    """
    validate_writable_directory(path)
    validate_managed_paths(path, (path / name for name in MANAGED_NAMES))
    for pattern in ("stages/**/*", "curve/*", "curve/*/stages", "curve/*/stages/**/*"):
        validate_managed_paths(path, filter(Path.is_symlink, path.glob(pattern)))
    for file in inputs:
        if is_managed_path(path, Path(file)):
            raise ValidationError(
                f"{file} is an input, but the experiment writes to that path; choose another `output`"
            )
    if (path / MARKER_NAME).is_symlink():
        raise ValidationError(f"{path / MARKER_NAME} is a symbolic link; replace it with a copy")
    version = _read_format_version(path)
    if version is None:
        for name in (MARKER_NAME, *MANAGED_NAMES):
            if (path / name).exists():
                raise ValidationError(
                    f"{path / name} already exists, and was not written by an experiment; choose another `output`"
                )
    elif version > FORMAT_VERSION:
        raise ValidationError(f"{path} has experiment format {version}; upgrade treephrase to open it")


def validate_writable_directory(directory: Path) -> None:
    """Check that a directory is writable or can be created, without modifying the file system.

    Args:
        directory: The directory, which need not exist.

    Raises:
        ValidationError: `directory`, or else its nearest existing ancestor, is a file or is not writable.
    """
    nearest_existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not nearest_existing.is_dir():
        raise ValidationError(f"{nearest_existing} is a file, not a directory")
    if not os.access(nearest_existing, os.W_OK):
        raise ValidationError(f"no write permission for the directory {nearest_existing}")


@contextmanager
def lock_experiment(path: Path) -> Iterator[StagingDirectory]:
    """Keep other runs out of an experiment's directory, and remove the partial files of a killed run.

    Args:
        path: The directory, which is created if necessary.

    Yields:
        A staging directory for files that are committed together. Stage records serve as the manifest.

    Raises:
        ValidationError: Another run is using the directory.
    """
    with OutputDirectory(path, _COMMAND, overwrite=True, has_manifest=False).stage() as staging:
        for name in (MARKER_NAME, *MANAGED_NAMES):
            remove_partial_files(path / name)
        if _read_format_version(path) is None:
            staging.write_files({MARKER_NAME: _EMPTY_MARKER})
            staging.commit()
        yield staging


def archive_results(experiment_directory: Path) -> None:
    """Move the results and reports to `PREVIOUS_RESULTS_DIRECTORY`, so that they never describe another run's models.

    Args:
        experiment_directory: The experiment's directory.
    """
    reports = [
        experiment_directory / name
        for name in RESULT_FILE_NAMES
        if name != RESULTS_NAME and (experiment_directory / name).exists()
    ]
    if not (
        experiment_directory / RESULTS_NAME
    ).exists():  # it is committed last, so the reports are from an interrupted commit
        for path in reports:
            path.unlink()
        return
    (experiment_directory / PREVIOUS_RESULTS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    for path in [*reports, experiment_directory / RESULTS_NAME]:
        path.replace(experiment_directory / PREVIOUS_RESULTS_DIRECTORY / path.name)
    write_blocks(
        experiment_directory / PREVIOUS_RESULTS_DIRECTORY / MARKER_NAME,
        [(experiment_directory / MARKER_NAME).read_bytes()],
    )
    write_blocks(experiment_directory / MARKER_NAME, [_EMPTY_MARKER])


def commit_results(staging: StagingDirectory, files: Mapping[str, bytes], remove_outdated: Callable[[], None]) -> None:
    """Replace the results of the previous run.

    Args:
        staging: The result of `lock_experiment`.
        files: The contents of results.json, experiment.json and the reports, by name.
        remove_outdated: Called when the old results are archived and the new ones are staged.
    """
    experiment_directory = staging.output.path
    staging.write_files(files)
    archive_results(experiment_directory)
    remove_outdated()
    staging.commit(index=RESULTS_NAME)
    shutil.rmtree(experiment_directory / PREVIOUS_RESULTS_DIRECTORY, ignore_errors=True)


def _read_format_version(path: Path) -> int | None:
    """Return the format version in the experiment.json of the directory `path`, or None if it has none."""
    try:
        return int(json.loads((path / MARKER_NAME).read_bytes())[FORMAT_KEY])
    except FileNotFoundError, ValueError, LookupError, TypeError:
        return None


def open_export_directory(path: Path) -> OutputDirectory:
    """Open the directory of an exported model, whose modified or corrupt files a run writes again.

    Args:
        path: The model's directory. Call `back_up_edited_config` before replacing its moses.ini.

    Returns:
        The directory as an output of ``run``.
    """
    return OutputDirectory(path, _COMMAND, overwrite=True)


def update_exported_config(
    experiment_directory: Path, output: OutputDirectory, config: MosesConfig, progress: Progress
) -> None:
    """Write the moses.ini of a model whose tables are up to date.

    The user's edits are kept unless this run generates a different moses.ini.

    Args:
        experiment_directory: The experiment's directory.
        output: The model's directory.
        config: The model's configuration.
        progress: Receives a note if the user has edited the file.
    """
    path = output.path / CONFIG_NAME
    content = join_lines(config.format_lines(output.path))
    if not (path.exists() and output.is_recorded(CONFIG_NAME, content)):
        back_up_edited_config(output, progress)
        archive_results(experiment_directory)
        output.write_files({CONFIG_NAME: content})
    elif not output.is_unmodified(CONFIG_NAME):
        progress.note(f"{path} keeps your changes; the scores are those of the model without them")


def back_up_edited_config(output: OutputDirectory, progress: Progress) -> None:
    """Copy an exported moses.ini to ``moses.previous-N.ini``, unless the manifest shows that it is unmodified.

    Args:
        output: The model's directory.
        progress: Receives a note that names the copy.

    Raises:
        ValidationError: The moses.ini is a symbolic link that leads out of the model.
    """
    path = output.path / CONFIG_NAME
    if not path.exists() or output.is_unmodified(CONFIG_NAME):
        return
    content = read_file_inside(path, output.path)
    candidates = filterfalse(Path.is_symlink, (path.with_suffix(f".previous-{index}.ini") for index in count(1)))
    backup = next(backup for backup in candidates if not backup.exists() or backup.read_bytes() == content)
    write_blocks(backup, [content])
    progress.note(f"{path} is out of date, and may contain your changes; it is kept as {backup.name}")


def remove_outdated_stages(
    cache: StageCache, current_stages: Collection[str], superseded_stages: Collection[str], progress: Progress
) -> None:
    """Delete the records and outputs of stages that this run does not include and has made obsolete.

    A stage is obsolete if it is superseded, or if one of its inputs has changed or is obsolete itself. Other stages are
    kept, so that a run with fewer systems does not force a later run to parse and tune again.

    Args:
        cache: The experiment's stage cache.
        current_stages: The names of this run's stages.
        superseded_stages: The names of stages to remove regardless of their inputs.
        progress: Receives a note for each removed stage.
    """
    records = {name: record for name in cache.iter_stage_names() if (record := cache.read_record(name))}
    kept = {name: record for name, record in records.items() if name not in superseded_stages}
    while True:
        valid_outputs = {
            output for name, record in kept.items() for output in _resolve_paths(cache, name, record.outputs)
        }
        outdated = [
            name
            for name in kept
            if name not in current_stages and not _is_consistent(cache, name, records, valid_outputs)
        ]
        if not outdated:
            break
        for name in outdated:
            del kept[name]

    paths_in_use = {path for path, _ in valid_outputs}
    for name in sorted(records.keys() - kept.keys()):
        progress.note(f"{name}: out of date, removed")
        for path, digest in _resolve_paths(cache, name, records[name].outputs):
            if path not in paths_in_use and is_inside(path, cache.directory) and is_managed_path(cache.directory, path):
                _remove_model_config(path, cache.directory, progress)
                if not path.exists() or cache.has_output(path, digest):
                    _remove_file(path, cache.directory)
        shutil.rmtree(cache.get_record_path(name).with_suffix(".shards"), ignore_errors=True)
        _remove_file(cache.get_record_path(name), cache.directory)


def migrate_legacy_records(cache: StageCache) -> None:
    """Add the inputs to the stage records of version 0.1.0, which lack them.

    Those stages were computed from the training corpus that is in the directory, so call this before replacing it.

    Args:
        cache: The experiment's stage cache.
    """
    for name in cache.iter_stage_names():
        record = cache.read_record(name)
        prepare_record = cache.read_record(_get_prepare_stage_name(name))
        if record and prepare_record and record.inputs is None:
            training_digests = {
                path: digest for path, digest in prepare_record.outputs.items() if path.startswith("corpus/train.")
            }
            cache.write_record(name, replace(record, inputs=training_digests))


def _is_consistent(
    cache: StageCache, name: str, records: dict[str, StageRecord], valid_outputs: set[tuple[Path, str]]
) -> bool:
    """Check that the inputs of the stage `name` are in `valid_outputs`, a set of (path, digest) pairs."""
    subdirectory, stage_type, _ = split_stage_name(name)
    if stage_type in MODEL_DIRECTORIES:  # the exported model could be mistaken for a result of this run
        return False
    if subdirectory and _get_dev_digests(records.get(_get_prepare_stage_name(name))) != _get_dev_digests(
        records.get("prepare")
    ):
        return False
    return _resolve_paths(cache, name, records[name].inputs or {}) <= valid_outputs


def _get_prepare_stage_name(name: str) -> str:
    """Return the name of the ``prepare`` stage for the same training size as the stage `name`."""
    subdirectory = split_stage_name(name)[0]
    return qualify_stage_name(subdirectory, "prepare") if subdirectory else "prepare"


def _get_dev_digests(prepare_record: StageRecord | None) -> list[tuple[str, str]]:
    """Return the dev set's (path, digest) pairs, source first. All points of a learning curve must share them."""
    outputs = prepare_record.outputs if prepare_record else {}
    return [(path, digest) for path, digest in outputs.items() if path.startswith("corpus/dev.")]


def _resolve_paths(cache: StageCache, name: str, digests: dict[str, str]) -> set[tuple[Path, str]]:
    """Return `digests` as (path, digest) pairs, with the paths joined to the directory of the stage `name`."""
    return {(cache.get_stage_directory(name) / path, digest) for path, digest in digests.items()}


def _remove_model_config(path: Path, experiment_directory: Path, progress: Progress) -> None:
    """If `path` is a file of a model, remove that model's moses.ini, which must not outlive any of its files."""
    if path.parent != experiment_directory and path.parent.name in MODEL_DIRECTORIES:
        output = open_export_directory(path.parent)
        back_up_edited_config(output, progress)
        output.manifest_path.unlink(missing_ok=True)
    if path.parent != experiment_directory and path.parent.name in (*MODEL_DIRECTORIES, FILTERED_DIRECTORY):
        path.with_name(CONFIG_NAME).unlink(missing_ok=True)


def _remove_file(path: Path, experiment_directory: Path) -> None:
    """Remove `path`, and the directories below `experiment_directory` that become empty."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        for parent in path.relative_to(experiment_directory).parents[:-1]:
            (experiment_directory / parent).rmdir()
