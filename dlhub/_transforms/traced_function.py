"""One bridged call under a transform, as a function of the arrays that cross."""

from collections.abc import Callable
from itertools import compress

from dlhub._arrays.capabilities import Precompiled
from dlhub._base.aliases import Array, Result
from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.options import Options
from dlhub._exchange.trees import Rebuilt, Tree
from dlhub._transforms.bridged_containers import BridgedContainers
from dlhub._transforms.flat_function import Differentiated
from dlhub._transforms.templates import ResultTemplate


class TracedFunction:
    """The user's function with the rest of its arguments. `returns` has its results' structure."""

    def __init__(
        self,
        name: str,
        fn: Callable[..., Result],
        arguments: Tree,
        options: Options,
        precompiled: Precompiled | None,
    ) -> None:
        """`arguments` is a tree of `args` and `kwargs` that has released its arrays."""
        self._name, self._fn, self._arguments = name, fn, arguments
        self._may_change_containers, self._precompiled = options.copy, precompiled
        self.returns = ResultTemplate(name)

    def __call__(self, arrays: list[Array]) -> list[Array]:
        rebuilt: Rebuilt = {}
        given = self._arguments.with_arrays(arrays, rebuilt)
        containers = BridgedContainers(() if self._may_change_containers else rebuilt.values(), ())
        results = self.returns.flatten(self._fn(*given["args"], **given["kwargs"]))
        if (changed := containers.first_changed()) is not None:
            raise ArgumentError(
                f"{self._name} changed a {type_name(changed)} of arrays among its arguments, which "
                "under a transform is a copy. Return what is new, or give the function copies of "
                "its own with bridge(..., copy=True)"
            )
        self._check_results()
        return results

    def differentiate(self, arrays: list[Array], wanted: list[bool]) -> Differentiated | None:
        """Its results and its pullback from compiled code, or None if it has none."""
        if self._precompiled is None:
            return None
        given = self._arguments.with_arrays(arrays)
        found = self._precompiled((given["args"], given["kwargs"]), list(compress(arrays, wanted)))
        if found is None:
            return None
        returns, results, pull = found
        self.returns.template = returns.template
        self._check_results()
        return results, pull

    def _check_results(self) -> None:
        # Any other object may hide arrays, which the transform would lose.
        self.returns.allow_only(int | float | complex | str, "under a transform")
