"""`convert` and `explain`."""

from dataclasses import replace

from dlhub._arrays.reading import checked_framework
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base import tracers
from dlhub._base.aliases import (
    Argument,
    Array,
    DeviceLike,
    DTypeLike,
    FrameworkLike,
    Nested,
    StreamLike,
)
from dlhub._base.errors import ArgumentError, naming_errors, suggestion
from dlhub._base.options import Options, checked_options
from dlhub._exchange.containers import open_container
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.filling import Filling, separate
from dlhub._exchange.report import Plan
from dlhub._exchange.targets import Target, resolve_target
from dlhub._exchange.trees import Tree
from dlhub._native import convert_plainly


def convert(
    x: Nested,
    to: FrameworkLike,
    *,
    device: DeviceLike = None,
    copy: bool | None = None,
    readonly: bool = False,
    contiguous: bool | None = None,
    align: int | None = None,
    narrow: bool = False,
    stream: StreamLike = None,
    dtype: DTypeLike = None,
    out: Nested = None,
) -> Nested:
    """Give an array, or a container of arrays, to the framework `to`, sharing memory if possible.

    Args:
        x: An array of any framework, a DLPack capsule or producer, or a container of them.
        to: A framework's name, its module, or an example array.
        device: Where the result lives. By default it stays, if the target can hold it there.
        copy: False refuses to copy, True always does, and None copies when it must.
        readonly: A promise only to read the result, so read-only memory may be shared.
        contiguous: Ask for row-major order. None is what the target needs.
        align: Ask for an alignment in bytes. None is what the target needs.
        narrow: Let 64-bit data become 32-bit where the target has no 64-bit types.
        stream: The CUDA stream on which the result will be used.
        dtype: Cast to this. In a container it applies only to arrays of its own kind.
        out: An array of `to`'s framework, or a like container of them, to fill and return.

    >>> import numpy as np
    >>> convert({"weights": np.arange(3.0)}, "torch")
    {'weights': tensor([0., 1., 2.], dtype=torch.float64)}
    """
    if device is contiguous is align is stream is dtype is out is None and narrow is False:
        converted = convert_plainly(x, to, readonly, copy)
        if converted is not None:
            return converted
    options = checked_options(copy, readonly, contiguous, align, narrow, dtype)
    return tracers.call_untraced(_convert_planned, x, to, device, options, stream, out)


def _convert_planned(
    x: Nested,
    to: FrameworkLike,
    device: DeviceLike,
    options: Options,
    stream: StreamLike,
    out: Nested,
) -> Nested:
    target, tree = resolve_target(to, device), Tree("x", x, open_container)
    with StreamScope(stream, [target.framework]) as scope:
        if out is None:
            return convert_tree(tree, target, options, scope, bare_is_array=True)
        fillings = _plan_fillings(tree, out, target, options, scope)
        for filling in fillings:
            with naming_errors(filling.name):
                filling.prepare()
        for filling in fillings:
            with naming_errors(filling.out_name):
                filling.write()
    return out


def explain(x: Nested, to: FrameworkLike, **options: Argument) -> Plan:
    """What `convert` would do with the same arguments. Nothing is copied and no capsule consumed.

    >>> import numpy as np
    >>> explain(np.arange(4.0)[::-1], "torch").bytes_copied
    32
    """
    return tracers.call_untraced(_explain, x, to, options)


def _explain(x: Nested, to: FrameworkLike, options: dict[str, Argument]) -> Plan:
    defaults = dict(convert.__kwdefaults__ or {})
    for name in options.keys() - defaults.keys():
        raise ArgumentError(
            f"explain takes convert's options, got {name!r}.{suggestion(name, defaults)} "
            f"They are {', '.join(defaults)}"
        )
    options = defaults | options
    target, tree = resolve_target(to, options.pop("device")), Tree("x", x, open_container)
    scope, out = StreamScope(options.pop("stream"), [target.framework]), options.pop("out")
    checked, positions = checked_options(**options), _arrays(tree, True)
    if out is None:
        planned = _plan(tree, positions, target, checked, scope).values()
        steps = [conversion.plan.step(name) for name, conversion in planned]
    else:
        steps = [filling.step() for filling in _plan_fillings(tree, out, target, checked, scope)]
    return Plan(tuple(steps))


def convert_tree(
    tree: Tree, target: Target, options: Options, scope: StreamScope, *, bare_is_array: bool = False
) -> Nested:
    """The tree with each of its arrays converted.

    No capsule is consumed until every leaf has been planned, so a refusal loses none.
    """
    leaves, pending, done = list(tree.leaves), _arrays(tree, bare_is_array), set()
    if (
        target == Target(target.framework)
        and options.contiguous is options.align is None
        and not options.dtype
    ):
        for i in pending:
            converted = convert_plainly(
                leaves[i], target.framework.name, options.readonly, options.copy
            )
            if converted is not None:
                leaves[i] = converted
                done.add(i)
    pending = [i for i in pending if i not in done]
    for i, (name, conversion) in _plan(tree, pending, target, options, scope).items():
        with naming_errors(name):
            leaves[i] = conversion.run()
    return tree.rebuild(leaves)


def _arrays(tree: Tree, bare_is_array: bool) -> list[int]:
    return [0] if tree.is_bare and bare_is_array else tree.arrays


def _plan(
    tree: Tree, positions: list[int], target: Target, options: Options, scope: StreamScope
) -> dict[int, tuple[str, Conversion]]:
    names, planned = tree.names() if positions else [], {}
    options = replace(options, in_container=not tree.is_bare)
    for i in positions:
        name, leaf = names[i], tree.leaves[i]
        origin = checked_framework(name, leaf, "an array, or a container of arrays")
        with naming_errors(name):
            planned[i] = name, Conversion(leaf, origin, target, options, scope)
    return planned


def _plan_fillings(
    tree: Tree, out: Nested, target: Target, options: Options, scope: StreamScope
) -> list[Filling]:
    arrays, places = _by_path(tree), _by_path(Tree("out", out, open_container))
    for path in [*arrays, *places]:
        if path not in arrays or path not in places:
            has, lacks = ("x", "out") if path in arrays else ("out", "x")
            raise ArgumentError(
                f"out must have its arrays where x has, got one at {has}{path} and none at "
                f"{lacks}{path}. Give both the same structure"
            )
    options = replace(options, in_container=not tree.is_bare)
    fillings = [Filling(p, x, places[p], target, options, scope) for p, x in arrays.items()]
    separate(fillings)
    return fillings


def _by_path(tree: Tree) -> dict[str, Array]:
    paths = tree.paths()
    return {paths[i]: tree.leaves[i] for i in _arrays(tree, True)}
