"""Output directories and atomic writes: no command overwrites a user's file or leaves a partial model."""

import json
import os
import shutil
import subprocess
import zlib
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.runtime.filesystem import compute_file_digest
from moses_integration.runtime.io import read_lines
from tests.helpers import PHRASE_TABLE, PROGRAM
from treephrase.errors import ValidationError
from treephrase.io.atomic import validate_outputs_are_not_inputs, write_lines
from treephrase.io.output_directory import OutputDirectory
from treephrase.model_directory import ModelFiles
from treephrase.text.pipeline import PIPELINE_FILES


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture
def build(write, tmp_path):
    """A function that builds a model which translates "a" as `word`, and returns its directory."""

    def build_model(word="x", name="model", **options):
        corpus = write("f", ["a b", "a"]), write("e", [f"{word} y", word]), write("links", ["0-0 1-1", "0-0"])
        treephrase.build_table(*corpus, tmp_path / name, threads=1, **options)
        return tmp_path / name

    return build_model


@pytest.fixture(params=["build-table", "augment"])
def make_model(request, build, write_treebank, tmp_path):
    """A function like `build`, for each command that writes a model."""

    def augment(word="x"):
        treebank = write_treebank([("a b", f"{word} y", [[0, 2, 0, 2]])])
        treephrase.augment(build(word, "original") / "moses.ini", tmp_path / "model", treebank=treebank, threads=1)
        return tmp_path / "model"

    return build if request.param == "build-table" else augment


def downgrade_manifest(directory):
    """Rewrite a manifest in version 1, with sizes and CRC-32 checksums."""
    (path,) = directory.glob(".treephrase-*.json")
    files = {name: (directory / name).read_bytes() for name in json.loads(path.read_text())["files"]}
    checksums = {name: [f"{len(content)}:{zlib.crc32(content):08x}"] for name, content in files.items()}
    path.write_text(json.dumps({"version": 1, "files": checksums}))


@pytest.mark.parametrize("name", ["moses.ini", PHRASE_TABLE, "lex.f2e", "rewriter.safetensors"])
def test_model_does_not_overwrite_user_file(make_model, write, name):
    user_file = write(f"model/{name}", ["mine"])
    with pytest.raises(ValueError, match=f"{name} already exists"):
        make_model()
    assert read_files(user_file.parent) == {name: b"mine\n"}


@pytest.mark.parametrize("is_version_1", [False, True])
def test_command_replaces_only_its_own_files(make_model, write, is_version_1):
    notes = write("model/notes.txt", ["mine"])
    directory = make_model("old")
    if is_version_1:
        downgrade_manifest(directory)
    for word in ("new", "newer"):
        make_model(word)
        assert read_lines(directory / PHRASE_TABLE)[-1].split(" ||| ")[0] == "b"
        assert any(entry.startswith(f"a ||| {word} ") for entry in read_lines(directory / PHRASE_TABLE))
    assert read_lines(notes) == ["mine"]
    assert not [path for path in directory.iterdir() if path.is_dir()]


@pytest.mark.parametrize("is_version_1", [False, True])
@pytest.mark.parametrize(("old", "new"), [("Distortion0= 0.3", "Distortion0= 0.1"), ("[weight]", "# mine\n[weight]")])
def test_edited_config_is_not_overwritten(make_model, is_version_1, old, new):
    directory = make_model()
    if is_version_1:
        downgrade_manifest(directory)
    (directory / "moses.ini").write_text((directory / "moses.ini").read_text().replace(old, new))
    original_files = read_files(directory)
    with pytest.raises(ValueError, match=r"moses\.ini has been changed"):
        make_model("new")
    assert read_files(directory) == original_files


def test_augment_does_not_overwrite_model_of_build_table(build, tmp_path):
    original = build(name="original")
    other = build("z")
    with pytest.raises(ValueError, match="not listed in the manifest of augment"):
        treephrase.augment(original / "moses.ini", other, system="baseline")


def test_obsolete_model_files_are_removed(build, write_treebank):
    directory = build(treebank=write_treebank([("a b", "x y", [[0, 2, 0, 2]]), ("a", "x", [])]), system="two-tables")
    assert (directory / "phrase-table.treebank.gz").exists()
    assert not (build() / "phrase-table.treebank.gz").exists()


@pytest.mark.parametrize("hard_links", [True, False])
def test_model_is_consistent_at_every_step_of_commit(build, tmp_path, monkeypatch, hard_links):
    """A snapshot before each rename and unlink is the state that SIGKILL would leave at that point."""
    directory = build("old")
    snapshot_indices = count()
    snapshots = []

    def add_snapshot(operation):
        def snapshot_and_call(path, *arguments, **options):
            snapshots.append(shutil.copytree(directory, tmp_path / f"snapshot-{next(snapshot_indices)}"))
            return operation(path, *arguments, **options)

        return snapshot_and_call

    def raise_permission_error(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", add_snapshot(Path.replace))
        patch.setattr(Path, "unlink", add_snapshot(Path.unlink))
        if not hard_links:
            patch.setattr(Path, "hardlink_to", raise_permission_error)
        build("new")
    words = []
    for snapshot in snapshots:
        shutil.rmtree(directory)
        snapshot.rename(directory)
        tables = read_config(directory / "moses.ini").list_files()
        assert len(tables) == 2
        files = [*tables, tables[0].with_name("lex.f2e")]
        (word,) = {word for file in files for word in ("old", "new") if word in " ".join(read_lines(file))}
        words.append(word)
        build("next")
        assert not [path for path in directory.iterdir() if path.is_dir()]
    assert words == sorted(words, reverse=True)
    assert set(words) == {"old", "new"}


def test_commit_does_not_overwrite_file_edited_during_staging(tmp_path):
    output = OutputDirectory(tmp_path, "prepare")
    output.write_files({"train.en": b"old\n"})
    with output.stage() as staging:
        write_lines(staging.path / "train.en", ["new"])
        write_lines(tmp_path / "train.en", ["mine"])
        with pytest.raises(ValueError, match="has been changed since prepare wrote it"):
            staging.commit()
    assert read_lines(tmp_path / "train.en") == ["mine"]
    is_recorded = [output.is_recorded("train.en", content) for content in (b"old\n", b"new\n", b"mine\n")]
    assert is_recorded == [True, False, False]


def test_stage_rejects_concurrent_writer(tmp_path):
    output = OutputDirectory(tmp_path, "prepare")
    with output.stage(), pytest.raises(ValueError, match="another prepare is writing"):
        output.write_files({"train.en": b""})


@pytest.mark.parametrize(("manifest", "message"), [("{", "is corrupt"), ('{"version": 3}', "upgrade treephrase")])
def test_unreadable_manifest_is_rejected(write, tmp_path, manifest, message):
    write(".treephrase-prepare.json", manifest)
    with pytest.raises(ValueError, match=message):
        OutputDirectory(tmp_path, "prepare").write_files({"train.en": b""})


def test_model_without_manifest_is_not_overwritten(build):
    directory = build()
    (directory / ".treephrase-build-table.json").unlink()
    original_files = read_files(directory)
    with pytest.raises(ValidationError, match=r"moses\.ini already exists"):
        build("new")
    assert read_files(directory) == original_files


@pytest.mark.parametrize("name", ["../notes.txt", "{0}/notes.txt", "link/notes.txt"])
def test_manifest_cannot_delete_files_outside_its_directory(build, write, tmp_path, name):
    notes = write("notes.txt", "private")
    manifest = {"version": 2, "files": {name.format(tmp_path): [compute_file_digest(notes)]}}
    write("model/.treephrase-build-table.json", json.dumps(manifest))
    (tmp_path / "model" / "link").symlink_to(tmp_path)
    with nullcontext() if name.startswith("link") else pytest.raises(ValidationError, match="outside its directory"):
        build()
    assert notes.read_text() == "private"


def test_commit_does_not_follow_symlinks(write, tmp_path):
    output = OutputDirectory(tmp_path / "out", "run", overwrite=True)
    targets = {output.manifest_path.name: write("a", '{"version": 1}'), "lm.arpa": write("b", "private")}
    private_directory = write("private/.treephrase-temporary", "").parent
    output.path.mkdir()
    for name, target in {**targets, f"{output.staging_prefix}0": private_directory}.items():
        (output.path / name).symlink_to(target)
    output.write_files({"lm.arpa": b"new"})
    assert [target.read_text() for target in targets.values()] == ['{"version": 1}', "private"]
    assert list(read_files(private_directory)) == [".treephrase-temporary"]


@pytest.fixture
def raw_model(write, tmp_path):
    """A lower-cased model with a text pipeline."""
    files = write("raw.en", ["The house", "A house"]), write("raw.es", ["La casa", "Una casa"])
    corpus = tmp_path / "corpus"
    treephrase.prepare(*files, corpus, source_lang="en", target_lang="es", dev_size=0, test_size=0)
    alignment = write("alignment", ["0-0 1-1"] * 2)
    treephrase.build_table(corpus / "train.en", corpus / "train.es", alignment, tmp_path / "raw-model", threads=1)
    return tmp_path / "raw-model"


def copy_with_augment(model, output_directory):
    treephrase.augment(model / "moses.ini", output_directory, system="baseline", threads=1)


def test_augment_skips_unused_external_symlink(raw_model, write, tmp_path):
    (raw_model / "truecase-model").symlink_to(write("notes.txt", "private"))
    copy_with_augment(raw_model, tmp_path / "out")
    assert read_files(tmp_path / "out").keys() & set(PIPELINE_FILES) == {"text-pipeline.json", "recaser.safetensors"}


def test_augment_rejects_required_external_symlink(raw_model, write, tmp_path):
    (raw_model / "recaser.safetensors").unlink()
    (raw_model / "recaser.safetensors").symlink_to(write("notes.txt", "private"))
    with pytest.raises(ValidationError, match=r"recaser\.safetensors is a symbolic link"):
        copy_with_augment(raw_model, tmp_path / "out")


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize(
    "feature", ["PhraseDictionaryMemory num-features=1", "LexicalReordering type=wbe-monotonicity-backward-f", "KENLM"]
)
def test_augment_does_not_copy_arbitrary_file_named_in_config(build, write, tmp_path, feature, filtered):
    config = build() / "moses.ini"
    notes = write("notes.txt", ["private text"])
    weights = "Other= 1 1" if "Reordering" in feature else "Other= 1"
    text = config.read_text().replace("[weight]", f"{feature} name=Other path={notes}\n[weight]\n{weights}")
    config.write_text(text.replace("0 T 0", "0 T 0\n1 T 1") if "Dictionary" in feature else text)
    filter_for = write("text", ["a private text"]) if filtered else None
    with nullcontext() if feature == "KENLM" else pytest.raises(ValueError, match=r"notes\.txt"):
        treephrase.augment(config, tmp_path / "out", system="baseline", filter_for=filter_for, threads=1)
    assert not [path for path in tmp_path.glob("out/*") if "private text" in "".join(read_lines(path))]


def test_pipeline_record_cannot_contain_a_path(raw_model):
    record = raw_model / "text-pipeline.json"
    record.write_text(record.read_text().replace('["en",', '["/../../notes",', 1))
    with pytest.raises(ValidationError, match="languages"):
        treephrase.Translator(raw_model / "moses.ini")


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("name", ["recaser.safetensors", "text-pipeline.json"])
def test_model_without_pipeline_file_is_rejected(raw_model, tmp_path, name, has_manifest):
    (raw_model / name).unlink()
    if not has_manifest:
        (raw_model / ".treephrase-build-table.json").unlink()
    with pytest.raises(ValidationError, match=f"needs .*{name}"):
        treephrase.Translator(raw_model / "moses.ini")
    with pytest.raises(ValidationError, match=f"needs .*{name}"):
        copy_with_augment(raw_model, tmp_path / "out")


def test_model_built_without_recaser_is_accepted(raw_model, tmp_path):
    corpus = tmp_path / "corpus"
    (corpus / "train.cased.es").unlink()
    treephrase.build_table(corpus / "train.en", corpus / "train.es", tmp_path / "alignment", raw_model, threads=1)
    files = ModelFiles(read_config(raw_model / "moses.ini")).list_pipeline_files()
    assert files == [raw_model / "text-pipeline.json"]


def test_output_validation_resolves_redirected_streams(write, monkeypatch):
    text = write("text", ["a"])
    with text.open() as source, text.open("a") as sink, monkeypatch.context() as patch:
        patch.setattr("sys.stdin", source)
        patch.setattr("sys.stdout", sink)
        with pytest.raises(ValueError, match="text is also an input"):
            validate_outputs_are_not_inputs(["-"], [text])
        with pytest.raises(ValueError, match="standard output is also an input"):
            validate_outputs_are_not_inputs([text], ["-"])
        validate_outputs_are_not_inputs(["-", os.devnull], [write("other", ["b"]), os.devnull])


def test_dev_stdout_preserves_append_mode(write, write_treebank):
    treebank = write_treebank([("a", "x", [[0, 1, 0, 1]])])
    output_file = write("all", ["earlier"])
    with output_file.open("ab") as stream:
        subprocess.run([PROGRAM, "extract", treebank, "-o", "/dev/stdout"], stdout=stream, check=True)
        write_lines(f"/dev/fd/{stream.fileno()}", ["last"])
    assert read_lines(output_file) == ["earlier", "a ||| x ||| 1", "last"]


def test_write_lines_preserves_file_mode(write):
    path = write("private", ["old"])
    path.chmod(0o600)
    write_lines(path, ["new"])
    assert path.stat().st_mode & 0o777 == 0o600
