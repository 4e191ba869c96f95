"""The disk cache as a store: it gives back only what this user wrote, whole, and never raises."""

import hashlib
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from dlhub._libraries import cache


def key(number, shard="a"):
    return shard + hashlib.sha256(bytes(number)).hexdigest()[1:]


def files(folder):
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


@pytest.fixture
def entry(cache_folder):
    cache.write(key(0), b"content")
    assert cache.read(key(0)) == b"content"
    return files(cache_folder)[0]


def test_it_is_in_the_users_cache_folder_and_private(tmp_path, monkeypatch):
    monkeypatch.delenv("DLHUB_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.report() == f"{tmp_path}/dlhub: 0 entries, 0.0 MiB of 2048 MiB"
    assert not os.listdir(tmp_path)
    mask = os.umask(0)
    try:
        cache.write(key(0), bytes(1 << 20))
    finally:
        os.umask(mask)
    assert cache.report() == f"{tmp_path}/dlhub: 1 entry, 1.0 MiB of 2048 MiB"
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0, 0, 0]


def test_an_empty_variable_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.setenv("DLHUB_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    cache.write(key(0), b"content")
    assert (cache.read(key(0)), os.listdir(tmp_path)) == (None, [])
    assert cache.report().startswith("off")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(entry, damage):
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read(key(0)) is None
    cache.write(key(0), b"again")
    assert cache.read(key(0)) == b"again"


def test_an_entry_counts_only_as_a_plain_file_under_its_own_name(entry):
    moved = entry.rename(entry.with_name(f"{key(1)}.dlhub"))
    assert cache.read(key(1)) is None
    for make in (lambda: entry.symlink_to(moved), lambda: os.mkfifo(entry, 0o600)):
        make()
        assert cache.read(key(0)) is None
        entry.unlink()


@pytest.mark.parametrize("bit", [0o020, 0o002])
@pytest.mark.parametrize("level", range(3), ids=["entry", "shard", "folder"])
def test_what_others_can_write_is_not_used(entry, level, bit):
    path = [entry, *entry.parents][level]
    path.chmod(path.stat().st_mode | bit)
    assert cache.read(key(0)) is None
    if level:
        cache.write(key(1), b"content")
        assert files(entry.parent) == [entry]
        assert "is not used: other users can write to it" in cache.report()


def test_what_another_user_owns_is_not_used(entry, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    cache.write(key(1), b"content")
    assert (cache.read(key(0)), files(entry.parent)) == (None, [entry])
    assert "is not used: another user owns it" in cache.report()


def test_a_write_that_finds_no_room_leaves_nothing(entry):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        cache.write(key(0), bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (cache.read(key(0)), files(entry.parent)) == (b"content", [entry])


def test_what_was_used_longest_ago_goes_and_other_files_stay(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 16 * 3500)
    for number in range(3):
        cache.write(key(number), bytes(1000))
        os.utime(cache_folder / "a" / f"{key(number)}.dlhub", (number + 1, number + 1))
    (notes := cache_folder / "a" / "notes.txt").write_bytes(bytes(9000))
    os.utime(notes, (0, 0))
    cache.read(key(0))
    cache.write(key(3), bytes(1000))
    cache.write(key(4), bytes(4000))  # too large to keep, so it displaces nothing
    assert [number for number in range(5) if cache.read(key(number))] == [0, 2, 3]
    assert notes.exists()


def test_racing_writers_never_show_a_part_of_an_entry(cache_folder):
    contents = [bytes([number]) * 200_000 for number in range(4)]

    def race(content):
        for _ in range(20):
            cache.write(key(0), content)
            assert cache.read(key(0)) in contents

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, contents))
    assert len(files(cache_folder)) == 1
