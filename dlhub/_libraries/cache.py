"""The disk cache: bytes under keys, in a folder that only this user can write.

Entries are code, so each folder and file is checked through the descriptor that is then used. No
function here raises: whatever goes wrong is a miss, or a write that didn't happen.
"""

import contextlib
import hashlib
import os
import re
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dlhub._base.environment import is_linux

VARIABLE = "DLHUB_CACHE_DIR"
MAX_BYTES = 2 << 30
# A key's first digit names its shard. Each has a share of the bound, so a write lists only one.
_SHARDS = "0123456789abcdef"
# An entry, or the draft of one. The folder may be shared with files that aren't ours to delete.
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?\.dlhub")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _File(NamedTuple):
    """One of a shard's files. They sort with the least recently used first."""

    used: int
    size: int
    name: str


def folder() -> Path | None:
    """Where the cache is, or None if it is off. The folder may not exist yet."""
    if not is_linux():
        return None
    if (chosen := os.environ.get(VARIABLE)) is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    import platformdirs

    with contextlib.suppress(RuntimeError):  # the user has no home
        if (default := platformdirs.user_cache_path("dlhub")).is_absolute():
            return default
    return None


def max_entry_bytes() -> int:
    """The size of the largest content that `write` keeps."""
    return MAX_BYTES // len(_SHARDS) - _CHECKSUM_BYTES


def read(key: str) -> bytes | None:
    """What was written under `key`, a SHA-256 in hex, if it is there whole and can be trusted."""
    with contextlib.suppress(OSError), _shard(key[0]) as shard:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # a FIFO would block
        with _private(f"{key}.dlhub", flags, shard) as entry:
            if not stat.S_ISREG(os.fstat(entry).st_mode):
                return None
            with open(entry, "rb", closefd=False) as file:
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(entry)
        return content if checksum == _checksum(key, content) else None
    return None


def write(key: str, content: bytes) -> None:
    """Store `content` in one step, and make room for it by deleting what was used longest ago."""
    if len(content) > max_entry_bytes():
        return
    draft = f"{key}.{uuid.uuid4().hex}.dlhub"
    with contextlib.suppress(OSError), _shard(key[0], create=True) as shard:
        _trim(shard, max_entry_bytes() - len(content))
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            # No fsync: the checksum finds what a crash has cut short.
            with open(os.open(draft, flags, 0o600, dir_fd=shard), "wb") as file:
                file.writelines([_checksum(key, content), content])
            os.replace(draft, f"{key}.dlhub", src_dir_fd=shard, dst_dir_fd=shard)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=shard)


def can_write(key: str) -> bool:
    """Whether it is worth preparing an entry for `key`."""
    with contextlib.suppress(OSError), _shard(key[0], create=True) as shard:
        return os.access(".", os.W_OK, dir_fd=shard)
    return False


def report() -> str:
    """The folder and its size, or why it isn't used."""
    if (root := folder()) is None:
        if not is_linux():
            return "off: it needs Linux"
        return f"off. Set {VARIABLE} to a folder to turn it on"
    files: list[_File] = []
    try:
        for name in _SHARDS:
            with contextlib.suppress(FileNotFoundError), _shard(name) as shard:
                files += _files(shard)
    except OSError as error:
        return f"{root} is not used: {error.strerror}. Set {VARIABLE} to a folder of your own"
    size = sum(file.size for file in files)
    count = f"{len(files)} {'entry' if len(files) == 1 else 'entries'}"
    return f"{root}: {count}, {size / 2**20:.1f} MiB of {MAX_BYTES >> 20} MiB"


@contextlib.contextmanager
def _shard(name: str, *, create: bool = False) -> Iterator[int]:
    if (root := folder()) is None:
        raise FileNotFoundError
    if create:
        root.mkdir(0o700, parents=True, exist_ok=True)
    flags = os.O_RDONLY | os.O_DIRECTORY
    with _private(str(root), flags, None) as parent:
        if create:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=parent)
        with _private(name, flags | os.O_NOFOLLOW, parent) as shard:
            yield shard


@contextlib.contextmanager
def _private(name: str, flags: int, parent: int | None) -> Iterator[int]:
    """A descriptor of a file or folder. Raises PermissionError if another user could change it."""
    descriptor = os.open(name, flags, dir_fd=parent)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid():
            raise PermissionError(0, "another user owns it")
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(0, "other users can write to it")
        yield descriptor
    finally:
        os.close(descriptor)


def _files(shard: int) -> Iterator[_File]:
    for name in filter(_OWN_FILE.fullmatch, os.listdir(shard)):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            status = os.stat(name, dir_fd=shard, follow_symlinks=False)
            yield _File(status.st_mtime_ns, status.st_size, name)


def _trim(shard: int, room: int) -> None:
    files = sorted(_files(shard))
    excess = sum(file.size for file in files) - room
    for file in files:
        if excess <= 0:
            return
        with contextlib.suppress(FileNotFoundError):
            os.unlink(file.name, dir_fd=shard)
        excess -= file.size


def _checksum(key: str, content: bytes) -> bytes:
    """It covers the key, so that an entry under another name is no hit."""
    found = hashlib.sha256(key.encode())
    found.update(content)
    return found.digest()
