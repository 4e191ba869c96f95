"""Vector loops with conditions and strides, which TVM's own pass would run lane by lane.

Each access is first marked with the lanes that make it, as `Select(mask, access, unused)`. TVM
widens that like any other expression, and each mark then becomes a masked load or store.
"""

import functools
from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.linear import at, factor, margin, slope, step_of
from dlhub._compiler.analysis.polynomials import poly
from dlhub._compiler.cpu.schedule.processor import Processor
from dlhub._compiler.cpu.schedule.program import SCHEDULED
from dlhub._compiler.cpu.strides import with_scalar_addresses
from dlhub._compiler.tir.aliases import Expr, IrNode, Stmt, TvmTarget
from dlhub._compiler.tir.expressions import (
    DIVISIONS,
    conjuncts,
    constant,
    index,
    loads_in,
    simplified,
    substituted,
    uses,
)
from dlhub._compiler.tir.nodes import dtype_of, find, operation
from dlhub._compiler.tir.rewrites import through
from dlhub._compiler.transforms.rows import MAX_STEP

_UNUSED = "dlhub.unused"
# Each load in a branch repeats the mask, so masks that hold masked loads grow exponentially.
_MAX_LOADS_IN_MASK = 32
LLVM_IR = """
define linkonce_odr i32 @dlhub.hidden(i32 %number) alwaysinline nounwind willreturn memory(none) {
  %same = call i32 asm "", "=r,0"(i32 %number) nounwind willreturn memory(none)
  ret i32 %same
}
"""


def with_masks(function: tirx.PrimFunc, target: TvmTarget) -> tirx.PrimFunc:
    """A scheduled function with flat buffers, with those of its loops vectorized that need this."""
    if not function.attrs.get(SCHEDULED):
        return function
    vectorized = functools.partial(_vectorized, has_masks=Processor.of(target).has_masks)
    return tvm_ffi.structural_map(function, (tirx.For, vectorized))


def _vectorized(loop: Stmt, *, has_masks: bool) -> Stmt:
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    lane, store = loop.loop_var, loop.body
    guards: list[Expr] = []
    while isinstance(store, tirx.IfThenElse) and store.else_case is None:
        guards, store = [*guards, store.condition], store.then_case
    if not isinstance(store, tirx.BufferStore):
        return loop
    steps = {load: _step(load, lane) for load in loads_in(store)}
    branches = [call for call in find(store, ir.Call) if _is_branch(call, lane)]
    apart = [x for x, step in steps.items() if step is None]
    apart += [element] if _step(element := store.buffer[tuple(store.indices)], lane) != 1 else []
    is_strided = any(slope(access.indices[-1], lane) is not None for access in apart)
    if not guards and not branches and not is_strided and set(steps.values()) <= {0, 1, None}:
        return loop
    marker = _Marker(loop)
    marked = marker.store(store, guards)
    by_lane = tirx.For(lane, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
    # LLVM would imitate masks with a branch for each lane, and take long over it.
    if not marker.succeeded or ((guards or branches) and not has_masks):
        return by_lane
    function = tirx.PrimFunc([], tirx.For(lane, loop.min, loop.extent, loop.kind, marked))
    wide = through(function, [tirx.transform.VectorizeLoop()]).body
    if find(wide, tirx.For):  # TVM met something that it has no vector form of
        return by_lane
    wide = tvm_ffi.structural_map(
        _masked_store(wide) if guards else wide, (tirx.Select, _masked_load)
    )
    return with_scalar_addresses(wide) if is_strided else wide


def _step(load: Expr, lane: Expr) -> int | None:
    is_clamped = any(uses(clamp, lane) for clamp in find(load.indices, tirx.Min, tirx.Max))
    step = None if is_clamped else step_of(load, lane)
    return step if step is not None and abs(step) <= MAX_STEP else None


def _is_branch(node: Expr, lane: Expr) -> bool:
    return operation(node) == "if_then_else" and uses(node.args[0], lane)


class _Marker:
    """Marks the accesses in one vector loop. It has `succeeded` if each can be masked."""

    def __init__(self, loop: Stmt) -> None:
        self._lane, self._lanes = loop.loop_var, loop.extent
        self.succeeded = True

    def store(self, store: Stmt, guards: Sequence[Expr]) -> Stmt:
        masks = [self._mask(guard) for guard in guards]
        value, element = self._value(store.value, masks, []), store.buffer[tuple(store.indices)]
        if _step(element, self._lane) != 1:  # it is stored lane by lane, which takes no mask
            self.succeeded &= not masks and uses(element, self._lane)
            return tirx.BufferStore(store.buffer, value, store.indices)
        if masks:  # a local buffer is blended, so that it can stay in a register
            rest = element if _is_local(element) else _unused(value)
            value = tirx.Select(_all(masks), value, rest)
        return tirx.BufferStore(store.buffer, value, [self._ramp(element)])

    def _value(self, root: Expr, guards: list[Expr], branches: list[Expr]) -> Expr:
        """`root` as the lanes compute it that are in the loop's range and in these branches."""
        masks = guards + branches

        def changed(node: Expr, mutator: tvm_ffi.StructuralMutator) -> Expr:
            if isinstance(node, ir.TensorLoad):
                return self._load(node, guards, branches)
            if _is_branch(node, self._lane):
                mask = self._mask(self._value(node.args[0], guards, branches))
                self.succeeded &= len(loads_in(mask)) <= _MAX_LOADS_IN_MASK
                if not self.succeeded:
                    return node
                sides = zip(node.args[1:], (mask, tirx.Not(mask)), strict=True)
                return tirx.Select(
                    mask, *(self._value(x, guards, [*branches, m]) for x, m in sides)
                )
            # The guards hold in the first lane, so what is the same in each lane needs no mask.
            divides = isinstance(node, DIVISIONS) and _may_be_zero(node.b)
            if divides and (branches or (guards and uses(node, self._lane))):
                a, b = (self._value(side, guards, branches) for side in (node.a, node.b))
                return type(node)(a, tirx.Select(_all(masks), b, tirx.const(1, dtype_of(b))))
            return mutator.default_mutate(node)

        return tvm_ffi.structural_mutate(root, ((ir.TensorLoad, ir.Call, *DIVISIONS), changed))

    def _load(self, load: Expr, guards: list[Expr], branches: list[Expr]) -> Expr:
        step = _step(load, self._lane)
        masks = [] if _is_local(load) and step == 1 else guards + branches
        if not step:
            self.succeeded &= not (masks if step is None else masks and branches)
            return load
        self.succeeded &= not (branches and loads_in(load.indices))
        marked = tirx.BufferLoad(load.source, [self._ramp(load)])
        return tirx.Select(_all(masks), marked, _unused(load))

    def _ramp(self, access: Expr) -> Expr:
        """Its index in the form that TVM makes a ramp of."""
        first = simplified(substituted(access.indices[-1], {self._lane: index(0)}))
        step = _step(access, self._lane) or 0
        return first + self._lane * step if step >= 0 else first - self._lane * -step

    def _mask(self, condition: Expr) -> Expr:
        """`condition`, with each bound on an index as a bound on the lane, in 32 bits."""
        parts = []
        for part in conjuncts(condition):
            own = margin(part) or poly(0)
            step, first = factor(own, self._lane), at(own, self._lane, index(0)).expression
            if not step or uses(first, self._lane):
                if not loads_in(part):
                    zero = _hidden(index(0)).astype(dtype_of(self._lane))
                    part = substituted(part, {self._lane: self._lane + zero})
                parts.append(part)
                continue
            bound = first // -step + 1 if step < 0 else -(first // step)
            bound = _hidden(tirx.min(tirx.max(bound, index(0)), self._lanes))
            parts.append((tirx.LT if step < 0 else tirx.GE)(self._lane.astype("int32"), bound))
        return _all(parts)


def _hidden(number: Expr) -> Expr:
    """`number` as an int32 that LLVM knows nothing of.

    Under AVX2, LLVM 22 may load the lanes that a mask leaves out, if it knows a part of the mask.
    """
    return tirx.call_pure_extern("int32", "dlhub.hidden", number.astype("int32"))


def _all(masks: Sequence[Expr]) -> Expr:
    return functools.reduce(tirx.And, masks) if masks else tirx.const(True, "bool")


def _may_be_zero(divisor: Expr) -> bool:
    return "int" in dtype_of(divisor) and (constant(divisor) or 0) <= 0


def _is_local(access: Expr) -> bool:
    return bool(access.source.ty.storage_scope == "local")


def _unused(like: Expr) -> Expr:
    return ir.Var(_UNUSED, like.ty)


def _is_mark(node: IrNode) -> bool:
    if not isinstance(node, tirx.Select) or not isinstance(node.false_value, tirx.Broadcast):
        return False
    return isinstance(rest := node.false_value.value, ir.Var) and rest.name == _UNUSED


def _masked_store(store: Stmt) -> Stmt:
    if not _is_mark(mark := store.value):
        return store
    call = tirx.op.masked_store(store.buffer, mark.true_value, *store.indices, mark.condition)
    return tirx.Evaluate(call)


def _masked_load(mark: Expr) -> Expr:
    """A marked load as whole vectors, none reaching past its last element, shuffled together."""
    if not _is_mark(mark) or not isinstance(load := mark.true_value, ir.TensorLoad):
        return mark
    ramp, mask = load.indices[-1], mark.condition
    step, lanes = int(ramp.stride), int(ramp.lanes)
    wanted = [lane * step for lane in range(lanes)]
    starts = [*range(min(wanted), max(wanted) + 1 - lanes, lanes), max(wanted) + 1 - lanes]
    vectors = []
    for start in starts:
        place = tirx.Ramp(ramp.base + start, index(1), lanes)
        if isinstance(mask, tirx.Broadcast) and constant(mask.value) == 1:
            vectors.append(tirx.BufferLoad(load.source, [place]))
            continue
        users = [wanted.index(at) if at in wanted else lanes for at in range(start, start + lanes)]
        nobody = tirx.Broadcast(_hidden(index(0)) != 0, lanes)
        own = mask if step == 1 else tirx.Shuffle([mask, nobody], users)
        vectors.append(tirx.op.masked_load(dtype_of(load), load.source, place, own))
    held = [at for start in starts for at in range(start, start + lanes)]
    return vectors[0] if step == 1 else tirx.Shuffle(vectors, [held.index(at) for at in wanted])
