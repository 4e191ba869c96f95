"""Proves that a buffer is written in full before it is read. What can't be proved is denied."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from dlhub._compiler.analysis.algebra import Facts, Loaded, Loop, Poly, Unknown, poly
from dlhub._compiler.analysis.effects import Branch, Effect, Effects, Repeat, Touch
from dlhub._compiler.analysis.regions import Box, Region, box_inside, join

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
    touches = [t for t in effects.touches if t.position == position and t.action != "read"]
    if not touches:
        return Usage()
    actions = {touch.action for touch in touches}
    shape = effects.shapes[position]
    # Nothing can go wrong with a buffer that has no elements, so suppose that it has some.
    facts = effects.facts.given(size - 1 for size in (*shape, *map(effects.size, effects.reduced)))
    flow = _Flow(position, shape, facts)
    reads, writes = flow.sequence(effects.body)
    is_whole = not flow.outside(flow.everything, writes) and not effects.may_stop_early
    is_whole &= "escape" not in actions
    scatters = any(index.has(Loaded) for touch in touches for index in touch.region.indices)
    return Usage(
        is_stored="write" in actions,
        escapes="escape" in actions,
        is_filled=is_whole and not reads,
        is_updated=bool(reads) or (scatters and not is_whole),
    )


class _Flow:
    """For each statement: the reads that may see what was there before it, and its sure writes."""

    def __init__(self, position: int, shape: tuple[Poly, ...], facts: Facts) -> None:
        self.position, self.shape, self.facts = position, shape, facts
        self.everything = Box(tuple((poly(0), size) for size in shape)).region
        self.box = functools.cache(lambda region: box_inside(region, facts))

    def sequence(self, effects: Sequence[Effect]) -> tuple[list[Region], list[Region]]:
        reads: list[Region] = []
        writes: list[Region] = []
        for effect in effects:
            new_reads, new_writes = self.effect(effect)
            reads += [part for read in new_reads for part in self.outside(read, writes)]
            writes += new_writes
        return list(dict.fromkeys(reads)), list(dict.fromkeys(writes))

    def effect(self, effect: Effect) -> tuple[list[Region], list[Region]]:
        if isinstance(effect, Repeat):
            return self.repeat(effect)
        if isinstance(effect, Branch):
            return self.branch(effect)
        return self.touch(effect) if effect.position == self.position else ([], [])

    def touch(self, touch: Touch) -> tuple[list[Region], list[Region]]:
        if touch.action == "read":
            return [touch.region], []
        return [], [touch.region if touch.action == "write" else self.everything]

    def branch(self, branch: Branch) -> tuple[list[Region], list[Region]]:
        reads, writes = self.sequence(branch.body)
        other_reads, other_writes = self.sequence(branch.other_body)
        either_way = [w for w in writes if not self.outside(w, other_writes)]
        either_way += [w for w in other_writes if not self.outside(w, writes)]
        return (
            [read.where(*branch.guards) for read in reads]
            + [read.where(*branch.other_guards) for read in other_reads],
            either_way
            + [self.guarded(w, branch.guards) for w in writes if w not in either_way]
            + [self.guarded(w, branch.other_guards) for w in other_writes if w not in either_way],
        )

    def guarded(self, write: Region, guards: Sequence[Poly]) -> Region:
        """A guard that only keeps the write inside the buffer leaves no element out."""
        bounds = [size - index - 1 for size, index in zip(self.shape, write.indices, strict=True)]
        return write.where(*(guard for guard in guards if guard not in bounds))

    def repeat(self, repeat: Repeat) -> tuple[list[Region], list[Region]]:
        loop = repeat.loop
        reads, writes = self.sequence(repeat.body)
        if len(writes) > 1:  # such as y[2*i] and y[2*i + 1], which fill nothing by themselves
            boxes = [box for write in writes if (box := self.box(write))]
            writes += [box.region for box in join(boxes) if box not in boxes]
        exposed = [self.across(loop, read, writes) for read in reads]
        return [r for r in exposed if self.is_possible(r)], [w.over(loop) for w in writes]

    def across(self, loop: Loop, read: Region, writes: list[Region]) -> Region:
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
