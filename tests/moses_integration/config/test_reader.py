import shutil
from unittest import mock

import pytest

import treephrase
from moses_integration.config.paths import format_path
from moses_integration.config.reader import build_default_config, read_config
from moses_integration.runtime.io import read_lines


def write_model(write, directory, lm_path, records_origin=True):
    """Write a model with empty files. Without `records_origin`, its moses.ini is like that of version 0.1.0."""
    table = write(f"{directory}/phrase-table.gz", "")
    config = build_default_config([table], 4, write(f"{directory}/reordering.gz", ""), (write(lm_path, ""), 3))
    lines = config.format_lines(table.parent)
    return write(f"{directory}/moses.ini", lines if records_origin else lines[2:])


def list_relative_files(ini, root):
    return [file.relative_to(root).as_posix() for file in read_config(ini).list_files()]


@pytest.mark.parametrize("records_origin", [True, False])
@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
@pytest.mark.parametrize(("directory", "lm_path"), [("model", "model/lm.arpa"), ("systems/tree/filtered", "lm.arpa")])
def test_copied_or_moved_model_reads_its_own_files(write, tmp_path, records_origin, transfer, directory, lm_path):
    ini = write_model(write, f"old/{directory}", f"old/{lm_path}", records_origin)
    shutil.copy(ini, ini.with_name("tuned.ini"))
    transfer(tmp_path / "old", tmp_path / "new")
    for name in ("moses.ini", "tuned.ini"):
        actual = list_relative_files(tmp_path / "new" / directory / name, tmp_path / "new")
        assert actual == [f"{directory}/phrase-table.gz", f"{directory}/reordering.gz", lm_path]


@pytest.mark.parametrize("records_origin", [True, False])
def test_paths_outside_model_directory_are_not_remapped(write, tmp_path, records_origin):
    ini = write_model(write, "a/model", "a/lm.arpa", records_origin)
    write_model(write, "b/model", "b/lm.arpa", records_origin)
    expected = ["a/model/phrase-table.gz", "a/model/reordering.gz", "a/lm.arpa"]
    tuned = read_config(ini).format_lines(tmp_path / "b" / "model")
    assert list_relative_files(write("b/model/tuned.ini", tuned if records_origin else tuned[2:]), tmp_path) == expected
    assert list_relative_files(write("elsewhere/moses.ini", ini.read_text()), tmp_path) == expected
    shutil.copytree(ini.parent, tmp_path / "b" / "copy")
    assert list_relative_files(tmp_path / "b" / "copy" / "moses.ini", tmp_path)[2] == "a/lm.arpa"


@pytest.mark.parametrize("records_origin", [True, False])
@pytest.mark.parametrize("missing", ["phrase-table.gz", "reordering.gz", "lm.arpa"])
def test_copied_model_never_reads_the_original(write, tmp_path, records_origin, missing):
    copy = shutil.copytree(write_model(write, "model", "model/lm.arpa", records_origin).parent, tmp_path / "copy")
    (copy / missing).unlink()
    config = read_config(copy / "moses.ini")
    assert {file.parent for file in config.list_files()} == {copy}
    with pytest.raises(ValueError, match=f"is missing: .*copy/{missing}"):
        [config.get_file(feature) for feature in config.features if feature.paths]


@pytest.mark.parametrize("remaining", ["phrase-table", ".treephrase-run.json"])
def test_copy_is_detected_by_decompressed_table_or_manifest(write, tmp_path, remaining):
    original = write_model(write, "model", "model/lm.arpa")
    for directory in ("model", "copy"):
        write(f"{directory}/{remaining}", "")
    assert read_config(shutil.copy(original, tmp_path / "copy")).list_files() == []


def test_config_copied_beside_another_language_model_reads_the_original_tables(write, tmp_path):
    original = write_model(write, "model", "model/lm.arpa")
    write("lm.arpa", "")
    assert list_relative_files(shutil.copy(original, tmp_path), tmp_path)[0] == "model/phrase-table.gz"


def test_external_model_reads_paths_as_written(write, tmp_path):
    table = write("a/phrase-table.gz", "")
    write("b/phrase-table.gz", "")
    ini = write(
        "b/moses.ini",
        [
            "[feature]",
            "WordPenalty",
            f"PhraseDictionaryMemory name=T path={table}",
            "[weight]",
            "WordPenalty0= 1",
            "T= 1 1 1 1",
        ],
    )
    assert read_config(ini).list_files() == [table]


def test_path_with_special_characters_round_trip(write, tmp_path):
    ini = write_model(write, "my model", "my texts/100% #1.arpa")
    assert list_relative_files(ini, tmp_path) == [
        "my model/phrase-table.gz",
        "my model/reordering.gz",
        "my texts/100% #1.arpa",
    ]
    assert "path=phrase-table.gz" in ini.read_text()


def test_format_path_on_another_drive(tmp_path):
    with mock.patch("os.path.relpath", side_effect=ValueError("path is on mount 'D:', start on mount 'C:'")):
        assert format_path(tmp_path / "lm", "model") == str(tmp_path / "lm")
        assert format_path(tmp_path / "my lm", "model") == str(tmp_path / "my%20lm")


@pytest.mark.parametrize("value", ["0", "false", "False", "no", "N", "1", "yes"])
def test_tune_keeps_weight_of_untuneable_feature(write, tmp_path, value):
    write("table", ["a ||| x ||| 0.9", "a ||| y y y y ||| 0.1"])
    features = [f"WordPenalty tuneable={value}", "PhraseDictionaryMemory num-features=1 path=table"]
    ini = write("moses.ini", ["[feature]", *features, "[weight]", "WordPenalty0= 0.01", "PhraseDictionaryMemory0= 1"])
    treephrase.tune(ini, write("f", ["a"] * 9), write("e", ["y y y y"] * 9), tmp_path / "tuned.ini", optimizer="mert")
    assert ("WordPenalty0= 0.01" in read_lines(tmp_path / "tuned.ini")) == (value not in ("1", "yes"))


def test_read_config_applies_add_and_overwrite_sections_in_moses_order(write):
    text = """
    [weight-overwrite]
    T= x 5 WordPenalty0= 6
    [feature-add]
    Distortion
    [feature-overwrite]
    T table-limit=3
    [feature]
    WordPenalty
    PhraseDictionaryMemory name=T num-features=2 table-limit=9
    [weight]
    T= 1 2
    WordPenalty0= 3
    [weight-add]
    T= 7 8
    Distortion0= 4
    """
    config = read_config(write("moses.ini", text))
    assert config.weights == {"T": [1, 5], "WordPenalty0": [6], "Distortion0": [4]}
    assert [feature.name for feature in config.features] == ["WordPenalty0", "T", "Distortion0"]
    assert config.tables[0].arguments["table-limit"] == "3"
    assert not config.sections
