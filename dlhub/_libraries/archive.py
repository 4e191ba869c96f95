"""One library's bytes: checked at once, and given to the system's loader when first needed."""

import _ctypes
import ctypes
import hashlib
import io
import itertools
import os
import struct
import weakref
from pathlib import Path
from typing import BinaryIO

from dlhub._base.aliases import RuntimeModule
from dlhub._base.environment import require_linux
from dlhub._base.errors import Error, OutOfMemoryError
from dlhub._base.extension import _native
from dlhub._base.ffi import ffi
from dlhub._base.locks import lock_that_delays_fork
from dlhub._kernels.runtime import (
    LAUNCHER_SYMBOL,
    connect_generated_code,
    keep_children_off_tvms_pool,
    load_cuda_runtime,
    load_runtime,
)
from dlhub._libraries import gpu, imports, manifest, weights
from dlhub._libraries.elf import Elf
from dlhub._libraries.scratch_folder import scratch_folder

_PREFIX = "__tvm_ffi_"
_RESERVED = ("_library_", "_metadata_", "_doc_")
_REGISTRATIONS = ("TVMFFIFunctionSetGlobal", "TVMFFITypeGetOrAllocIndex")

_archives: "weakref.WeakValueDictionary[object, Archive]" = weakref.WeakValueDictionary()
# Loaded code stays, since a result's deleter may live in it. Each such library loads only once.
_loaded_for_good: list["Archive"] = []
_loading = lock_that_delays_fork()
_spellings = itertools.count(1)


class Archive:
    """A shared library's bytes, what they export, its models' weights, and the loaded module."""

    def __init__(self, name: str, content: bytes, digest: str, path: str | None) -> None:
        remedy = "Pass dlhub.kernel a PrimFunc, or a function of tvm_ffi.load_module(path)"
        require_linux(f"opening {name} with dlhub.load or from a pickle", remedy)
        self.name, self._content, self.digest = name, content, digest
        elf = Elf(name, content)
        try:
            described, tree = elf.data(manifest.SYMBOL), elf.data(imports.SYMBOL)
            self.entries = None if described is None else manifest.decode(name, described)
            builds = [b for e in (self.entries or {}).values() for b in e["builds"].values()]
            places = [place for build in builds for place in build.get("weights", ())]
            self._has_weights = any("weights" in build for build in builds)
            self._weight_bytes = max((start + size for start, size in places), default=0)
            self.kinds = [] if tree is None else [m.kind for m in imports.unpack(tree)]
        except (AttributeError, KeyError, TypeError, ValueError, struct.error) as error:
            raise elf.damaged() from error
        defined = [text for text, symbol in elf.symbols.items() if symbol.section]
        exported = [text.removeprefix(_PREFIX) for text in defined if text.startswith(_PREFIX)]
        self.functions = sorted(name for name in exported if not name.startswith(_RESERVED))
        services = {text for text in elf.symbols if text.lstrip("_").startswith("TVMBackend")}
        # A barrier needs all of a loop's slices to run at once, which only TVM's pool promises.
        self._has_barriers = any("Barrier" in service for service in services)
        self.has_workspaces = any("Workspace" in service for service in services)
        self._shares_pool = LAUNCHER_SYMBOL in defined and not self._has_barriers
        self._needs_runtime = bool(
            services - {LAUNCHER_SYMBOL} or set(self.kinds) - {imports.LIBRARY}
        )
        # A copy would not find the libraries beside it, or would register its types a second time.
        self.registers = any(text.startswith(_REGISTRATIONS) for text in elf.symbols)
        self.path = path if elf.mentions_origin or self.registers else None
        self._module: RuntimeModule = None
        self.weights: weights.Block | None = None

    @property
    def _can_unload(self) -> bool:
        """Our own CPU models go with their weights: nothing that they return points into them."""
        entries = (self.entries or {}).values()
        devices = {device for entry in entries for device in entry["builds"]}
        return devices == {"cpu"} and (self._has_weights or imports.EXECUTABLE in self.kinds)

    @staticmethod
    def of(name: str, content: bytes, path: str | None = None, digest: str = "") -> "Archive":
        """From the bytes of a library's file."""
        found = _archives.get((digest, None)) or _archives.get((digest, path))
        return found or Archive.read(name, io.BytesIO(content), path)

    @staticmethod
    def read(name: str, file: BinaryIO, path: str | None) -> "Archive":
        """From an open file, unless this process has the same library already. Raises OSError."""
        code, size = weights.read_code(file)
        digest = hashlib.sha256(code).hexdigest()
        if found := _archives.get((digest, None)) or _archives.get((digest, path)):
            return found
        archive = Archive(name, code, digest, path)
        if archive._has_weights:
            if size is None or size < archive._weight_bytes:
                raise Error(
                    f"{name} is truncated or damaged: its weights are missing. Copy or save it "
                    "again, and keep tools such as strip and patchelf away from it"
                )
            try:
                archive.weights = weights.read_weights(file, code, size)
            except MemoryError as error:
                raise OutOfMemoryError(
                    f"{name}: its {size} bytes of weights do not fit in memory. Free some, or make "
                    "the file read-only, so that it is mapped"
                ) from error
        return _archives.setdefault((digest, archive.path), archive)

    def gpu_requirements(self) -> manifest.Record:
        tree = Elf(self.name, self._content).data(imports.SYMBOL)
        modules = [] if tree is None else imports.unpack(tree)
        device_code = (module.content for module in modules if module.kind == imports.CUDA)
        return gpu.unrecorded_requirements(self._content, device_code)

    def module(self) -> RuntimeModule:
        with _loading:
            if self._module is None:
                self._load_runtimes()
                self._module = self._load()
                if not self._can_unload:
                    _loaded_for_good.append(self)
            return self._module

    def _load_runtimes(self) -> None:
        try:
            if self._needs_runtime:  # without it the library loads, and crashes when called
                load_runtime()
        except Error as error:
            raise Error(f"{self.name} needs TVM's runtime. {error}") from error
        try:
            if imports.CUDA in self.kinds:
                load_cuda_runtime()
        except Error as error:
            raise Error(
                f"{self.name} holds CUDA modules, which TVM loads before any call. {error}. "
                "Code that doesn't need them can be saved in a file of its own"
            ) from error

    def _load(self) -> RuntimeModule:
        # The loader answers a path that it has seen with the old code, so each load has a new one.
        path = Path(self.path or "")
        if path.suffix == ".so" and path.is_file() and path.read_bytes() == self._content:
            return self._open(f"{path.parent}{'/.' * next(_spellings)}/{path.name}")
        with scratch_folder(f"loading {self.name}") as folder:
            copy = folder / f"{self.digest}.so"
            copy.write_bytes(self._content)
            return self._open(str(copy))

    def _open(self, path: str) -> RuntimeModule:
        connect_generated_code()
        try:
            library = ctypes.CDLL(path)  # it binds every symbol now; tvm_ffi would exit at a use
            module = ffi().load_module(path, keep_module_alive=not self._can_unload)
        except (OSError, RuntimeError, ValueError) as error:
            if os.statvfs(path).f_flag & os.ST_NOEXEC:
                raise Error(
                    f"{self.name} can't be loaded: {Path(path).parent} is on a file system that is "
                    "mounted noexec. Start Python with TMPDIR set to a folder that allows code"
                    + ", and keep the library in one too"
                    * bool(self.path)
                ) from error
            raise Error(
                f"{self.name} can't be loaded: {str(error).replace(f'{path}: ', '')}. Load or "
                "install what it depends on first, or build it again with this version of TVM"
            ) from error
        if self._shares_pool:
            ctypes.c_void_p.in_dll(library, LAUNCHER_SYMBOL).value = _native.parallel_launcher()
        elif self._has_barriers:
            keep_children_off_tvms_pool()
        if self._can_unload:
            _ctypes.dlclose(library._handle)  # the module has a handle of its own
        return module

    @property
    def parts(self) -> tuple[str, bytes, str | None, str]:
        """What `of` makes it from."""
        block = None if self.weights is None else [self.weights.data]
        content = b"".join(weights.file_pieces(self._content, block))
        return self.name, content, self.path, self.digest
