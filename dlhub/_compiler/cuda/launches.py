"""Has host code launch its kernels through native/launch.h, which needs only the driver.

TVM's own launches need its runtime, and that needs CUDA 13.
"""

from collections.abc import Mapping

import tvm
import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.aliases import Expr, IrNode, Stmt
from dlhub._compiler.analysis.nodes import dtype_of, find, operation
from dlhub._compiler.cuda.compilers import DeviceCode
from dlhub._compiler.rewrites import importing

SYMBOL = "dlhub_launch_kernel"
_SET_DEVICE = "__tvm_set_device"
_MAX_DEVICES = 64  # as in launch.h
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


def are_plain(host: tirx.PrimFunc, kernels: Kernels) -> bool:
    """Whether it asks nothing of TVM's runtime but launches, and no cluster or the like of them."""
    called = {call.args[0].value for call in find(host.body, ir.Call) if _is_packed(call)}
    scopes = {node.buffer.ty.storage_scope for node in find(host.body, tirx.AllocBuffer)}
    tags = {tag for kernel in kernels.values() for tag in _tags(kernel)}
    return called <= {_SET_DEVICE, *kernels} and scopes <= {"local"} and tags <= _SIZES.keys()


def with_own_launches(
    host: tirx.PrimFunc, kernels: Kernels, code: DeviceCode, launcher: int | None
) -> tirx.PrimFunc:
    """`host` with `code` inside it. `launcher` is an address, or None to leave it to the linker."""
    calls = [call for call in find(host.body, ir.Call) if _is_packed(call)]
    devices = [call.args[2] for call in calls if call.args[0].value == _SET_DEVICE]
    callee = f"inttoptr (i64 {launcher} to ptr)" if launcher else f"@{SYMBOL}"
    definitions = [_code_definition(code)]

    def replaced(statement: tirx.Evaluate) -> Stmt:
        if not _is_packed(statement.value):
            return statement
        name, *arguments = statement.value.args
        if name.value == _SET_DEVICE:
            return tirx.Evaluate(0)
        kernel, stub = kernels[name.value], f"dlhub.launch{len(definitions)}"
        count = len(kernel.params)
        sizes = _SIZES | dict(zip(_tags(kernel), arguments[count:], strict=True))
        words = [_word(value) for value in (*devices[:1], *sizes.values(), *arguments[:count])]
        definitions.append(_stub_definition(stub, name.value, words, callee))
        failed = tirx.call_extern("int32", stub, *words) != 0
        return tirx.IfThenElse(failed, tirx.Evaluate(tirx.tvm_throw_last_error()), None)

    body = tvm_ffi.structural_map(host.body, (tirx.Evaluate, replaced))
    return importing(host.with_body(body), "\n".join(definitions))


def _is_packed(node: IrNode) -> bool:
    return operation(node) in ("tvm_call_packed", "call_ffi_kernel")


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
    images = ["@dlhub.binary" if code.binary else "null", "@dlhub.ptx" if code.ptx else "null"]
    return "\n".join(
        [
            f"@{SYMBOL} = external hidden global i8",
            _constant("dlhub.binary", code.binary),
            _constant("dlhub.ptx", code.ptx),
            _record("dlhub.code", *images),
        ]
    )


def _stub_definition(stub: str, name: str, words: list[Expr], callee: str) -> str:
    typed = [f"{'i64' if dtype_of(word) else 'ptr'} %word{i}" for i, word in enumerate(words)]
    stores = "".join(
        f"  %at{i} = getelementptr i64, ptr %words, i32 {i}\n  store {word}, ptr %at{i}\n"
        for i, word in enumerate(typed)
    )
    return f"""
{_constant(f"{stub}.name", name.encode())}
{_record(f"{stub}.kernel", "@dlhub.code", f"@{stub}.name")}
define i32 @{stub}({", ".join(typed)}) {{
  %words = alloca [{len(words)} x i64], align 8
{stores}  %status = call i32 {callee}(ptr @{stub}.kernel, ptr %words, i32 {len(words)})
  ret i32 %status
}}"""


def _constant(symbol: str, content: bytes) -> str:
    escaped = "\\" + (content + b"\0").hex("\\")
    return f'@{symbol} = private constant [{len(content) + 1} x i8] c"{escaped}", align 16'


def _record(symbol: str, first: str, second: str) -> str:
    """Two pointers, and a handle for each device, which the launcher fills in."""
    handles = f"[{_MAX_DEVICES} x ptr]"
    fields = f"ptr {first}, ptr {second}, {handles} zeroinitializer"
    return f"@{symbol} = private global {{ptr, ptr, {handles}}} {{{fields}}}"
