"""Which elements a loop nest touches. A write is only ever understated, and a read overstated."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from dlhub._compiler.analysis.facts import Facts
from dlhub._compiler.analysis.polynomials import Atom, Iteration, Poly, Quotient, Unknown, poly
from dlhub._compiler.analysis.ranges import Ranges
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.scopes import Loop, Scope

_MAX_REWRITES = 200


@dataclass(frozen=True)
class Region:
    """The elements at `indices`, for all values of `loops` that leave no guard negative."""

    indices: tuple[Poly, ...]
    loops: tuple[Iteration, ...] = ()  # outermost first
    guards: tuple[Poly, ...] = ()

    def where(self, *guards: Poly) -> "Region":
        return replace(self, guards=tuple(dict.fromkeys(self.guards + guards)))

    def over(self, *loops: Iteration) -> "Region":
        return replace(self, loops=loops + self.loops)

    def rewritten(self, values: dict[Atom, Poly]) -> "Region":
        """With `values` put for some variables, which stop being its loops."""
        values, loops = dict(values), []
        for loop in self.loops:
            if loop not in values:
                extent = loop.extent.replace(values)
                loops.append(loop if extent == loop.extent else Iteration(extent))
                values |= {} if loops[-1] is loop else {loop: poly(loops[-1])}
        return Region(
            tuple(index.replace(values) for index in self.indices),
            tuple(loops),
            tuple(guard.replace(values) for guard in self.guards),
        )

    def uses(self, atom: Atom) -> bool:
        parts = (*self.indices, *self.guards, *(loop.extent for loop in self.loops))
        return any(atom in part.mentions for part in parts)

    @property
    def conditions(self) -> tuple[Poly, ...]:
        """What holds whenever one of its elements is touched."""
        return (*self.guards, *(loop.extent - 1 for loop in self.loops))


@dataclass(frozen=True)
class Box:
    """A range of each axis, all of it written if no guard is negative."""

    ranges: tuple[tuple[Poly, Poly], ...]
    guards: frozenset[Poly] = frozenset()

    @property
    def region(self) -> Region:
        indices, loops = [], []
        for start, stop in self.ranges:
            if stop - start == 1:
                indices.append(start)
            else:
                loops.append(Iteration(stop - start))
                indices.append(start + loops[-1])
        return Region(tuple(indices), tuple(loops), tuple(self.guards))

    def joined(self, other: "Box") -> "Box | None":
        """Both as one box, if one ends where the other starts."""
        axes = [axis for axis, span in enumerate(self.ranges) if span != other.ranges[axis]]
        if len(axes) != 1 or self.guards != other.guards:
            return None
        (axis,) = axes
        for first, second in itertools.permutations((self.ranges[axis], other.ranges[axis])):
            if first[1] == second[0]:
                ranges = (*self.ranges[:axis], (first[0], second[1]), *self.ranges[axis + 1 :])
                return Box(ranges, self.guards)
        return None


def join(boxes: Iterable[Box]) -> list[Box]:
    """The boxes, with neighbours made one."""
    joined: list[Box] = []
    for box in dict.fromkeys(boxes):
        while pair := next(((b, both) for b in joined if (both := b.joined(box))), None):
            joined.remove(pair[0])
            box = pair[1]
        joined.append(box)
    return joined


def fills(
    shape: Iterable[Expr],
    indices: Iterable[Expr],
    loops: Iterable[Loop],
    scope: Scope,
    ranges: Ranges,
) -> bool:
    """Whether `indices` reach every element of `shape`, over some of the loops of their scope."""
    counts = tuple(filter(None, (ranges.meaning(loop, scope).iteration for loop in loops)))
    box = box_inside(Region(tuple(ranges.value(i, scope) for i in indices), counts), ranges.sizes)
    return box == Box(tuple((poly(0), ranges.value(size, scope)) for size in shape))


def box_inside(region: Region, facts: Facts) -> Box | None:
    """A box that `region` fills, found by undoing its schedule one step at a time."""
    for _ in range(_MAX_REWRITES):
        region = replace(region, guards=tuple(g for g in region.guards if not facts.imply(g)))
        simpler = next(_simpler(region, facts), None)
        if simpler is None:
            break
        region = simpler
    ranges, unused = [], set(region.loops)
    for index in region.indices:
        start, count = index, poly(1)
        if loop := next((loop for loop in unused if loop in index.mentions), None):
            unused.remove(loop)
            backwards = index.terms.get((loop,)) == -1
            start, count = (
                index + loop - loop.extent + 1 if backwards else index - loop,
                loop.extent,
            )
        ranges.append((start, start + count))
    parts = [*itertools.chain(*ranges), *region.guards]
    if unused or any(p.has(Unknown) or not p.mentions.isdisjoint(region.loops) for p in parts):
        return None
    return Box(tuple(ranges), frozenset(region.guards))


def _simpler(region: Region, facts: Facts) -> Iterator[Region]:
    """Regions within `region` whose loops are closer to one for each axis."""
    for loop in reversed(region.loops):  # it moves no index, so its first iteration will do
        if loop.extent == 1 or not any(loop in index.mentions for index in region.indices):
            yield region.rewritten({loop: poly(0)}).where(loop.extent - 1)
    if any(not loop.extent.mentions.isdisjoint(region.loops) for loop in region.loops):
        return
    for loop, guard in itertools.product(region.loops, region.guards):  # a guard cuts it short
        limit = guard + loop + 1
        if limit.mentions.isdisjoint(region.loops) and facts.imply(loop.extent - limit):
            shorter = Iteration(limit)
            yield region.rewritten({loop: poly(shorter)}).over(shorter)
    for outer, inner in itertools.permutations(region.loops, 2):  # two are the halves of a split
        whole = Iteration(outer.extent * inner.extent)
        merged = region.rewritten({inner: poly(whole) - inner.extent * outer})
        if not merged.uses(outer):
            yield merged.rewritten({outer: poly(0)}).over(whole).where(inner.extent)
    quotients = {a for index in region.indices for a in index.mentions if isinstance(a, Quotient)}
    for loop in region.loops:  # it is two loops fused
        divisors = [q.divisor for q in quotients if q.numerator.atom is loop]
        for step in divisors:
            fixed = step.mentions.isdisjoint(region.loops)
            if fixed and not any(other.divide(step)[1] for other in divisors):
                outer, inner = Iteration(loop.extent // step), Iteration(step)
                yield region.rewritten({loop: step * outer + inner}).over(outer, inner)
