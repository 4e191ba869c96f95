"""Writes a dataflow's stages as a PrimFunc, in the form that `te.create_prim_func` gives."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.nodes import dtype_of
from dlhub._compiler.transforms.gradients.dataflow import Dataflow, Stage, Term, axes_of, shape_of
from dlhub._compiler.transforms.gradients.expressions import (
    INDEX,
    Loops,
    cast,
    index,
    is_constant,
    is_same,
    loads,
    rewritten,
    variables,
)
from dlhub._compiler.transforms.gradients.linear import linear

_SPATIAL, _REDUCED = tirx.IterVar.DataPar, tirx.IterVar.CommReduce
_DETECT_REGIONS = {"tirx.script_parsing_detect_access": index(3)}


def final_stages(flow: Dataflow, results: Mapping[Buffer, Buffer]) -> list[Stage]:
    """The stages that fill each output parameter with a buffer of `flow`."""
    stages = flow.needed_for(results.values())
    scratch, moved = {stage.buffer for stage in stages}, dict[Buffer, Buffer]()
    for output, source in results.items():
        if source in scratch and source not in moved and dtype_of(source) == dtype_of(output):
            moved[source] = output
        else:
            axes = axes_of(shape_of(output))
            value = cast(tirx.BufferLoad(source, list(axes)), dtype_of(output))
            stages.append(Stage(output, Term(axes, tuple(axes), value)))

    def redirected(root: Expr) -> Expr:
        def replacement(node: Expr) -> Expr | None:
            if isinstance(node, ir.TensorLoad) and node.source in moved:
                return tirx.BufferLoad(moved[node.source], [*map(redirected, node.indices)])
            return None

        return rewritten(root, replacement)

    return _cropped(
        [
            replace(s, buffer=moved.get(s.buffer, s.buffer), term=s.term.mapped(redirected))
            for s in stages
        ],
        set(results),
    )


def _cropped(stages: list[Stage], outputs: set[Buffer]) -> list[Stage]:
    """What is only copied in part, as a padded array's gradient is, is computed for that part."""
    readers = Counter(load.source for stage in stages for load in loads(*stage.term.parts))
    kept: dict[Buffer, Stage] = {}
    for stage in stages:
        copy, term = stage.term.value, stage.term
        whole = kept.get(copy.source) if isinstance(copy, ir.TensorLoad) else None
        is_alone = whole and readers[whole.buffer] == 1 and whole.buffer not in outputs
        if whole and is_alone and not whole.is_scatter and _is_crop(stage):
            places = dict(zip(whole.term.indices, copy.indices, strict=True))
            term = whole.term.substituted(places, term.loops | whole.reduced)
            term = replace(term, indices=stage.term.indices)
            del kept[whole.buffer]
            kept[stage.buffer] = replace(whole, buffer=stage.buffer, term=term)
        else:
            kept[stage.buffer] = stage
    return list(kept.values())


def _is_crop(stage: Stage) -> bool:
    """Whether each index of its one load is an axis of its own, in order, plus an offset."""
    axes = {axis: size for axis, size in stage.term.loops.items() if not is_constant(size, 1)}
    moving = []
    for position in stage.term.value.indices:
        if loads(position) or (form := linear(position, axes)) is None:
            return False
        moving += [axis if step.is_one else None for axis, step in form.terms.items()]
    return stage.reduction is None and is_same(moving, list(axes))


def mentioned(stages: Sequence[Stage]) -> set[Expr]:
    """The buffers and variables that the stages need."""
    parts = [
        p for s in stages for p in (*s.term.parts, *s.term.loops.values(), *shape_of(s.buffer))
    ]
    buffers = {load.source for load in loads(*parts)}
    return {*buffers, *variables(*parts, *(size for each in buffers for size in shape_of(each)))}


def write_function(name: str, parameters: Sequence[Expr], stages: Sequence[Stage]) -> tirx.PrimFunc:
    given, names = set(parameters), set[str]()
    nests = [nest for stage in stages for nest in _nests(stage, names)]
    scratch = [stage.buffer for stage in stages if stage.buffer not in given]
    attributes = {"global_symbol": name, "tirx.noalias": True, "s_tir": True}
    root = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*nests), alloc_buffers=scratch)
    function = tirx.PrimFunc(list(parameters), s_tir.SBlockRealize([], True, root))
    return tvm_ffi.get_global_func("script.Complete")(function.with_attrs(attributes), [], True)


def _nests(stage: Stage, names: set[str]) -> Iterator[Stmt]:
    def unique(name: str) -> str:
        count = 0
        while (found := f"{name}_{count}" if count else name) in names:
            count += 1
        names.add(found)
        return found

    if stage.is_scatter:
        axes = axes_of(shape_of(stage.buffer))
        zeros = Stage(stage.buffer, Term(axes, tuple(axes), stage.initial))
        yield _nest(zeros, unique(f"{stage.buffer.name}_zeros"))
    yield _nest(stage, unique(stage.buffer.name))


def _nest(stage: Stage, name: str) -> Stmt:
    old, buffer = stage.term, stage.buffer
    renamed = {loop: ir.Var(f"v_{loop.name}", INDEX) for loop in old.loops}
    term = old.substituted(renamed, {renamed[loop]: extent for loop, extent in old.loops.items()})
    indices, value, init = list(term.indices), term.value, None
    if stage.reduction is not None:
        value = stage.reduction.join(tirx.BufferLoad(buffer, indices), value)
        init = None if stage.is_scatter else tirx.BufferStore(buffer, stage.initial, indices)
    body = tirx.BufferStore(buffer, value, indices)
    for condition in reversed(term.conditions):
        body = tirx.IfThenElse(condition, body, None)
    # In a scatter, turns meet on one element unless an index is the loop's variable itself.
    plain = set(indices)
    other = tirx.IterVar.Opaque if stage.is_scatter else _REDUCED
    extents: Loops = term.loops or {ir.Var("v", INDEX): index(1)}
    axes = [
        tirx.IterVar(
            ir.Range.from_min_extent(index(0), extent),
            axis,
            _SPATIAL if axis in plain or not term.loops else other,
        )
        for axis, extent in extents.items()
    ]
    loops = [ir.Var(axis.name.removeprefix("v_"), INDEX) for axis in extents]
    block = s_tir.SBlock(axes, [], [], name, body, init, annotations=_DETECT_REGIONS)
    nest = s_tir.SBlockRealize(loops, True, block)
    for loop, extent in reversed([*zip(loops, extents.values(), strict=True)]):
        nest = tirx.For(loop, index(0), extent, tirx.ForKind.SERIAL, nest)
    return nest
