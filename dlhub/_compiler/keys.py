"""Keys: hashes of everything that a build, or the result of an earlier step, depends on.

Builds with the same key are interchangeable, in this process or in any other. A key changes with
dlhub itself, so it is no name for a kernel in stored data. `Program.fingerprint` is that.
"""

import functools
import hashlib
import os
import platform
import re
from pathlib import Path

import tvm
import tvm_ffi
from tvm import ir
from tvm.target import codegen

from dlhub._base.errors import Error
from dlhub._base.extension import _native
from dlhub._base.ffi import ffi
from dlhub._compiler import patches
from dlhub._compiler.cuda import device_code
from dlhub._compiler.cuda.toolkits import find_compiler
from dlhub._compiler.jobs import Job
from dlhub._compiler.printing import chosen_passes
from dlhub._compiler.tir.aliases import IrNode
from dlhub._compiler.tir.nodes import find
from dlhub._cuda import driver
from dlhub._libraries import cache

# The parts of TVM that lead from TIR to code, and those that only lead to TIR.
_BACK_END = patches.Namespaces("tvm", "ir", "s_tir", "sym", "te", "tirx")
_FRONT_END = patches.Namespaces("tvm", "relax", "topi")
_NVCC_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
_LOWERING_RULES = [
    f"{target}.{rule}"
    for target in ("default", "llvm", "llvm.aarch64", "cuda", "cuda.fastmath")
    for rule in ("FLowerIntrinsic", "FLegalize")
]


def build_key(job: Job, module: tvm.IRModule) -> str | None:
    """The key of `job`'s code under the current PassContext, or None if it can have none.

    `module` stands for the program, and holds only PrimFuncs: see `compile.compiled`.
    """
    if (settings := settings_of(job, module)) is None:
        return None
    try:
        return _hash(settings, _program(module))
    except RuntimeError:  # IR that TVM can't print. It may yet build
        return None


def settings_of(job: Job, module: tvm.IRModule) -> object:
    """What decides `job`'s code besides its program. None if code of the user's takes part."""
    if _BACK_END.have_patch() or _has_users_rule(module) or (job.on_gpu and _has_users_hook()):
        return None
    try:
        return job, job.on_gpu and _cuda_tools(job)
    except Error:  # no CUDA compiler, which the passes will say
        return None


def keeps_steps() -> bool:
    """Whether the results of steps, which hold TVM's IR, go through the disk cache."""
    # From tvm-ffi 0.1.15 on, TVM 0.27 crashes whenever it serializes IR.
    is_safe = tuple(map(int, re.findall(r"\d+", tvm_ffi.__version__)[:3])) < (0, 1, 15)
    return is_safe and cache.folder() is not None and not chosen_passes()


def step_key(program: IrNode, *settings: object) -> str | None:
    """The key of what a step makes of `program`, or None if that isn't to be kept.

    `settings` start with the step's name, and count by their reprs.
    """
    if not keeps_steps() or _FRONT_END.have_patch() or _BACK_END.have_patch():
        return None
    try:
        return _hash(settings, ir.save_json(program))
    except (RuntimeError, TypeError, ValueError):  # it holds an object that TVM can't write
        return None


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
_TVM_FILES = patches.installation(tvm), patches.installation(tvm_ffi)
# Machines may share a home folder, and a target need not name its architecture.
_HOST = platform.machine(), platform.libc_ver()


def _hash(settings: object, program: object) -> str:
    versions = tvm.__version__, tvm_ffi.__version__, codegen.llvm_version_major()
    context = tvm.transform.PassContext.current()
    passes = context.opt_level, sorted(context.config.items())
    ingredients = settings, program, passes, _OWN_SOURCE, versions, _TVM_FILES, _tvm_build(), _HOST
    return hashlib.sha256(repr(ingredients).encode()).hexdigest()


@functools.cache
def _tvm_build() -> object:
    """A build from source keeps its library outside the package."""
    return patches.file_version(_library_of(tvm_ffi.get_global_func("ir.OpGetAttr")))


def _program(module: tvm.IRModule) -> object:
    """The script omits a constant array's values, and tidies the names that messages quote."""
    functions = [function for _, function in module.functions_items()]
    names = [variable.name for variable in dict.fromkeys(find(functions, ir.Var))]
    return module.script(), tvm_ffi.structural_hash(functions, map_free_vars=True), names


def _cuda_tools(job: Job) -> object:
    compiler = find_compiler(str(job.target.attrs["arch"]))
    return (
        str(compiler),
        patches.file_version(compiler.path),  # its version omits the patch level
        [os.environ.get(name) for name in _NVCC_FLAGS],
        driver.installed_version(),  # it decides between PTX and a cubin
    )


def _has_users_rule(module: tvm.IRModule) -> bool:
    """Whether TVM's code generator, or its rule for one of the module's intrinsics, is replaced."""
    functions = [function for _, function in module.functions_items()]
    operators = {call.op for call in find(functions, ir.Call) if isinstance(call.op, ir.Op)}
    rules = [op.get_attr(name) for op in operators for name in _LOWERING_RULES if op.has_attr(name)]
    rules.append(tvm_ffi.get_global_func("target.build.llvm"))
    names = {Path(_library_of(rule)).name for rule in rules if rule is not None}
    return not all(name.startswith("libtvm_compiler") for name in names)


def _library_of(function: tvm_ffi.Function) -> str:
    """The file that holds its code. A Python function has none."""
    ffi()
    return _native.library_of(function)


def _has_users_hook() -> bool:
    """Whether a function of the user's edits or compiles the CUDA source. It could do anything."""
    editor = tvm_ffi.get_global_func("tvm_callback_cuda_postproc", allow_missing=True)
    return editor is not None or device_code.users_compiler() is not None
