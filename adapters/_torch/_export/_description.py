"""All that the translation reads of an exported program, as the key of a cache entry."""

import functools
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from dlhub._compiler import keys, patches
from dlhub._compiler.models.shortcuts import ImportShortcut
from dlhub.adapters._torch._export._operation import RULES, aten
from dlhub.adapters._torch._export._sizes import SYMBOLIC, size_environment
from dlhub.adapters._torch._operators import CALL

_ADAPTER_SOURCE = keys.source_hash(Path(__file__).parents[1])
_TORCH_FILES = patches.installation(torch)
# The modules that decompositions are in, or call.
_DECOMPOSING = patches.Namespaces(
    "torch", "_decomp", "_prims", "_prims_common", "_refs", "export", "nn.functional"
)
# How `torch.library` lists a user's definition of one of torch's operators in terms of others.
_COMPOSITE = re.compile(r"aten/.*/(CompositeImplicitAutograd)?")
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout)
_OPERATORS = (torch._ops.OpOverload, torch._ops.HigherOrderOperator)
_NAMESPACES = ("aten", "prims", "higher_order")


class _OpaqueError(Exception):
    """The program holds something that could mean another thing in another process."""


def shortcut_for(program: Any) -> ImportShortcut | None:
    """None if the cache is off, or if the program isn't wholly described by its graph.

    That is so with a custom operator, a dlhub kernel among them, whose definition is elsewhere,
    and with a decomposition of the user's.
    """
    if not keys.keeps_steps():
        return None
    specs, held = program.graph_signature.input_specs, program.state_dict | program.constants
    try:
        tensors = [held[spec.target] for spec in specs if spec.kind is not InputKind.USER_INPUT]
        if _is_torch_patched() or not all(map(_is_plain_tensor, tensors)):
            return None
        description = [
            (torch.__version__, _TORCH_FILES, _ADAPTER_SOURCE),
            (torch.get_default_dtype(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))),
            (specs, program.graph_signature.output_specs, program.range_constraints),
            list(_nodes(program.graph_module)),
            list(_assumptions(size_environment(program))),
            list(map(as_plain_data, tensors)),
            _ties(tensors),
        ]
        return ImportShortcut(description, [functools.partial(_bytes, each) for each in tensors])
    except (_OpaqueError, AttributeError, KeyError, RuntimeError):  # or torch has changed
        return None


def _is_torch_patched() -> bool:
    """Whether a function from elsewhere may take part in decomposing."""
    packets = [getattr(aten, name) for name in list(aten)]
    overloads = [getattr(packet, name) for packet in packets for name in packet]
    functions = [function for overload in overloads for function in overload.py_kernels.values()]
    functions += torch._decomp.decomposition_table.values()
    is_overridden = any(map(_COMPOSITE.fullmatch, torch.library._impls))
    return is_overridden or patches.has_patch(functions) or _DECOMPOSING.have_patch()


def _nodes(module: Any) -> Iterator[object]:
    for node in module.graph.nodes:
        if node.op == "get_attr":
            inner = operator.attrgetter(node.target)(module)
            if not isinstance(inner, torch.fx.GraphModule):
                raise _OpaqueError
            yield node.name, list(_nodes(inner))
        else:
            parts = node.target, node.args, node.kwargs, node.meta.get("val")
            yield node.op, node.name, as_plain_data(parts)


def as_plain_data(value: Any) -> object:
    """Data whose repr tells `value` from any other."""
    if isinstance(value, (*_PLAIN, torch.memory_format)):
        return value
    if isinstance(value, torch.fx.Node):
        return {"node": value.name}
    if isinstance(value, tuple | list):
        return list(map(as_plain_data, value))
    if isinstance(value, dict):
        return {"items": as_plain_data(list(value.items()))}
    if isinstance(value, slice):
        return {"slice": as_plain_data((value.start, value.stop, value.step))}
    if isinstance(value, SYMBOLIC):
        return {"symbolic": str(value.node.expr), "example": value.node.hint}
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        layout = value.shape, value.stride(), value.storage_offset()
        return {"tensor": (value.dtype, value.device, value.requires_grad, as_plain_data(layout))}
    if isinstance(value, _OPERATORS) and _is_fixed(value):
        return {"operator": (value.namespace, str(value))}
    if getattr(value, "__module__", None) in ("_operator", "math", "torch") and callable(value):
        return {"function": (value.__module__, value.__name__)}
    raise _OpaqueError


def _is_fixed(operator_: Any) -> bool:
    """Whether torch's version or dlhub's rule decides what it does. A kernel's call is neither."""
    return operator_.namespace in _NAMESPACES or (operator_ in RULES and operator_ is not CALL)


def _assumptions(environment: Any) -> Iterator[object]:
    if environment is None:
        return
    for guard in environment.guards:
        frame = guard.sloc.framework_loc
        yield str(environment.replace(guard.expr)), getattr(frame, "filename", frame)
    yield environment.var_to_range, environment.replacements, environment.source_name_to_debug_name
    yield {symbol: [s.name for s in each] for symbol, each in environment.var_to_sources.items()}
    yield [
        str(each.expr) for held in environment.deferred_runtime_asserts.values() for each in held
    ]


def _is_plain_tensor(value: object) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def _ties(tensors: list[Any]) -> list[int]:
    """For each weight, the first that starts at the same address."""
    first: dict[object, int] = {}
    return [first.setdefault((x.device, x.data_ptr()), i) for i, x in enumerate(tensors)]


def _bytes(tensor: Any) -> Any:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a lone element has any stride
