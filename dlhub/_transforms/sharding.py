"""A kernel call on arrays that are spread over a mesh of devices, in no framework's terms."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias, cast

from dlhub._base.aliases import Array
from dlhub._base.text import array_text
from dlhub._exchange.report import Plan, Step
from dlhub._kernels.core import KernelCore
from dlhub._kernels.derivations import Mode, NotDerivableError, Split
from dlhub._signatures.binding import ArrayType
from dlhub._signatures.signature import Axes, Kind, Signature
from dlhub._signatures.sizes import Size, variables
from dlhub._transforms.derived import DerivedCall, Shapes
from dlhub._transforms.traced_call import TracedCall

MeshAxes: TypeAlias = tuple[Hashable, ...]
Layout: TypeAlias = tuple[MeshAxes, ...]
"""For each axis of an array, the axes of the mesh that cut it, outermost first."""

_SPLITS = "splits"


def splits_of(traced: TracedCall) -> tuple[Split, ...]:
    """The ways in which the call may be cut. Raises NotDerivableError if they can't be known."""
    core = traced.core
    if not core.program.filled.issuperset(traced.given_outputs):
        raise NotDerivableError("it leaves a part of an output as it was")
    if (found := core.derived.get(_SPLITS)) is None:
        found = core.derived[_SPLITS] = _analysed(core)
    if isinstance(found, str):
        raise NotDerivableError(found)
    splits: tuple[Split, ...] = found
    return splits


def _analysed(core: KernelCore) -> tuple[Split, ...] | str:
    assert core.signature is not None
    try:
        splits = core.program.splits(core.signature)
    except NotDerivableError as error:
        return error.reason
    # To scale each term of a sum is algebra, which may change an infinity. A derived gradient has
    # moved those factors out of the sum itself, so it may have them back.
    is_gradient = core.origin is not None and Mode.REVERSE in core.origin
    return tuple(
        split._replace(is_free=split.is_free and _is_free_in(core.signature, split))
        for split in splits
        if is_gradient or not split.rescales
    )


def _is_free_in(signature: Signature, split: Split) -> bool:
    """Whether a piece fits the signature too, which may tie sizes that the TIR leaves apart."""
    sizes = {(i, axis): size for i, p in enumerate(signature) for axis, size in enumerate(p.shape)}
    if any(isinstance(size, Axes) for size in sizes.values()):
        return False
    own = {sizes.pop(place) for place in {*split.inputs, *split.outputs}}
    others = {name for size in sizes.values() for name in variables(cast(Size, size))}
    others.update(parameter.name for parameter in signature if parameter.kind is Kind.SCALAR)
    return all(isinstance(size, str) and size not in others for size in own)


class Partition:
    """How one call is spread: where each array has to be, and what each device then computes.

    `inputs` has a layout for each of the call's arrays. `outputs` has one for each array at its
    `result_positions`, and `sums` the mesh axes over which that array's pieces must be added up.
    """

    def __init__(
        self,
        traced: TracedCall,
        types: dict[int, ArrayType],
        layouts: Sequence[Layout],
        fits: Callable[[int, MeshAxes], bool] = lambda size, axes: True,
    ) -> None:
        """`layouts` are the arrays' present ones. `fits` says if the mesh can cut a size so."""
        self._traced, self._types = traced, types
        self._given = dict(zip(traced.positions, layouts, strict=True))
        self.obstacle = ""  # why nothing is known of the kernel's axes
        try:
            self._splits = splits_of(traced)
        except NotDerivableError as error:
            self._splits, self.obstacle = (), error.reason
        self._cuts = self._choose(fits)
        outputs = {i: self._layout(i, lambda split: split.outputs) for i in traced.result_positions}
        self.outputs = list(outputs.values())
        self.inputs = [
            outputs[i] if i in traced.given_outputs else self._layout(i, lambda split: split.inputs)
            for i in traced.positions
        ]
        self.sums = [
            tuple(axis for split, axes in self._cuts.items() if i in split.summed for axis in axes)
            for i in outputs
        ]

    def _choose(self, fits: Callable[[int, MeshAxes], bool]) -> dict[Split, MeshAxes]:
        """Of two splits that meet, a mesh axis cuts the one that leaves more data in place."""
        kept: dict[tuple[Split, MeshAxes], int] = {}
        for split in self._splits:
            for position, axis in split.inputs:
                axes, shape = self._given[position][axis], self._types[position].shape
                if axes and fits(shape[axis], axes):
                    kept[split, axes] = kept.get((split, axes), 0) + math.prod(shape)
        cuts: dict[Split, MeshAxes] = {}
        for split, axes in sorted(kept, key=lambda pair: (-kept[pair], len(pair[0].summed))):
            rivals = [other for other, taken in cuts.items() if set(axes).intersection(taken)]
            if split not in cuts and not any(_meet(split, other) for other in rivals):
                cuts[split] = axes
        return cuts

    def _layout(self, position: int, cut: Callable[[Split], Sequence[tuple[int, int]]]) -> Layout:
        found = {place: axes for split, axes in self._cuts.items() for place in cut(split)}
        return tuple(found.get((position, axis), ()) for axis in range(self._rank(position)))

    def _rank(self, position: int) -> int:
        given = self._given.get(position)
        return len(self._types[position].shape if given is None else given)

    @property
    def is_cut(self) -> bool:
        return bool(self._cuts)

    @property
    def moves_data(self) -> bool:
        """Whether a device needs elements of an input that it doesn't have."""
        return any(self._gathered(position) for position in self._given)

    def _gathered(self, position: int) -> list[int]:
        wanted = self.inputs[self._traced.positions.index(position)]
        pairs = enumerate(zip(self._given[position], wanted, strict=True))
        return [axis for axis, (now, then) in pairs if now and now != then]

    def run(self, pieces: Sequence[Array]) -> list[Array]:
        """One device's piece of each result, from its piece of each array.

        It is the very array that was given, where the kernel has updated that in place.
        """
        traced = self._traced
        if all(split.is_free for split in self._cuts):
            outputs = traced.flatten(traced.call(traced.values(pieces)))
            outputs = outputs if traced.output_positions else []
            updated = traced.result_positions[len(outputs) :]
            return outputs + [pieces[traced.positions.index(position)] for position in updated]
        shapes: Shapes = [self._types[i].shape for i in traced.positions + traced.result_positions]
        return DerivedCall.of(traced, Mode.PIECE, (), [True] * len(self.outputs))(
            traced, pieces, shapes
        )

    def explain(self, framework: str) -> Plan:
        return Plan(tuple(self._steps(framework)))

    def _steps(self, framework: str) -> Iterator[Step]:
        traced = self._traced
        inputs = dict(zip(traced.positions, self.inputs, strict=True))
        outputs = dict(zip(traced.result_positions, self.outputs, strict=True))
        sums = dict(zip(traced.result_positions, self.sums, strict=True))
        for position in sorted(inputs | outputs):
            type_, layout = self._types[position], (outputs | inputs)[position]
            name = traced.subject(position).removeprefix(f"{traced.core.name}: ")
            origin = "kernel" if position not in inputs else _text(framework, self._given[position])
            reason, remedy = self._why(position, layout, sums.get(position, ()))
            nbytes = math.prod(type_.shape) * type_.dtype.bits * type_.dtype.lanes // 8
            source = f"{array_text(type_.dtype, type_.shape)} {origin}"
            copies = bool(remedy)
            yield Step(
                name, source, _text(framework, layout), copies, nbytes * copies, reason, remedy
            )

    def _why(self, position: int, layout: Layout, sums: MeshAxes) -> tuple[str, str]:
        """The reason for what becomes of an array, and the remedy if that takes communication."""
        if position in self._given and (axes := self._gathered(position)):
            is_split = any((position, axes[0]) in split.inputs for split in self._splits)
            if self.obstacle:
                cause, remedy = self.obstacle, "call the kernel on each shard yourself"
            elif is_split:
                cause, remedy = "the other arrays are sharded another way", "shard them alike"
            else:
                cause, remedy = "the kernel reads across that axis", "shard it along another"
            return f"it is gathered along axis {axes[0]}, since {cause}", remedy
        if sums:
            return "it is summed over the shards", "shard an axis that the kernel doesn't sum over"
        return "each device has its own shard" if any(layout) else "each device has all of it", ""


def _meet(first: Split, second: Split) -> bool:
    """Whether one input or one stage has a part in both."""
    return bool(dict(first.inputs).keys() & dict(second.inputs) or first.stages & second.stages)


def _text(framework: str, layout: Layout) -> str:
    cut = [str(axis) for axis, axes in enumerate(layout) if axes]
    return (
        f"{framework} sharded along axis {' and '.join(cut)}" if cut else f"{framework} replicated"
    )
