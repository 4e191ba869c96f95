"""A build's key: a hash of everything that its machine code depends on.

Builds with the same key are interchangeable, in this process or in any other. A key changes with
dlhub itself, so it is no name for a kernel in stored data. `Program.fingerprint` is that.
"""

import hashlib
import os
from pathlib import Path

import tvm
import tvm_ffi
from tvm import ir
from tvm.target import codegen

from dlhub._base.errors import Error
from dlhub._compiler.cuda import device_code
from dlhub._compiler.cuda.toolkits import find_compiler
from dlhub._compiler.jobs import Job
from dlhub._compiler.tir.nodes import find
from dlhub._cuda import driver

_NVCC_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")


def build_key(job: Job, module: tvm.IRModule) -> str | None:
    """The key of `job`'s code under the current PassContext, or None if it can have none.

    `module` stands for the program, and holds only PrimFuncs: see `compile.compiled`.
    """
    if job.on_gpu and _has_users_hook():
        return None
    try:
        program, cuda = _program(module), job.on_gpu and _cuda_tools(job)
    except (Error, RuntimeError):  # no CUDA compiler, or IR that TVM can't print. It may yet build
        return None
    versions = tvm.__version__, tvm_ffi.__version__, codegen.llvm_version_major()
    context = tvm.transform.PassContext.current()
    settings = context.opt_level, sorted(context.config.items())
    ingredients = job, program, settings, _OWN_SOURCE, versions, cuda
    return hashlib.sha256(repr(ingredients).encode()).hexdigest()


def source_hash(package: Path) -> str:
    """A hash of a package's source files. Unlike its version, it follows a checkout's edits."""
    found = hashlib.sha256()
    for path in sorted(package.rglob("*.*")):
        if path.suffix in (".py", ".c", ".cpp", ".h") and path.is_file():
            found.update(bytes(path.relative_to(package)))
            found.update(hashlib.sha256(path.read_bytes()).digest())
    return found.hexdigest()


# Read as the compiler is imported, since an edit that comes later doesn't reach this process.
_OWN_SOURCE = source_hash(Path(__file__).parents[1])


def _program(module: tvm.IRModule) -> object:
    """The script omits a constant array's values, and tidies the names that messages quote."""
    functions = [function for _, function in module.functions_items()]
    names = [variable.name for variable in dict.fromkeys(find(functions, ir.Var))]
    return module.script(), tvm_ffi.structural_hash(functions, map_free_vars=True), names


def _cuda_tools(job: Job) -> object:
    compiler = find_compiler(str(job.target.attrs["arch"]))
    return (
        str(compiler),
        compiler.path.stat().st_mtime_ns,  # its version omits the patch level
        compiler.has_tensor_core_headers,
        [os.environ.get(name) for name in _NVCC_FLAGS],
        driver.installed_version(),  # it decides between PTX and a cubin
    )


def _has_users_hook() -> bool:
    """Whether a function of the user's edits or compiles the CUDA source. It could do anything."""
    editor = tvm_ffi.get_global_func("tvm_callback_cuda_postproc", allow_missing=True)
    return editor is not None or device_code.users_compiler() is not None
