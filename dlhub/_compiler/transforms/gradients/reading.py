"""Reads a PrimFunc as a dataflow. Each store makes a new version of its buffer."""

import functools
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.dtypes import is_narrow_float, working_dtype
from dlhub._compiler.tir.nodes import (
    children,
    dtype_of,
    is_buffer,
    is_float,
    operation,
    with_children,
)
from dlhub._compiler.transforms.gradients.dataflow import (
    Dataflow,
    Reduction,
    Term,
    axes_of,
    shape_of,
    without_unit_loops,
)
from dlhub._compiler.transforms.gradients.expressions import (
    INDEX,
    Guard,
    Loops,
    cast,
    guarded,
    is_same,
    loads,
    rewritten,
    substituted,
    uses,
    variables,
)
from dlhub._compiler.transforms.gradients.inversion import gathered
from dlhub._compiler.transforms.gradients.linear import linear, simplified
from dlhub._compiler.transforms.gradients.statements import Store, Stores, blaming, widened
from dlhub._compiler.transforms.gradients.sums import summed
from dlhub._kernels.derivations import NotDerivableError


def read_dataflow(
    function: tirx.PrimFunc, outputs: Collection[int], *, only_floats: bool = False
) -> Dataflow:
    """The `out` parameters are at `outputs`. They start as zeros, as scratch buffers do.

    With `only_floats`, what leads to no float parameter is left out, as an argmax may be.
    """
    flow = Dataflow()
    values = _declare(flow, function)
    walk = Stores(function.body, values)
    kept = [each for each in function.params if is_float(each) or not only_floats]
    stores = _privatised(_leading_to(kept, walk.found), set(function.params))
    _check_order(stores)
    versions = _Versions(flow, walk)
    for position, parameter in enumerate(function.params):
        if position in flow.declared and position not in outputs:
            flow.inputs[position] = versions.latest[parameter] = flow.declared[position]
    for store in stores:
        flow.statement = store.statement
        with blaming(store.statement):
            versions.apply(store)
    flow.statement, written = None, {store.buffer for store in stores}
    for position, parameter in enumerate(function.params):
        if parameter in written or position in outputs:
            flow.outputs[position] = versions.of(parameter)
    return flow


def _declare(flow: Dataflow, function: tirx.PrimFunc) -> dict[Expr, Expr]:
    """Declares the parameters anew, with int64 sizes. Gives what each old variable becomes."""
    values: dict[Expr, Expr] = {}
    for position, parameter in enumerate(function.params):
        if not is_buffer(parameter) and (dtype := dtype_of(parameter)):
            new = ir.Var(parameter.name, INDEX if dtype.startswith("int") else dtype)
            flow.declared[position], values[parameter] = new, cast(new, dtype)
    buffers = {i: each for i, each in enumerate(function.params) if is_buffer(each)}
    places = [(i, axis, size) for i, b in buffers.items() for axis, size in enumerate(b.ty.shape)]
    # A variable that stands alone nowhere, as in 2*n, is worked out from such a size.
    for position, axis, size in sorted(places, key=lambda each: not isinstance(each[2], ir.Var)):
        if len(unknown := [each for each in variables(size) if each not in values]) == 1:
            (old,), new = unknown, ir.Var(unknown[0].name, INDEX)
            form = linear(
                widened(substituted(size, values | {old: cast(new, dtype_of(old))})), {new: new}
            )
            if form is not None and form.terms:
                flow.sizes[new] = (position, axis)
                values[old] = cast((new - form.rest) // form.terms[new].expression, dtype_of(old))
    for position, buffer in buffers.items():
        if not variables(*buffer.ty.shape).keys() <= values.keys():
            raise NotDerivableError(f"the sizes of {buffer.name} can't be worked out one by one")
        shape = [simplified(widened(substituted(size, values))) for size in buffer.ty.shape]
        flow.declared[position] = tirx.decl_buffer(shape, dtype_of(buffer), buffer.name)
    return values


def _accesses(store: Store) -> Iterator[tuple[Buffer, tuple[Expr, ...]]]:
    yield store.buffer, store.term.indices
    yield from ((load.source, tuple(load.indices)) for load in loads(*store.term.parts))


def _leading_to(buffers: Collection[Buffer], stores: list[Store]) -> list[Store]:
    needed, count = set(buffers), 0
    while count < len(needed):  # a loop may carry a value back to an earlier store
        count = len(needed)
        for store in reversed(stores):
            if store.buffer in needed:
                needed.update(buffer for buffer, _ in _accesses(store))
    return [store for store in stores if store.buffer in needed]


def _privatised(stores: list[Store], parameters: set[Expr]) -> list[Store]:
    """A scratch buffer that each turn of a loop fills anew gets an axis for that loop."""
    for buffer in dict.fromkeys(s.buffer for s in stores if s.buffer not in parameters):
        users = [s for s in stores if any(buffer.same_as(each) for each, _ in _accesses(s))]
        first = users[0].term
        indexed = variables(*first.indices)
        shared = {k: v for k, v in first.loops.items() if all(k in s.term.loops for s in users)}
        shared = {loop: extent for loop, extent in shared.items() if loop not in indexed}
        own = {loop: extent for loop, extent in first.loops.items() if loop not in shared}
        is_read = any(buffer.same_as(load.source) for load in loads(*first.parts))
        if shared and not is_read and _fills(replace(first, loops=own), buffer):
            stores = _with_leading_axes(stores, buffer, shared)
    return stores


def _fills(term: Term, buffer: Buffer) -> bool:
    cases = gathered(term, axes_of(map(widened, buffer.ty.shape)))
    return cases is not None and len(cases) == 1 and not cases[0].guards


def _with_leading_axes(stores: list[Store], old: Buffer, loops: Loops) -> list[Store]:
    new = tirx.decl_buffer([*loops.values(), *old.ty.shape], dtype_of(old), old.name)

    def moved(root: Expr) -> Expr:
        def replacement(node: Expr) -> Expr | None:
            if isinstance(node, ir.TensorLoad) and node.source.same_as(old):
                return tirx.BufferLoad(new, [*loops, *map(moved, node.indices)])
            return None

        return rewritten(root, replacement)

    found = []
    for store in stores:
        term, is_own = store.term.mapped(moved), store.buffer.same_as(old)
        term = replace(term, indices=(*loops, *term.indices)) if is_own else term
        found.append(replace(store, buffer=new if is_own else store.buffer, term=term))
    return found


def _check_order(stores: list[Store]) -> None:
    """Stores that share loops are read as if each had its own, which must not change a value."""
    for writer, other in itertools.permutations(stores, 2):
        shared = {k: v for k, v in writer.term.loops.items() if k in other.term.loops}
        if not shared:
            continue
        inner = (writer.term.loops | other.term.loops).keys() - shared.keys()
        for buffer, indices in _accesses(other):
            is_own = writer.block is not None and writer.block is other.block
            if not buffer.same_as(writer.buffer) or (is_own and buffer.same_as(other.buffer)):
                continue
            # An element must belong to one turn of the shared loops.
            pairs = zip(writer.term.indices, indices, buffer.ty.shape, strict=True)
            alike = [(a, size) for a, b, size in pairs if is_same(a, b) and not uses([a], inner)]
            term = replace(writer.term, loops=shared, indices=tuple(a for a, _ in alike), guards=())
            if not _is_one_to_one(term, axes_of(widened(size) for _, size in alike)):
                with blaming(other.statement):
                    raise NotDerivableError(
                        f"{buffer.name} passes from one turn of a loop to another"
                    )


def _is_one_to_one(term: Term, axes: Loops) -> bool:
    cases = gathered(term, axes)
    return cases is not None and len(cases) == 1 and not cases[0].loops


class _Versions:
    """The latest version of each of the author's buffers."""

    def __init__(self, flow: Dataflow, walk: Stores) -> None:
        self._flow, self._walk = flow, walk
        self.latest: dict[Buffer, Buffer] = {}

    def of(self, buffer: Buffer) -> Buffer:
        if buffer not in self.latest:
            shape = [simplified(widened(self._walk.resolved(size))) for size in buffer.ty.shape]
            zero = tirx.const(0, working_dtype(dtype_of(buffer)))
            self.latest[buffer] = self._flow.define(buffer.name, axes_of(shape), zero)
        return self.latest[buffer]

    def _promoted(self, root: Expr) -> Expr:
        """`root` over the latest versions, in float32 where it has half types.

        Each value is rounded as the function itself rounds it, so that it compares the same.
        """

        def replacement(node: Expr) -> Expr | None:
            dtype = dtype_of(node)
            if isinstance(node, ir.TensorLoad):
                return self._flow.load(self.of(node.source), [*map(self._promoted, node.indices)])
            if operation(node) == "reinterpret":
                bits = cast(self._promoted(node.args[0]), dtype_of(node.args[0]))
                return cast(tirx.reinterpret(dtype, bits), working_dtype(dtype))
            if isinstance(node, tirx.Cast):
                return cast(cast(self._promoted(node.value), dtype), working_dtype(dtype))
            if not is_narrow_float(dtype):
                return None
            if isinstance(node, tirx.FloatImm):
                return tirx.const(float(np.array(node.value).astype(dtype)), "float32")
            if operands := children(node):
                node = cast(with_children(node, [*map(self._promoted, operands)]), dtype)
            return cast(node, "float32")

        return rewritten(root, replacement)

    def apply(self, store: Store) -> None:
        buffer, term = store.buffer, without_unit_loops(store.term)
        old = self.of(buffer)
        axes = axes_of(shape_of(old))
        own = [load for load in loads(*term.parts) if load.source.same_as(buffer)]
        if not all(is_same(tuple(load.indices), term.indices) for load in own):
            raise NotDerivableError(f"it reads {buffer.name} where another turn writes it")
        if not own:  # turns that store the same again change nothing
            used = variables(*term.parts)
            idle = [e for loop, e in term.loops.items() if loop not in used]
            guards = (*(Guard(extent > 0) for extent in idle), *term.guards)
            loops = {loop: extent for loop, extent in term.loops.items() if loop in used}
            term = replace(term, loops=loops, guards=guards)
        before = self._flow.load(old, list(axes))
        cases = gathered(term.mapped(self._promoted), axes)
        if cases is not None and len(cases) == 1 and not cases[0].loops:
            value = guarded(cases[0].guards, cases[0].value, before)
        else:
            reduction, added = _as_reduction(term, buffer)
            value = self._reduced(
                buffer.name, axes, added.mapped(self._promoted), reduction, before
            )
        self.latest[buffer] = self._flow.define(buffer.name, axes, value)

    def _reduced(self, name: str, axes: Loops, term: Term, how: Reduction, before: Expr) -> Expr:
        identity, cases = how.identity(dtype_of(before)), gathered(term, axes)
        if cases is not None and len(cases) == 1:
            (case,), initial = cases, None if children(before) or variables(before) else before
            value = guarded(case.guards, case.value, identity)
            found = self._flow.reduce(name, axes, case.loops, value, how, initial)
            return how.join(before, found) if initial is None else found
        if how is not Reduction.SUM:
            raise NotDerivableError("it scatters by something other than a sum")
        found = summed(self._flow, name, axes, term)
        return found if is_same(before, identity) else before + found


def _as_reduction(term: Term, buffer: Buffer) -> tuple[Reduction, Term]:
    """How a store joins a value to the element that is there, and the term with that value."""

    def reads_it(*roots: Expr) -> bool:
        return any(load.source.same_as(buffer) for load in loads(*roots))

    def operands(node: Expr, kind: type) -> list[Expr]:
        if kind is tirx.Add and isinstance(node, tirx.Sub) and reads_it(node.a):
            return [*operands(node.a, kind), -node.b]
        if type(node) is kind and reads_it(node):
            return [part for each in children(node) for part in operands(each, kind)]
        return [node]

    for reduction in Reduction if not reads_it(*term.conditions) else ():
        parts = operands(term.value, reduction.value[0])
        own = [part for part in parts if reads_it(part)]
        if len(parts) > 1 and len(own) == 1 and isinstance(own[0], ir.TensorLoad):
            others = (part for part in parts if not reads_it(part))
            return reduction, replace(term, value=functools.reduce(reduction.join, others))
    raise NotDerivableError(
        "it may write an element more than once, and not as a sum, product, max or min"
    )
