"""Links compiled kernels and models into the bytes of one shared library."""

import ctypes
import errno
import hashlib
import os
import resource
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlhub._base.aliases import RuntimeModule
from dlhub._base.errors import Error
from dlhub._base.ffi import ffi
from dlhub._compiler.cuda import device_code
from dlhub._compiler.models.weights import ModelWeight, bytes_of, digest
from dlhub._kernels.models.weights import offsets
from dlhub._libraries import imports, manifest
from dlhub._libraries.imports import CUDA, EXECUTABLE, LIBRARY, Module
from dlhub._libraries.manifest import Record
from dlhub._libraries.scratch_folder import scratch_folder
from dlhub._libraries.weights import Bytes, file_pieces

_MAX_REPORT = 2000
_MFD_CLOEXEC = 1
# A tool's report of a lack of room. Past a limit on files' sizes, a signal ends it.
_NO_ROOM = {os.strerror(code): code for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)}
_NO_ROOM["File size limit exceeded"] = errno.EFBIG
_STANDALONE = Path(__file__).absolute().with_name("cpu") / "standalone.c"
_DEVICE_TABLE = Path(__file__).absolute().parent.with_name("native") / "device" / "table.h"
# The linker reads the constant from a file, so no name or signature is ever source code.
_CONSTANT = """
.section .rodata
.balign 64
.globl {symbol}
.type {symbol}, %object
{symbol}:
.incbin "{symbol}"
.size {symbol}, . - {symbol}
"""
# Another library that is loaded globally may have functions of the same names.
_OWN_FUNCTIONS = ["-Xlinker", "-Bsymbolic-functions"]
_NO_EXECUTABLE_STACK = '.section .note.GNU-stack, "", %progbits\n'


@dataclass(frozen=True)
class Part:
    """One kernel or model, compiled for one device type."""

    module: RuntimeModule  # TVM's, with its imports. None if `objects` take its place
    record: Record
    weights: Sequence[ModelWeight] | None = None  # a model's, if its function takes them
    objects: Sequence[bytes] = ()


@dataclass(frozen=True)
class Compiled:
    """One member of a library: its manifest entry, and its code for each device type."""

    entry: Record  # all but its builds
    parts: Mapping[str, Part]


def link(members: Mapping[str, Compiled]) -> Iterator[Bytes]:
    """The pieces of the library's file. It is linked now, but its weights are laid out lazily."""
    with scratch_folder("saving or pickling") as folder:
        linker = _Linker(folder)
        is_lone = sum(len(member.parts) for member in members.values()) == 1
        entries = {}
        for name, member in members.items():
            builds = {device: linker.add(part, is_lone) for device, part in member.parts.items()}
            entries[name] = member.entry | {"builds": builds}
        weights = linker.weights
        code = linker.finish(manifest.encode(entries, _hash_of(weights)), is_lone)
    laid_out = (bytes_of(weight.laid_out()) for weight in weights or ())
    return file_pieces(code, None if weights is None else laid_out)


def _hash_of(weights: Sequence[ModelWeight] | None) -> str | None:
    if weights is None:
        return None
    parts = [(digest(each.tensor), each.dimension, each.shape) for each in weights]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def link_for_this_process(objects: Sequence[bytes]) -> bytes | None:
    """A bare library of object files, or None if there is no C compiler that works."""
    with scratch_folder("compiling") as folder:
        names = [f"part{number}.o" for number in range(len(objects))]
        for name, content in zip(names, objects, strict=True):
            (folder / name).write_bytes(content)
        # No start files or libraries but these, whatever flags CC has.
        inputs = ["-nostdlib", *names, "-lm", "-lc", "-lgcc", "-Xlinker", "-Bsymbolic"]
        try:
            _run([*_c_compiler(), "-shared", "-o", "code.so", *inputs], folder)
        except Error:
            return None
        return (folder / "code.so").read_bytes()


def has_c_compiler() -> bool:
    try:
        return bool(_c_compiler())
    except (Error, ValueError):  # the second is for a CC with an open quote
        return False


def object_files(module: RuntimeModule) -> list[bytes]:
    """The host code of a module and of its imports."""
    return [_object_code(host) for host in _modules_of(module, "llvm")]


class _Linker:
    """The object files and modules of one library, gathered in a scratch folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._objects: list[str] = []
        self._executables: list[Module] = []
        self._device_code: list[Module] = []
        self._constants: list[str] = []
        self._is_for_gpu = False
        self.weights: list[ModelWeight] | None = None  # those of all its models

    def add(self, part: Part, is_lone: bool) -> Record:
        self._is_for_gpu |= "architecture" in part.record
        for content in part.objects or object_files(part.module):
            (self._folder / self._new_object()).write_bytes(content)
        record = dict(part.record)
        if part.weights is not None:
            record["weights"] = self._add_weights(part.weights)
        if part.objects:
            return record
        sources = [module.inspect_source("cuda") for module in _modules_of(part.module, CUDA)]
        for module in _serialized(part.module):
            if module.kind == EXECUTABLE:
                record["module"] = [] if is_lone else [len(self._executables)]
                self._executables.append(module)
            elif module.kind == CUDA:
                content, source = bytes(module.content), sources.pop(0)
                record |= self._add_device_code(content, source, record["architecture"])
            elif module.kind != LIBRARY:
                raise Error(
                    f"save: a model may hold Relax, CPU and CUDA code, got a {module.kind} module. "
                    "Export it with TVM's export_library, and dlhub.load that"
                )
        return record

    def finish(self, described: bytes, is_lone: bool) -> bytes:
        self._new_constant(manifest.SYMBOL).write_bytes(described)
        if self._executables or self._device_code:
            tree = imports.pack(self._import_tree(is_lone))
            self._new_constant(imports.SYMBOL).write_bytes(tree)
        assembly = "".join(_CONSTANT.format(symbol=symbol) for symbol in self._constants)
        (self._folder / "constants.s").write_text(assembly + _NO_EXECUTABLE_STACK)
        _run([*_c_compiler(), "-c", "-O1", "-fPIC", "constants.s", str(_STANDALONE)], self._folder)
        inputs = ["constants.o", "standalone.o", *self._objects, "-lm", *_OWN_FUNCTIONS]
        if self._is_for_gpu:
            inputs += [
                "-O1",
                "-fPIC",
                "-D_GNU_SOURCE",
                "-pthread",
                "-ldl",
                "-xc",
                str(_DEVICE_TABLE),
            ]
        _run([*_c_compiler(), "-shared", "-o", "library.so", *inputs], self._folder)
        return (self._folder / "library.so").read_bytes()

    def _import_tree(self, is_lone: bool) -> list[Module]:
        """The root leads to each executable, and they lead to the machine code that they call.

        A lone model is the root, where TVM's own VirtualMachine expects it.
        """
        has_root = bool(self._executables) and not is_lone
        code = has_root + len(self._executables)
        return [
            *([Module(LIBRARY, imports=range(1, code + 1))] if has_root else []),
            *(executable._replace(imports=[code]) for executable in self._executables),
            Module(LIBRARY, imports=range(code + 1, code + 1 + len(self._device_code))),
            *self._device_code,
        ]

    def _add_device_code(self, content: bytes, source: str, architecture: str) -> Record:
        """TVM stores a format, the functions and then the code: source, if it has found no GPU."""
        code = device_code.single_image(device_code.compile_source(source, architecture))
        head, tail = imports.counted(b"cuda"), imports.counted(source.encode())
        if content.startswith(head):
            functions = content.removeprefix(head).removesuffix(tail)
            kind, image = (b"cubin", code.binary) if code.binary else (b"ptx", code.ptx)
            content = imports.counted(kind) + functions + imports.counted(image)
        self._device_code.append(Module(CUDA, content))
        is_ours = content.endswith(code.binary or code.ptx)  # the user may have their own compiler
        return device_code.requirements(code) if is_ours else {}

    def _add_weights(self, weights: Sequence[ModelWeight]) -> list[tuple[int, int]]:
        """Where each will lie among the library's weights, and its size."""
        self.weights = [*(self.weights or ()), *weights]
        sizes = [weight.nbytes for weight in self.weights]
        return list(zip(offsets(sizes), sizes, strict=False))[len(sizes) - len(weights) :]

    def _new_constant(self, symbol: str) -> Path:
        """The file that is to hold its bytes."""
        self._constants.append(symbol)
        return self._folder / symbol

    def _new_object(self) -> str:
        self._objects.append(f"part{len(self._objects)}.o")
        return self._objects[-1]


def _run(command: Sequence[str], folder: Path) -> None:
    settings = os.environ | {"LC_ALL": "C", "TMPDIR": str(folder)}
    try:
        done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, check=False)
    except OSError as error:
        raise Error(f"{command[0]} can't be run: {error.strerror}. Check it, or CC") from error
    if done.returncode:
        report = (done.stdout + done.stderr).decode(errors="replace").strip()[-_MAX_REPORT:]
        for words, code in _NO_ROOM.items():
            if words in report:
                raise OSError(code, os.strerror(code))
        raise Error(
            f"{Path(command[0]).name} could not build the library:\n{report}\n"
            "Change what it objects to, or the target"
        )


def _object_code(module: RuntimeModule) -> bytes:
    """LLVM ends the process if a write fails, so it writes to memory, and only what will fit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Assembly is longer than its machine code, apart from some tables.
    if limit != resource.RLIM_INFINITY and limit < len(module.inspect_source("s")) + (1 << 16):
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    # conda's Python is built without `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"dlhub", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "rb") as file:
        module.write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        return file.read()


def _modules_of(module: RuntimeModule, kind: str) -> list[RuntimeModule]:
    found = [module] if module.kind == kind else []
    return found + [inner for child in module.imports for inner in _modules_of(child, kind)]


def _serialized(module: RuntimeModule) -> list[Module]:
    if module.kind == "llvm" and not module.imports:
        return []
    packed = ffi().get_global_func("runtime.ModulePackImportsToTensor")(module)
    return imports.unpack(packed.numpy().data)


def _c_compiler() -> list[str]:
    for candidate in (os.environ.get("CC", ""), "cc", "gcc", "clang"):
        if (words := shlex.split(candidate)) and (program := shutil.which(words[0])):
            return [os.path.abspath(program), *words[1:]]
    raise Error(
        "saving or pickling a kernel needs a C compiler to link with, and there is no cc on PATH. "
        "Install gcc or clang, or set CC"
    )
