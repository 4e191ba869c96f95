"""The sizes that compiled code can't take: too large for its indices, or empty in a reduction."""

import math
from collections.abc import Callable, Iterable, Mapping

from dlhub._base.errors import ArgumentError
from dlhub._kernels.program import Build


def check_extents(
    build: Build,
    subject: Callable[[int], str],
    shapes: Mapping[int, tuple[int, ...]],
    spans: Mapping[int, int],
    written: Iterable[int],
) -> bool:
    """Refuse what `build` can't take. False if it would have nothing to write.

    Arrays go by position. `spans` has the elements that a strided one lies across.
    """
    counts = {position: math.prod(shape) for position, shape in shapes.items()}
    for position, count in counts.items():
        if (span := max(count, spans.get(position, 0))) >= 2 ** (build.index_bits - 1):
            remedy = ". Declare the kernel's sizes as int64" if build.index_bits < 64 else ""
            raise ArgumentError(
                f"{subject(position)} must span fewer than 2**{build.index_bits - 1} elements, "
                f"got {span}{remedy}"
            )
    if (
        build.generated
        and not build.checks_sizes
        and {counts[position] for position in written} == {0}
    ):
        return False
    for position, axis in build.nonempty:
        if shapes[position][axis] == 0:
            raise ArgumentError(
                f"{subject(position)} must not be empty along axis {axis}: the reduction would "
                "write nothing. Handle that case first"
            )
    return True
