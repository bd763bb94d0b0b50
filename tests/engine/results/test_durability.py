"""Stored results are synced to disk, and a resume rejects corrupt adversarial files."""

import errno
import os
import sys
import threading
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from fissure.engine.core import files
from fissure.engine.core.errors import StorageError
from fissure.engine.results.result import Result
from fissure.engine.results.store import RunStore

CORRUPTIONS = {
    "zeroed": lambda content, other_content: bytes(len(content)),
    "zeroed tail": lambda content, other_content: content[:-40] + bytes(40),
    "truncated": lambda content, other_content: content[:-1],
    "one bit": lambda content, other_content: content[:150] + bytes([content[150] ^ 1]) + content[151:],
    "replaced": lambda content, other_content: other_content.ljust(len(content), b"\0")[: len(content)],
}


@pytest.fixture
def synced_inodes(monkeypatch):
    inodes, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: inodes.append(os.fstat(fd).st_ino) or fsync(fd))
    return inodes


def add_success(store, index):
    return store.add_result(index, b"digest", Result(str(index), 0, "fooled"), b"content", ".png")


@pytest.mark.parametrize("pixel_type", ["uint8", "float"])
def test_corrupt_adversarial_file_is_regenerated(small_run, pixel_type):
    paths = [
        small_run.output_directory / result.file
        for result in small_run.run(pixels=pixel_type).results
        if result.file
    ]
    for path, corrupt_content in zip(paths, CORRUPTIONS.values(), strict=False):
        path.write_bytes(corrupt_content(path.read_bytes(), paths[-1].read_bytes()))
    assert len(paths) > len(CORRUPTIONS)
    small_run.assert_resumes(pixels=pixel_type)


@pytest.mark.skipif(os.name != "posix", reason="syncs directories")
def test_every_success_is_synced_before_the_summary(small_run, synced_inodes):
    run = small_run.run()
    paths = [small_run.output_directory / result.file for result in run.results if result.file]
    paths += [small_run.output_directory / "adversarial", small_run.output_directory / "results.csv"]
    summary_index = synced_inodes.index((small_run.output_directory / "summary.json").stat().st_ino)
    assert {path.stat().st_ino for path in paths} <= set(synced_inodes[:summary_index])


def test_results_are_committed_in_groups_without_a_flush(tmp_path, monkeypatch):
    synced_names, all_added, journal_synced = [], threading.Event(), threading.Event()

    def sync_file(path):
        assert all_added.wait(30)  # `add_result` must not block on `sync_file`
        synced_names.append(Path(path).name)
        if len(set(synced_names)) == 51 and path.name == "run.sqlite-wal" and path.exists():
            journal_synced.set()

    monkeypatch.setattr(files, "SYNC_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(files, "sync_file", sync_file)
    store = RunStore(tmp_path, {})
    for index in range(50):
        add_success(store, index)
    all_added.set()
    assert journal_synced.wait(30)
    store.close()
    assert synced_names.count("run.sqlite-wal") <= 2


@pytest.mark.skipif(sys.platform != "linux", reason="uses syncfs")
def test_large_commit_group_uses_one_syncfs_call(tmp_path, monkeypatch, synced_inodes):
    monkeypatch.setattr(files, "SYNC_INTERVAL_SECONDS", 3600)
    with closing(RunStore(tmp_path, {})) as store:
        synced_inodes.clear()
        for index in range(1000):
            add_success(store, index)
        with mock.patch.object(files, "sync_file_system", wraps=files.sync_file_system) as sync_file_system:
            store.flush()
    sync_file_system.assert_called_once_with(tmp_path)
    assert synced_inodes == []


def test_failed_sync_raises_storage_error(small_run, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(StorageError, match="No space left"):
            small_run.run()
    assert not (small_run.output_directory / "summary.json").exists()
    small_run.assert_resumes()
