"""`convert` and `explain`."""

from dlhub._arrays.reading import checked_framework
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base import tracers
from dlhub._base.aliases import Argument, DeviceLike, FrameworkLike, Nested, StreamLike
from dlhub._base.errors import ArgumentError, naming_errors, suggestion
from dlhub._base.options import Options, checked_options
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.report import Plan
from dlhub._exchange.targets import Target, resolve_target
from dlhub._exchange.trees import Tree, is_array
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

    >>> import numpy as np
    >>> convert({"weights": np.arange(3.0)}, "torch")
    {'weights': tensor([0., 1., 2.], dtype=torch.float64)}
    """
    if device is contiguous is align is stream is None and narrow is False:
        converted = convert_plainly(x, to, readonly, copy)
        if converted is not None:
            return converted
    options = checked_options(copy, readonly, contiguous, align, narrow)
    return tracers.call_untraced(_convert_planned, x, to, device, options, stream)


def _convert_planned(
    x: Nested, to: FrameworkLike, device: DeviceLike, options: Options, stream: StreamLike
) -> Nested:
    target, tree = resolve_target(to, device), Tree("x", x)
    with StreamScope(stream, [target.framework]) as scope:
        return convert_tree(tree, target, options, scope, bare_is_array=True)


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
    target, tree = resolve_target(to, options.pop("device")), Tree("x", x)
    scope = StreamScope(options.pop("stream"), [target.framework])
    planned = _plan(tree, _arrays(tree, True), target, checked_options(**options), scope)
    return Plan(tuple(conversion.plan.step(name) for name, conversion in planned.values()))


def convert_tree(
    tree: Tree, target: Target, options: Options, scope: StreamScope, *, bare_is_array: bool = False
) -> Nested:
    """The tree with each of its arrays converted.

    No capsule is consumed until every leaf has been planned, so a refusal loses none.
    """
    leaves, pending, done = list(tree.leaves), _arrays(tree, bare_is_array), set()
    if target == Target(target.framework) and options.contiguous is options.align is None:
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
    if tree.is_bare and bare_is_array:
        return [0]
    return [i for i, leaf in enumerate(tree.leaves) if is_array(leaf)]


def _plan(
    tree: Tree, positions: list[int], target: Target, options: Options, scope: StreamScope
) -> dict[int, tuple[str, Conversion]]:
    names, planned = tree.names() if positions else [], {}
    for i in positions:
        name, leaf = names[i], tree.leaves[i]
        origin = checked_framework(name, leaf, "an array, or a list, tuple or dict of arrays")
        with naming_errors(name):
            planned[i] = name, Conversion(leaf, origin, target, options, scope)
    return planned
