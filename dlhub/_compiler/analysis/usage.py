"""Proves that a buffer is written in full before it is read. What can't be proved is denied."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dlhub._compiler.analysis.effects import BufferAccess, Effects
from dlhub._compiler.analysis.facts import Facts
from dlhub._compiler.analysis.polynomials import Iteration, Loaded, Poly, Unknown, poly
from dlhub._compiler.analysis.regions import Box, Region, box_inside, join
from dlhub._compiler.tir.scopes import Else, Frame

_MAX_CASES = 16


@dataclass(frozen=True)
class Usage:
    """What a function does to one buffer. An escape is taken for a write, but never as proof."""

    is_stored: bool = False
    escapes: bool = False
    is_filled: bool = False  # every element is written, and none is read before that
    is_updated: bool = False  # its old contents may be read, or it is scattered to


def usage(effects: Effects, position: int) -> Usage:
    """This supposes that no reduction in `effects.reduced` is empty."""
    found, shape = effects.accesses.get(position, []), effects.shapes.get(position, ())
    actions = {access.action for access in found} - {"read"}
    if not actions:
        return Usage()
    # Nothing can go wrong with a buffer that has no elements, so suppose that it has some.
    sizes = (*shape, *map(effects.size, effects.reduced))
    flow = _Flow(effects, shape, effects.ranges.sizes.given(size - 1 for size in sizes))
    reads, writes = flow.sequence(found, 0)
    is_whole = "escape" not in actions and not flow.outside(flow.everything, writes)
    places = [effects.place(access) for access in found if access.action != "read"]
    scatters = any(index.has(Loaded) for place in places for index in place)
    return Usage(
        is_stored="write" in actions,
        escapes="escape" in actions,
        is_filled=is_whole and not reads,
        is_updated=bool(reads) or (scatters and not is_whole),
    )


_Regions: TypeAlias = tuple[list[Region], list[Region]]
"""The reads that may see what was there before a statement, and the writes that it surely makes."""


class _Flow:
    """Follows the accesses to one buffer outwards, a frame of their scopes at a time."""

    def __init__(self, effects: Effects, shape: tuple[Poly, ...], facts: Facts) -> None:
        self.effects, self.shape, self.facts = effects, shape, facts
        self.everything = Box(tuple((poly(0), size) for size in shape)).region
        self.box = functools.cache(lambda region: box_inside(region, facts))

    def sequence(self, accesses: Sequence[BufferAccess], depth: int) -> _Regions:
        """For accesses that share their first `depth` frames."""

        def outermost(access: BufferAccess) -> Frame | BufferAccess:
            frame = (*access.scope.frames[depth:], access)[0]
            return frame.other if isinstance(frame, Else) else frame

        reads: list[Region] = []
        writes: list[Region] = []
        for frame, inside in itertools.groupby(accesses, outermost):
            if isinstance(frame, BufferAccess):
                new = self.access(frame)
            else:
                new = self.frame(frame, list(inside), depth)
            reads += [part for read in new[0] for part in self.outside(read, writes)]
            writes += new[1]
        return list(dict.fromkeys(reads)), list(dict.fromkeys(writes))

    def access(self, access: BufferAccess) -> _Regions:
        if access.action == "escape":
            return [], [self.everything]
        region = Region(self.effects.place(access))
        return ([region], []) if access.action == "read" else ([], [region])

    def frame(self, frame: Frame, inside: list[BufferAccess], depth: int) -> _Regions:
        meaning, ranges = self.effects.ranges.meaning(frame, inside[0].scope), self.effects.ranges
        others = [each for each in inside if each.scope.frames[depth] is not frame]
        reads, writes = self.sequence([each for each in inside if each not in others], depth + 1)
        other_reads, other_writes = self.sequence(others, depth + 1)
        fails = [ranges.meaning(a.scope.frames[depth], a.scope).conditions for a in others[:1]]
        either_way = [w for w in writes if other_writes and not self.outside(w, other_writes)]
        either_way += [w for w in other_writes if not self.outside(w, writes)]
        reads = [read.where(*meaning.conditions) for read in reads]
        reads += [read.where(*fails[0]) for read in other_reads]
        writes = [self.guarded(w, meaning.conditions) for w in writes if w not in either_way]
        writes += [self.guarded(w, fails[0]) for w in other_writes if w not in either_way]
        writes = either_way + writes
        return (
            self.repeat(meaning.iteration, reads, writes) if meaning.iteration else (reads, writes)
        )

    def guarded(self, write: Region, guards: Sequence[Poly]) -> Region:
        """A guard that only keeps the write inside the buffer leaves no element out."""
        bounds = [size - index - 1 for size, index in zip(self.shape, write.indices, strict=True)]
        return write.where(*(guard for guard in guards if guard not in bounds))

    def repeat(self, loop: Iteration, reads: list[Region], writes: list[Region]) -> _Regions:
        if len(writes) > 1:  # such as y[2*i] and y[2*i + 1], which fill nothing by themselves
            boxes = [box for write in writes if (box := self.box(write))]
            writes += [box.region for box in join(boxes) if box not in boxes]
        exposed = [self.across(loop, read, writes) for read in reads]
        return [r for r in exposed if self.is_possible(r)], [w.over(loop) for w in writes]

    def across(self, loop: Iteration, read: Region, writes: list[Region]) -> Region:
        """A reduction or a scan reads what the iteration before wrote, except in the first."""
        previous = [write.rewritten({loop: poly(loop) - 1}) for write in writes]
        if self.outside(read.where(poly(loop) - 1), previous):
            return read.over(loop)
        return read.rewritten({loop: poly(0)}).where(loop.extent - 1)

    def outside(self, region: Region, writes: list[Region]) -> list[Region]:
        """The cases in which `region` may reach an element that `writes` don't."""
        if region in writes and not any(part.has(Unknown) for part in region.conditions):
            return []
        facts = self.facts.given(region.conditions)
        boxes = [box for write in writes if (box := self.box(write))]
        cases = [region]
        for box in dict.fromkeys([*join(boxes), *boxes]):
            if self.contains(box, region, facts):
                doubts = [guard for guard in box.guards if not facts.imply(guard)]
                narrower = [case.where(-guard - 1) for case in cases for guard in doubts]
                if len(narrower) <= _MAX_CASES:
                    cases = [case for case in narrower if self.is_possible(case)]
        return cases

    def contains(self, box: Box, region: Region, facts: Facts) -> bool:
        return all(
            (facts.imply(-start) or facts.imply(index - start))
            and (facts.imply(stop - size) or facts.imply(stop - index - 1))
            for (start, stop), index, size in zip(
                box.ranges, region.indices, self.shape, strict=True
            )
        )

    def is_possible(self, region: Region) -> bool:
        facts = self.facts.given(region.conditions)
        return not any(facts.imply(-guard - 1) for guard in region.guards)
