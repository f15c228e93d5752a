"""A second run in a directory keeps every output that is still valid, and removes every outdated one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.runtime.filesystem import compute_file_digest
from moses_integration.runtime.io import read_lines
from tests.helpers import RecordingProgress, read_results, read_without_segmentation, run_and_get_executed_stages
from treephrase.errors import ValidationError
from treephrase.experiment.directory import remove_outdated_stages, validate_experiment_directory
from treephrase.experiment.executor import StageCache, StageRecord
from treephrase.experiment.layout import PREVIOUS_RESULTS_DIRECTORY
from treephrase.experiment.stage import Stage

FAST_SETTINGS = {"iterations": 0, "resamples": 10, "metrics": ["bleu"]}


@pytest.fixture
def fast_experiment(prepared):
    return replace(prepared, systems=["baseline"], **FAST_SETTINGS)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def translate_file(config, text, tmp_path):
    treephrase.translate(config, text, tmp_path / "translated", threads=1)
    return read_lines(tmp_path / "translated")


def test_run_and_plan_reject_invalid_input_without_changing_files(fast_experiment, write, tmp_path):
    directory = tmp_path / "out"
    treephrase.run(fast_experiment, directory)
    snapshot_before = read_all_files(directory)
    source = read_lines(fast_experiment.source)
    target = read_lines(fast_experiment.target)
    arpa = read_lines(directory / "lm.arpa")
    lines = [
        [*lines, "extra"]
        for lines in map(read_lines, (fast_experiment.source, fast_experiment.target, fast_experiment.links))
    ]
    longer = {"source": write("f", lines[0]), "target": write("e", lines[1])}
    invalid_settings = {
        "`dev_size`=9999 must be": {"dev": None, "dev_size": 9999},
        r"short has 2\b": {"test": (fast_experiment.test[0], write("short", ["a", "b"]))},
        r"second has 1\b": {"test": (*fast_experiment.test, write("second", ["a"]))},
        "latin1, line .*UTF-8": {"target": write("latin1", "\n".join(target).encode("latin-1", "replace"))},
        "`max_tokens` must": {"max_tokens": 0},
        "links": {**longer, "links": write("links", lines[2])},
        "trees": {"systems": ["tree"], "source_trees": write("trees", ["(X wrong)"] * len(source))},
        "no-parser": {"systems": ["tree"], "source_parser": write("no-parser", "text")},
        "more, line 1.*UTF-8": {"lm_text": write("more", "año\n".encode("latin-1"))},
        "corrupt.arpa, line": {"lm": write("corrupt.arpa", [*arpa[:-4], "corrupt", *arpa[-3:]])},
        "needs a size below the 480 training pairs": {"train_sizes": [5_000, 15_000]},
    }
    for message, changes in invalid_settings.items():
        for action in (treephrase.plan, treephrase.run):
            with pytest.raises(ValueError, match=message):
                action(replace(fast_experiment, **changes), directory)
        assert read_all_files(directory) == snapshot_before


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--memory=lots", "must be a size such as 4G"),
        ("--memory=100M", "needs a --memory of at least"),
        ("--device=tpu", "unknown device"),
        ("--temp-dir={0}", "is a file"),
    ],
)
def test_dry_run_rejects_invalid_runtime_options(cli, sample, tmp_path, option, message):
    arguments = *sample, "--source-lang", "en", "--target-lang", "es", "-o", tmp_path / "out", option.format(*sample)
    assert message in cli("run", *arguments, "--dry-run", status=1).stderr
    assert not (tmp_path / "out").exists()


def test_run_keeps_model_and_results_consistent_after_every_rename(fast_experiment, tmp_path, monkeypatch):
    """The directory's content after each rename is what kill -9 would leave at that point."""
    directory = tmp_path / "out"
    smaller = replace(fast_experiment, train_sizes=[100])
    treephrase.run(fast_experiment, directory)

    def read_state():
        config = read_config(directory / "model" / "moses.ini")
        train_size = read_results(directory)["corpus"]["train"] if (directory / "results.json").exists() else None
        return tuple(file.read_bytes() for file in config.list_files()), train_size

    states = [read_state()]
    rename = Path.replace

    def rename_and_record_state(path, target):
        rename(path, target)
        assert any((parent / "report.html").exists() for parent in (directory, directory / PREVIOUS_RESULTS_DIRECTORY))
        if read_state() != states[-1]:
            states.append(read_state())

    monkeypatch.setattr(Path, "replace", rename_and_record_state)
    treephrase.run(smaller, directory)
    old = states[0][0]
    new = states[-1][0]
    assert len(old) == len(new) == 3
    assert states == [(old, 480), (old, None), (new, None), (new, 100)]
    assert not (directory / PREVIOUS_RESULTS_DIRECTORY).exists()


def test_rerun_removes_only_outdated_files(fast_experiment, write, tmp_path):
    directory = tmp_path / "out"
    extended = replace(fast_experiment, systems=["rewrite-words"], export=["rewrite-words"], train_sizes=[100, 480])
    treephrase.run(extended, directory)
    user_file = write("out/systems/rewrite-words/notes.txt", "mine")

    treephrase.run(fast_experiment, directory)
    assert not (directory / "rewriting-model").exists()
    assert run_and_get_executed_stages(extended, directory) == {
        "prepare",
        "evaluate test",
        "analyse",
        "rewriting-model",
    }

    files = {
        "source": fast_experiment.target,
        "target": fast_experiment.source,
        "dev": fast_experiment.dev[::-1],
        "test": fast_experiment.test[::-1],
    }
    treephrase.run(replace(fast_experiment, **files, source_lang="es", target_lang="en", links=None), directory)
    assert {path.name for path in directory.iterdir()} & {"rewriting-model", "curve"} == set()
    assert list(user_file.parent.iterdir()) == [user_file]
    assert {path.name for path in directory.glob("systems/baseline/run-1/*")} == {"test.en", "test.trace"}
    assert not (directory / "corpus" / "test.reference.es").exists()
    assert read_config(directory / "model" / "moses.ini").metadata["source-lang"] == "es"


def test_rerun_keeps_exported_model_until_system_changes(fast_experiment, write, tmp_path):
    directory = tmp_path / "out"
    user_config = write("out/moses.ini", "mine")
    treephrase.run(replace(fast_experiment, export=["baseline"]), directory)
    treephrase.run(fast_experiment, directory)
    assert (directory / "systems" / "baseline" / "model" / "moses.ini").exists()
    lm = shutil.copy(directory / "lm.arpa", tmp_path)
    treephrase.run(
        replace(fast_experiment, systems={"baseline": treephrase.recipe("baseline", max_length=3)}, lm=lm), directory
    )
    assert not (directory / "systems" / "baseline" / "model").exists()
    treephrase.run(replace(fast_experiment, lm=lm, train_sizes=[100]), directory)
    assert not (directory / "lm.arpa").exists()
    assert user_config.read_text() == "mine"


def test_rerun_keeps_or_backs_up_edited_config(fast_experiment, write, tmp_path):
    treephrase.run(fast_experiment, tmp_path / "out")
    config = tmp_path / "out" / "model" / "moses.ini"
    user_config = write("out/model/mine.ini", "mine")

    def edit_distortion_limit(limit):
        config.write_text(config.read_text().replace("[distortion-limit]\n6", f"[distortion-limit]\n{limit}"))
        return config.read_text()

    def run_and_get_messages(**changes):
        progress = RecordingProgress()
        treephrase.run(replace(fast_experiment, **changes), tmp_path / "out", progress=progress)
        return [message for message in progress.messages if str(config) in message]

    edited = edit_distortion_limit(3)
    assert "keeps your changes" in run_and_get_messages()[0]
    assert config.read_text() == edited
    assert "kept as moses.previous-1.ini" in run_and_get_messages(iterations=1)[0]  # new weights
    assert config.with_name("moses.previous-1.ini").read_text() == edited
    edited = edit_distortion_limit(4)
    assert "kept as moses.previous-2.ini" in run_and_get_messages(train_sizes=[100])[0]  # new tables
    assert config.with_name("moses.previous-2.ini").read_text() == edited != config.read_text()
    assert run_and_get_messages() == []
    assert user_config.read_text() == "mine"


def test_filtered_model_translates_after_experiment_is_moved(fast_experiment, tmp_path):
    treephrase.run(fast_experiment, tmp_path / "out")
    directory = Path(shutil.move(tmp_path / "out", tmp_path / "moved with spaces"))
    system = directory / "systems" / "baseline"
    output = translate_file(system / "filtered" / "moses.ini", directory / "corpus" / "test.en", tmp_path)
    assert output == read_without_segmentation(system / "run-1" / "test.trace")


@pytest.mark.parametrize("name", ["../notes.txt", "corpus/../../notes.txt", "{0}/notes.txt", "systems/link/notes.txt"])
def test_stage_record_cannot_delete_files_outside_the_experiment(write, tmp_path, name):
    user_file = write("notes.txt", "private")
    cache = StageCache(tmp_path / "out")
    (cache.directory / "systems").mkdir(parents=True)
    (cache.directory / "corpus").mkdir()
    (cache.directory / "systems" / "link").symlink_to(tmp_path)
    record = {
        "key": "",
        "outputs": {name.format(tmp_path): compute_file_digest(user_file)},
        "seconds": 0,
        "result": None,
    }
    for stage in ("prepare", "model"):
        write(f"out/stages/{stage}.json", json.dumps(record))
    cache.write_record("prepare", StageRecord("", {}, 0, None))
    remove_outdated_stages(cache, ["prepare"], [], RecordingProgress())
    assert user_file.read_text() == "private"


def test_stage_record_deletes_only_unmodified_outputs(write, tmp_path):
    files = [write(f"corpus/{name}", "output") for name in ("unmodified", "modified")]
    cache = StageCache(tmp_path)
    outputs = {f"corpus/{file.name}": compute_file_digest(file) for file in files}
    cache.write_record("prepare", StageRecord("", outputs, 0, None))
    files[1].write_text("edited")
    cache.write_record("prepare", StageRecord("", {}, 0, None))
    assert [file.exists() for file in files] == [False, True]


def test_stage_record_name_cannot_select_another_directory(write, tmp_path):
    write("out/stages/..:,model.json", "{}")
    assert not list(StageCache(tmp_path / "out").iter_stage_names())


@pytest.mark.parametrize(
    "name", ["lm.arpa", "corpus", "experiment.json", "stages/prepare.json", "stages/parse.shards/0", "curve/100"]
)
def test_experiment_with_external_symlink_is_rejected(write, tmp_path, name):
    symlink = tmp_path / "out" / name
    symlink.parent.mkdir(parents=True)
    symlink.symlink_to(write("notes.txt", "private"))
    with pytest.raises(ValidationError, match="symbolic link"):
        validate_experiment_directory(tmp_path / "out", [])


def test_stage_output_is_not_written_through_external_symlink(write, tmp_path):
    symlink = write("out/corpus/train.en", "").with_name("recaser.safetensors")
    symlink.symlink_to(write("notes.txt", "private"))
    with pytest.raises(ValidationError, match="symbolic link"):
        StageCache(tmp_path / "out").get_current_record(Stage("recaser", 1, None, (), symlink, print))
