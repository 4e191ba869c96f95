"""Saving, pickling and loading where the file system is in the way."""

import contextlib
import errno
import os
import pickle
import resource
import stat
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest

import dlhub
from dlhub._libraries import archive
from support import kernels

X = np.ones(3, np.float32)


def add():
    return dlhub.kernel(kernels.add(), target="llvm")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("failures") / "add.so"
    dlhub.save(path, {"add": add()})
    return path.read_bytes()


@pytest.fixture
def path(tmp_path, library):
    """A library that no other test has loaded."""
    (tmp_path / "add.so").write_bytes(library + bytes(tmp_path))
    return tmp_path / "add.so"


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def refusals(path, kernel):
    """What saving, pickling and loading say. The old file must stay, with nothing beside it."""
    before, messages = path.read_bytes(), []
    for attempt in (
        lambda: dlhub.save(path, {"add": kernel}),
        lambda: pickle.dumps(kernel),
        lambda: dlhub.load(path),
    ):
        with pytest.raises(dlhub.Error) as raised:
            attempt()
        messages.append(str(raised.value))
    assert path.read_bytes() == before
    assert not list(path.parent.glob(".*"))
    return messages


def test_a_full_temporary_folder_is_named_and_nothing_is_lost(path, monkeypatch):
    kernel = add()

    def into_a_full_folder(file, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", into_a_full_folder)
        for message in refusals(path, kernel):
            assert f"folder {tempfile.gettempdir()}: No space left on device" in message
    assert pickle.loads(pickle.dumps(kernel))(X, X).tolist() == [2, 2, 2]
    assert dlhub.load(path).add(X, X).tolist() == [2, 2, 2]


def test_a_folder_that_fills_up_under_the_linker(path, monkeypatch):
    monkeypatch.setenv("CC", "sh -c 'echo ld: final link failed: No space left on device; exit 1'")
    with pytest.raises(dlhub.Error, match=f"temporary folder .*{os.strerror(errno.ENOSPC)}"):
        dlhub.save(path, {"add": add()})


def test_a_limit_on_the_size_of_files_does_not_end_the_process(path):
    kernel = add()
    with files_of_at_most(2000):
        messages = refusals(path, kernel)
    assert all("File too large" in message and "ulimit -f" in message for message in messages)
    with files_of_at_most(1 << 30):
        dlhub.save(path, {"add": kernel})


def test_a_missing_temporary_folder_is_named(path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(path.parent / "gone"))
    assert all("gone: No such file" in message for message in refusals(path, add()))


def test_a_noexec_temporary_folder_is_named(path, monkeypatch):
    def refuse(file):
        raise OSError(f"{file}: failed to map segment from shared object")

    # Mounting one takes root, so this stands in for what the system says of it.
    monkeypatch.setattr(archive.ctypes, "CDLL", refuse)
    monkeypatch.setattr(os, "statvfs", lambda _: types.SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(dlhub.Error, match=r"mounted noexec.*TMPDIR"):
        dlhub.load(path)


@pytest.mark.parametrize("mode", [0o600, 0o755, 0o440])
def test_saving_keeps_the_mode_and_a_link(path, mode):
    path.chmod(mode)
    os.utime(path, (0, 0))
    (link := path.with_name("link.so")).symlink_to(path)
    dlhub.save(link, {"other": add()})
    assert (stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == (mode, True)
    assert path.stat().st_mtime > 0
    assert list(dlhub.load(path)) == ["other"]


def test_a_new_file_has_the_usual_mode(path):
    dlhub.save(new := path.with_name("new.so"), {"add": add()})
    assert new.stat().st_mode == path.stat().st_mode


def test_a_fifo_is_left_alone(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo.so")
    with pytest.raises(dlhub.Error, match="must be a regular file, got a FIFO"):
        dlhub.save(fifo, {"add": add()})
    with pytest.raises(dlhub.Error, match="got a FIFO"):
        dlhub.load(fifo)
    assert fifo.is_fifo()


def test_a_loop_of_links_is_named(tmp_path):
    (loop := tmp_path / "loop.so").symlink_to(loop)
    for file in (loop, loop / "inner.so"):
        with pytest.raises(dlhub.Error, match="Too many levels of symbolic links"):
            dlhub.save(file, {"add": add()})
        with pytest.raises(dlhub.Error, match="Too many levels of symbolic links"):
            dlhub.load(file)
    assert loop.is_symlink()
