"""The array cache detects corruption, cleans up after itself, and deletes nothing else."""

import os
import shutil
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from moses_integration.runtime import array_cache
from moses_integration.runtime.filesystem import create_locked_directory


class Index(NamedTuple):
    ids: np.ndarray


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TREEPHRASE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(array_cache, "_MIN_SOURCE_BYTES", 0)
    return array_cache.get_cache_directory()


@pytest.fixture
def load_index(write, cache_directory):
    """Return a function that loads an index through the cache, verifies it, and returns whether it was built."""
    source = write("table", "text")

    def load(settings=()):
        build = mock.Mock(return_value=Index(np.arange(2000)))
        assert array_cache.load_or_build(Index, build, [source], settings).ids.tolist() == list(range(2000))
        return build.called

    return load


@pytest.mark.parametrize("name", ["ids.npy", ".treephrase-entry.json"])
def test_entry_modified_in_place_is_rebuilt(load_index, cache_directory, name):
    assert load_index()
    (file,) = cache_directory.glob(f"Index-*/{name}")
    with file.open("r+b") as stream:
        stream.seek(-16, os.SEEK_END)
        stream.write(bytes(16))
    assert [load_index(), load_index()] == [True, False]


def test_arrays_are_hashed_only_after_their_signature_changes(load_index, cache_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(array_cache, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    load_index()
    with mock.patch("hashlib.file_digest", side_effect=AssertionError):
        assert not load_index()
    shutil.copytree(cache_directory.rename(tmp_path / "backup"), cache_directory)
    assert not load_index()
    with mock.patch("hashlib.file_digest", side_effect=AssertionError):
        assert not load_index()


def test_eviction_keeps_foreign_files(load_index, cache_directory, write, monkeypatch):
    monkeypatch.setattr(array_cache, "_MAX_CACHE_BYTES", 0)
    load_index()
    (entry,) = cache_directory.glob("Index-*")
    names = ["en-fr", "partial-run", f"Index-{'0' * 32}", entry.name]
    foreign_files = [write(f"cache/models/{name}/weights.npy", "private") for name in names]
    for file in foreign_files:
        os.utime(file.parent, (0, 0))
    load_index("other settings")
    assert all(file.exists() for file in foreign_files)
    assert not (entry / "ids.npy").exists()


def test_partial_entry_of_killed_process_is_removed(load_index, cache_directory):
    with create_locked_directory(cache_directory, "partial-") as active:
        abandoned = shutil.copytree(active, cache_directory / "partial-killed")
        load_index()
        assert (active.exists(), abandoned.exists()) == (True, False)


@pytest.mark.parametrize("has_home", [True, False])
def test_cache_is_optional(load_index, write, monkeypatch, has_home):
    monkeypatch.delenv("TREEPHRASE_CACHE")
    unwritable = write("home", "") / "cache"
    locate = mock.Mock(return_value=unwritable, side_effect=None if has_home else RuntimeError("no home directory"))
    monkeypatch.setattr(array_cache, "user_cache_path", locate)
    assert [load_index(), load_index()] == [True, True]
    assert array_cache.write_cache_file("parsers", ".bin", b"content").read_bytes() == b"content"
