"""Has host code launch its kernels through native/device/launch.h, which needs only the driver.

TVM's own launches need its runtime, and that needs CUDA 13.
"""

from collections.abc import Mapping

import tvm
import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.cuda import runtime
from dlhub._compiler.cuda.compilers import DeviceCode
from dlhub._compiler.cuda.runtime import SET_DEVICE, packed_name
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import constant, substituted
from dlhub._compiler.tir.nodes import dtype_of, find, thread_of

_MAX_DEVICES, _MAX_GRID_YZ = 64, 65535  # as in native/device/
_SHORT_AXES = ("blockIdx.y", "blockIdx.z")
# In launch.h's order, with the value that each has if a kernel doesn't set it.
_SIZES = {f"{level}Idx.{axis}": 1 for level in ("block", "thread") for axis in "xyz"} | {
    "tirx.use_dyn_shared_memory": 0
}

Kernels = Mapping[str, tirx.PrimFunc]


def launched_kernels(device: tvm.IRModule) -> Kernels:
    return {
        str(function.attrs["global_symbol"]): function
        for function in device.functions.values()
        if "tirx.kernel_launch_params" in function.attrs
    }


def are_plain(host: tvm.IRModule, kernels: Kernels) -> bool:
    """Whether it calls no packed function, and launches no cluster or the like."""
    called = set(map(packed_name, find([f.body for f in host.functions.values()], ir.Call)))
    tags = {tag for kernel in kernels.values() for tag in _tags(kernel)}
    return called <= {"", SET_DEVICE, *kernels} and tags <= _SIZES.keys()


def with_grid_offsets(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """A kernel whose grid may be too long along y or z, so that it can be launched in pieces."""
    if not (nests := _long_axes(kernel)):
        return kernel
    offsets = {axis: ir.Var(f"offset_{axis[-1]}", "int64") for axis in _SHORT_AXES}

    def shifted(nest: tirx.AttrStmt) -> Stmt:
        if thread_of(nest) not in {*map(thread_of, nests)}:
            return nest
        index = nest.node.var
        body = substituted(nest.body, {index: index + offsets[thread_of(nest)].astype(index.ty)})
        return tirx.AttrStmt(nest.node, nest.attr_key, nest.value, body)

    body = tvm_ffi.structural_map(kernel.body, (tirx.AttrStmt, shifted))
    return tirx.PrimFunc([*kernel.params, *offsets.values()], body, kernel.ret_type, kernel.attrs)


def _long_axes(kernel: tirx.PrimFunc) -> list[Stmt]:
    nests = [nest for nest in find(kernel.body, tirx.AttrStmt) if thread_of(nest) in _SHORT_AXES]
    return [nest for nest in nests if (constant(nest.value) or _MAX_GRID_YZ + 1) > _MAX_GRID_YZ]


class Launches:
    """Rewrites the launches of one module's host functions, and gathers the LLVM IR for them."""

    def __init__(self, kernels: Kernels, code: DeviceCode) -> None:
        """`kernels` are as the host calls them, before `with_grid_offsets`."""
        self._kernels, self._definitions = kernels, [_code_definition(code)]

    @property
    def llvm_ir(self) -> str:
        return "\n".join(self._definitions)

    def made_by(self, host: tirx.PrimFunc) -> tirx.PrimFunc:
        return host.with_body(tvm_ffi.structural_map(host.body, (tirx.Evaluate, self._replaced)))

    def _replaced(self, statement: tirx.Evaluate) -> Stmt:
        if (name := packed_name(statement.value)) not in self._kernels:
            return statement
        kernel, arguments = self._kernels[name], list(statement.value.args)[1:]
        count, stub = len(kernel.params), f"dlhub.launch{len(self._definitions)}"
        sizes = _SIZES | dict(zip(_tags(kernel), arguments[count:], strict=True))
        offsets = [0] * len(_SHORT_AXES) if _long_axes(kernel) else []
        words = list(map(_word, [runtime.device(), *sizes.values(), *arguments[:count], *offsets]))
        self._definitions.append(_stub_definition(stub, name, words))
        failed = tirx.call_extern("int32", stub, *words) != 0
        return tirx.IfThenElse(failed, tirx.Evaluate(tirx.tvm_throw_last_error()), None)


def without_set_device(host: tirx.PrimFunc) -> tirx.PrimFunc:
    """That call is TVM's runtime's. Each launch makes its device current by itself."""

    def kept(statement: tirx.Evaluate) -> Stmt:
        return tirx.Evaluate(0) if packed_name(statement.value) == SET_DEVICE else statement

    return host.with_body(tvm_ffi.structural_map(host.body, (tirx.Evaluate, kept)))


def _tags(kernel: tirx.PrimFunc) -> list[str]:
    return [str(tag) for tag in kernel.attrs["tirx.kernel_launch_params"]]


def _word(value: Expr | int) -> Expr:
    """64 bits whose first bytes are the value's."""
    if isinstance(value, int):
        return tirx.const(value, "int64")
    if "float" in (dtype := dtype_of(value)):
        value = tirx.reinterpret(f"uint{tvm_ffi.dtype(dtype).bits}", value)
    return value.astype("int64") if dtype else value


def _code_definition(code: DeviceCode) -> str:
    images = "@dlhub.binary" if code.binary else "null", "@dlhub.ptx" if code.ptx else "null"
    return "\n".join(
        [
            _constant("dlhub.binary", code.binary),
            _constant("dlhub.ptx", code.ptx),
            _record("dlhub.code", *images, f"[{_MAX_DEVICES} x ptr]"),
        ]
    )


def _stub_definition(stub: str, name: str, words: list[Expr]) -> str:
    typed = [f"{'i64' if dtype_of(word) else 'ptr'} %word{i}" for i, word in enumerate(words)]
    stores = "".join(
        f"  %at{i} = getelementptr i64, ptr %words, i32 {i}\n  store {word}, ptr %at{i}\n"
        for i, word in enumerate(typed)
    )
    by_device = f"{{[{_MAX_DEVICES} x ptr], [{_MAX_DEVICES} x i32]}}"
    return f"""
{_constant(f"{stub}.name", name.encode())}
{_record(f"{stub}.kernel", "@dlhub.code", f"@{stub}.name", by_device)}
define i32 @{stub}({", ".join(typed)}) {{
  %words = alloca [{len(words)} x i64], align 8
{stores}  %status = call i32 @dlhub.launch(ptr @{stub}.kernel, ptr %words, i32 {len(words)})
  ret i32 %status
}}"""


def _constant(symbol: str, content: bytes) -> str:
    escaped = "\\" + (content + b"\0").hex("\\")
    return f'@{symbol} = private constant [{len(content) + 1} x i8] c"{escaped}", align 16'


def _record(symbol: str, first: str, second: str, by_device: str) -> str:
    """Two pointers, and then what the launcher fills in for each device."""
    fields = f"ptr {first}, ptr {second}, {by_device} zeroinitializer"
    return f"@{symbol} = private global {{ptr, ptr, {by_device}}} {{{fields}}}"
