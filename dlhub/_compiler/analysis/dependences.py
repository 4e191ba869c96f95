"""The one analysis of dependences: which loops' iterations touch none of each other's elements.

A loop *separates* some accesses if the element tells which iteration it is. In `y[i*m + j]` with
`j` below `m`, the element tells `i`, as its higher digit, and after that `j`. In `y[i + j]` it
tells neither.
"""

from collections import defaultdict
from collections.abc import Sequence

from tvm import ir, s_tir, tirx

from dlhub._compiler.analysis.effects import accesses
from dlhub._compiler.analysis.facts import Facts
from dlhub._compiler.analysis.polynomials import Atom, Iteration, Poly, Unknown, poly
from dlhub._compiler.analysis.ranges import Ranges
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.nodes import find, is_pure, operation, sizes_in
from dlhub._compiler.tir.scopes import Loop, Scope

_PLAIN = (
    *(tirx.For, tirx.SeqStmt, tirx.IfThenElse, tirx.While, s_tir.SBlockRealize, s_tir.SBlock),
    *(tirx.BufferStore, tirx.AllocBuffer, tirx.Bind),
)


def is_transparent(nest: Stmt) -> bool:
    """Whether all that `nest` does is seen in its loads and stores."""
    indices = [i for node in find(nest, ir.TensorLoad, tirx.BufferStore) for i in node.indices]
    return (
        all(isinstance(statement, _PLAIN) for statement in find(nest, tirx.Stmt))
        and is_pure(nest)
        and not any("address" in operation(call) for call in find(nest, ir.Call))
        and not find(nest, s_tir.MatchBufferRegion)
        and not find(indices, tirx.Ramp, tirx.Broadcast)
    )


def independent_loops(nest: Stmt) -> set[Expr]:
    """The variables of the loops around all of a transparent nest that may run in any order."""
    private = {node.buffer for node in find(nest, tirx.AllocBuffer)}
    written = {store.buffer for store in find(nest, tirx.BufferStore)} - private
    places = defaultdict(list)
    for access in accesses(nest):
        if access.buffer in written:
            places[access.buffer].append((access.indices or (), access.scope))
    ranges, found = Ranges(sizes_in(nest)), {loop.loop_var for loop in find(nest, tirx.For)}
    return found.intersection(*(separating_loops(own, ranges) for own in places.values()))


def separating_loops(places: Sequence[tuple[Sequence[Expr], Scope]], ranges: Ranges) -> set[Expr]:
    """The variables of the loops that separate some accesses to one buffer."""
    scope = places[0][1]
    loops = [frame for frame in scope.frames if isinstance(frame, Loop)]
    iterations = {loop.var: ranges.meaning(loop, scope).iteration for loop in loops}
    values = [[ranges.value(each, inner) for each in indices] for indices, inner in places]
    common = [first for first, *others in zip(*values, strict=True) if set(others) <= {first}]
    common = [each for each in common if not each.has(Unknown)]
    facts = ranges.sizes.given(each.extent - 1 for each in iterations.values() if each)
    known: set[Atom] = {each for each in iterations.values() if each and each.extent == 1}
    while told := {atom for each in common if (atom := _highest_digit(each, known, facts))}:
        known |= told
    return {variable for variable, iteration in iterations.items() if iteration in known}


def _highest_digit(position: Poly, known: set[Atom], facts: Facts) -> Atom | None:
    """An atom that isn't known yet, and that moves `position` by more than all such others can."""

    def is_known(atom: Atom) -> bool:
        counts = {each for each in poly(atom).mentions if isinstance(each, Iteration)}
        return atom in known or counts <= known

    position = Poly(term for term in position.terms.items() if not all(map(is_known, term[0])))
    for atom in (atom for atom in position.atoms if not is_known(atom)):
        weight = position.coefficient(atom)
        rest = position - weight * atom
        free = {a for a in rest.mentions if isinstance(a, Iteration) and a not in known}
        if all(map(is_known, weight.atoms)) and not any(each.extent.varies for each in free):
            reach = rest - rest.replace({each: poly(Iteration(each.extent)) for each in free})
            if any(facts.imply(step - 1 - reach) for step in (weight, -weight)):
                return atom
    return None
