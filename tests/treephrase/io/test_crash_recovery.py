"""Recovery from interrupted runs, full disks, and inputs that change during a run."""

import pickle
import re
import signal
import subprocess
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

import treephrase
from moses_integration.runtime.io import read_lines
from tests.helpers import PROGRAM, read_results, run_program
from treephrase.parsing.options import ParserOptions
from treephrase.treebank import align

LANGUAGE_OPTIONS = "--source-lang", "en", "--target-lang", "es"


def read_reproducible_files(directory):
    """Return the content of each file, except those that contain timings or the directory's own path."""
    excluded_names = {
        "stages",
        "results.json",
        "report.html",
        "experiment.json",
        "moses.ini",
        ".lock",
        ".treephrase-run.json",
    }
    files = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {name: (directory / name).read_bytes() for name in files if not excluded_names & set(name.parts)}


def restore_sigint_handler():
    """Undo the SIG_IGN that is inherited if the tests run as a shell's background job."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_run_resumes_after_sigkill_sigint_and_full_disk(demo, sample, tmp_path):
    arguments = (
        "run",
        *sample,
        *LANGUAGE_OPTIONS,
        "-o",
        tmp_path,
        "--export",
        "baseline",
        "--systems",
        "tree,strict,rewrite",
    )
    stderr = run_program(*arguments, expected_exit_code=1, limits={"RLIMIT_FSIZE": 100_000}).stderr
    assert stderr.endswith(b"File too large\n")
    assert b"Traceback" not in stderr
    for stage, sent_signal, exit_code in (("align-trees", signal.SIGKILL, -9), ("tune,tree,run-1", signal.SIGINT, 130)):
        with subprocess.Popen(
            [PROGRAM, *arguments], stderr=subprocess.PIPE, preexec_fn=restore_sigint_handler
        ) as process:
            while not (tmp_path / "stages" / f"{stage}.json").exists() and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(sent_signal)
            assert b"Traceback" not in process.stderr.read()
            assert process.wait() == exit_code
        assert not list(tmp_path.glob("re*"))
    run_program(*arguments)
    assert read_reproducible_files(tmp_path) == read_reproducible_files(demo)
    assert read_results(tmp_path)["systems"] == read_results(demo)["systems"]


def test_run_resumes_after_interrupt_at_every_rename(prepared, tmp_path, monkeypatch):
    experiment = replace(prepared, iterations=0, target_parser="none", resamples=10)
    treephrase.run(experiment, tmp_path / "uninterrupted")
    rename = Path.replace
    interrupted_targets = set()

    def interrupt_first_rename(source, target):
        target_key = re.sub(r"(treephrase-(draft|scratch)-)[^/]*", r"\1", str(target))  # these names are random
        if target_key not in interrupted_targets:
            interrupted_targets.add(target_key)
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(Path, "replace", interrupt_first_rename)
    for interrupt_count in count():
        try:
            treephrase.run(experiment, tmp_path / "interrupted")
            break
        except KeyboardInterrupt:
            assert not (tmp_path / "interrupted" / "results.json").exists()
            assert interrupt_count < len(interrupted_targets)
    assert interrupt_count > 40
    assert read_reproducible_files(tmp_path / "interrupted") == read_reproducible_files(tmp_path / "uninterrupted")


@pytest.mark.parametrize(("owner", "name"), [(ParserOptions, "parse_shard"), (align, "_align_shard")])
def test_long_stages_resume_by_shard(demo, prepared, tmp_path, monkeypatch, owner, name):
    monkeypatch.setattr("treephrase.parsing.parse._TOKENS_PER_SHARD", 1000)
    monkeypatch.setattr(align, "_PAIRS_PER_SHARD", 100)
    process_shard = getattr(owner, name)
    calls = []

    def interrupt_third_call(*arguments):
        calls.append(pickle.dumps(arguments[-1]))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return process_shard(*arguments)

    monkeypatch.setattr(owner, name, interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        treephrase.run(prepared, tmp_path, threads=1)
    results = treephrase.run(prepared, tmp_path, threads=1)
    assert [calls.count(shard) for shard in calls[:5]] == [1, 1, 2, 2, 1]
    assert results["treebank"]["pairs"] == len(read_lines(tmp_path / "treebank" / "train.jsonl")) == 480
    assert not list(tmp_path.glob("stages/*.shards"))


def test_stage_is_not_cached_if_input_changes_during_run(prepared, write, tmp_path):
    class InputEditingProgress(treephrase.Progress):
        @contextmanager
        def task(self, name, total=None):
            if name == "prepare corpus":
                write("dev", ["changed"] * 60)
            yield lambda units: None

    experiment = replace(prepared, dev=(prepared.dev[0], write("dev", read_lines(prepared.dev[1]))))
    with pytest.raises(ValueError, match="dev changed while it was being read"):
        treephrase.run(experiment, tmp_path / "out", progress=InputEditingProgress())
    assert treephrase.plan(experiment, tmp_path / "out")["prepare"] == "to run"


def test_prepare_keeps_old_corpus_on_full_disk(write, tmp_path):
    treephrase.prepare(write("f", ["old"]), write("e", ["viejo"]), tmp_path / "out", source_lang="en", target_lang="es")
    original_files = read_reproducible_files(tmp_path / "out")
    files = write("f", ["new"] * 5000), write("e", ["completamente nuevo y bastante largo"] * 5000)
    arguments = "prepare", *files, *LANGUAGE_OPTIONS, "--tokenized", "--dev-size", 0, "-o", tmp_path / "out"
    assert b"File too large" in run_program(*arguments, expected_exit_code=1, limits={"RLIMIT_FSIZE": 150_000}).stderr
    assert read_reproducible_files(tmp_path / "out") == original_files


def test_commands_reject_output_that_is_an_input(cli, demo, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.en", "lex.e2f"):
        write(name, ["a"])
    Path("alias").symlink_to("train.en")
    commands = [
        "prepare train.en train.en --source-lang en --target-lang es -o .",
        "parse train.en --model en -o alias",
        "train-parser train.en --dev train.en -o alias",
        "align-words train.en train.en -o alias",
        "align-trees train.en train.en -o alias",
        "extract train.en -o alias",
        "show train.en -o alias",
        "build-table train.en train.en lex.e2f -o .",
        "train-lm train.en -o alias",
        "translate -f MODEL train.en --n-best-list alias 2",
        "tune -f MODEL train.en train.en -o alias",
    ]
    for command in commands:
        arguments = (demo / "model" / "moses.ini" if word == "MODEL" else word for word in command.split())
        assert "is also an input" in cli(*arguments, status=1).stderr
    assert read_lines("train.en") == read_lines("lex.e2f") == ["a"]
