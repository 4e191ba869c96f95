"""A job's machine code, and its way into the disk cache and back.

TVM's JIT can't load an object file, so code for this process is linked into a shared library. The
process that compiles it runs that library too: LLVM does its work once, and a hit gives the same
bits as a miss. With no C compiler to link with, the entry holds optimized LLVM IR for the JIT.
"""

import _ctypes
import contextlib
import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from dlhub._base.aliases import RuntimeModule
from dlhub._base.errors import Error
from dlhub._base.ffi import ffi
from dlhub._compiler.jobs import Job, JobKind
from dlhub._compiler.linking import has_c_compiler, link_for_this_process, object_files
from dlhub._compiler.remembering import keep, recall
from dlhub._kernels.program import Build
from dlhub._kernels.runtime import connect_generated_code
from dlhub._libraries import cache
from dlhub._libraries.manifest import Record
from dlhub._libraries.scratch_folder import scratch_folder

_FAILURES = (Error, OSError, RuntimeError, ValueError)


@dataclass(frozen=True)
class Code:
    """Machine code. While something holds it, every job with the same key gets this one."""

    module: RuntimeModule  # None if `objects` take its place
    build: Build
    record: Record  # what the manifest says of the device code inside it
    objects: Sequence[bytes] = ()  # the object files of code that is to be linked


class _Entry(NamedTuple):
    """A `Code` as the cache holds it."""

    suffix: Literal["o", "so", "ll"]
    files: Sequence[bytes]
    build: Build
    record: Record


def fetched(key: str) -> Code | None:
    """The code that the cache has for a build's key, if this process can load it."""
    if (entry := recall(key)) is not None:
        with contextlib.suppress(*_FAILURES):
            return _opened(entry)
    return None


def can_link(key: str | None) -> bool:
    """Whether `stored` should be able to make object files into code for this process."""
    return key is not None and cache.can_write(key) and has_c_compiler()


def stored(key: str | None, job: Job, code: Code) -> Code:
    """Write newly generated code to the cache if that can be done, and give the code to use."""
    # TVM's runtime holds the device code of the first, and only TVM can serialize the second.
    needs_module = code.build.on_runtime or (job.to_link and job.kind is JobKind.VM_MODEL)
    if key is None or needs_module or not cache.can_write(key):
        return code
    try:
        entry = _entry(job, code)
        code = code if entry.suffix == "ll" else _opened(entry)
    except _FAILURES:  # no room, a folder that is mounted noexec, or a symbol that only the JIT has
        return code
    keep(key, entry)
    return code


def _entry(job: Job, code: Code) -> _Entry:
    entry = _Entry("o", code.objects, code.build, code.record)
    if job.to_link or has_c_compiler():
        entry = entry._replace(files=code.objects or object_files(code.module))
        if job.to_link:
            return entry
        if (library := link_for_this_process(entry.files)) is not None:
            return entry._replace(suffix="so", files=[library])
    if code.module is None:
        raise Error("the pieces can't be linked")
    return entry._replace(suffix="ll", files=[code.module.inspect_source("ll").encode()])


def _opened(entry: _Entry) -> Code:
    """It loads a private copy of the bytes that were checked, so the cache may change meanwhile."""
    code = Code(None, entry.build, entry.record)
    if entry.suffix == "o":
        return replace(code, objects=entry.files)
    connect_generated_code()
    with scratch_folder("loading code") as folder, contextlib.ExitStack() as stack:
        (path := folder / f"code.{entry.suffix}").write_bytes(*entry.files)
        if entry.suffix == "so":  # it binds every symbol now; tvm_ffi would exit at a use
            stack.callback(_ctypes.dlclose, ctypes.CDLL(str(path))._handle)
        return replace(code, module=ffi().load_module(path, keep_module_alive=False))
