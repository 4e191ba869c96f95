"""Differentiating a JAX function for another framework."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from dlhub._arrays.capabilities import ArrayFunction
from dlhub._base.aliases import Argument, Array, Gradient, Nested, Result
from dlhub._transforms.flat_function import scatter
from dlhub._transforms.templates import ResultTemplate
from dlhub.adapters._jax._primitives import JaxValue, conjugated, is_differentiable

_Type = tuple[tuple[int, ...], np.dtype[Any]]
_JITTED = type(jax.jit(abs))


def differentiate(
    function: ArrayFunction, arrays: list[Array], wanted: list[bool]
) -> tuple[list[Array], ArrayFunction]:
    results, vjp = _vjp(function, arrays, wanted)
    return results, functools.partial(_pull, vjp, _cotangent_types(results))


def _vjp(
    function: ArrayFunction, arrays: Sequence[Array], wanted: Sequence[bool]
) -> tuple[list[Array], JaxValue]:
    def moved(*moving: Array) -> tuple[list[Array], list[Array]]:
        pairs = zip(arrays, scatter(moving, wanted), strict=True)
        results = function([array if new is None else new for array, new in pairs])
        return list(filter(is_differentiable, results)), results

    _, vjp, results = jax.vjp(moved, *compress(arrays, wanted), has_aux=True)
    return results, vjp


def _cotangent_types(results: Sequence[Array]) -> list[_Type | None]:
    return [(each.shape, each.dtype) if is_differentiable(each) else None for each in results]


def _pull(vjp: JaxValue, types: list[_Type | None], grads: list[Gradient]) -> list[Gradient]:
    pairs = zip(grads, types, strict=True)
    return list(map(conjugated, vjp([_cotangent(grad, *type_) for grad, type_ in pairs if type_])))


def _cotangent(grad: Gradient, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if grad is None:
        return np.zeros(shape, dtype)
    return conjugated(grad if grad.dtype == dtype else grad.astype(dtype))


class Rearranging:
    """A callable that only rearranges the arguments and results of another, which it `applies`."""

    applies: Callable[..., Result]


def is_jitted(function: object) -> bool:
    """Whether its Python runs only to be traced, as under `jax.jit` or Equinox's `filter_jit`."""
    function = function.applies if isinstance(function, Rearranging) else function
    return isinstance(function, _JITTED) or type(function).__module__ == "equinox._jit"


class _Call(NamedTuple):
    """What a compiled forward pass is specialised for, besides its arrays' types."""

    structure: Any  # of the arguments
    constants: tuple[Hashable, ...]  # a bool or a str for each leaf, and None for an array
    wanted: tuple[bool, ...]  # for each array


@jax.tree_util.register_static
@dataclass(eq=False)
class _Traced:
    """What tracing a forward pass has found. JAX's cache gives it back with each call's results."""

    returns: ResultTemplate
    cotangent_types: list[_Type | None]
    vjp_structure: Any
    sources: list[int | None]  # for each residual, the index of the input that it is, if any


class CompiledPullbacks:
    """The forward and backward passes of a jitted function, each as one compiled function.

    Outside `jit`, `jax.vjp` takes a jitted function apart in Python on every call, which costs
    several times as much as a small step's arithmetic.
    """

    def __init__(self, name: str, function: Callable[..., Result]) -> None:
        self._forward = jax.jit(functools.partial(_forward, name, function), static_argnums=0)
        self._backward = jax.jit(functools.partial(_backward), static_argnums=0)

    def __call__(
        self, arguments: Nested, moving: list[Array]
    ) -> tuple[ResultTemplate, list[Array], ArrayFunction] | None:
        leaves, structure = jax.tree.flatten(arguments)
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        constants = tuple(None if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
        # The function itself may take a number as an array, and each value would be compiled.
        if not all(each is None or type(each) in (bool, str) for each in constants):
            return None
        moving_ids = set(map(id, moving))
        wanted = tuple(id(array) in moving_ids for array in arrays)
        place = {id(array): i for i, array in enumerate(compress(arrays, wanted))}
        order = [place[id(array)] for array in moving]  # JAX sorts a dict's keys
        traced, results, made = self._forward(_Call(structure, constants, wanted), arrays)
        residuals = [
            new if source is None else arrays[source]
            for source, new in zip(traced.sources, made, strict=True)
        ]

        def vjp(cotangents: list[Array]) -> list[Array]:
            gradients = self._backward(traced, residuals, cotangents)
            return [gradients[i] for i in order]

        return traced.returns, results, functools.partial(_pull, vjp, traced.cotangent_types)


def _forward(
    name: str, function: Callable[..., Result], call: _Call, arrays: list[Array]
) -> tuple[_Traced, list[Array], list[Array]]:
    returns = ResultTemplate(name)

    def flat(given: list[Argument]) -> list[Array]:
        remaining = iter(given)
        leaves = [next(remaining) if each is None else each for each in call.constants]
        args, kwargs = call.structure.unflatten(leaves)
        return returns.flatten(function(*args, **kwargs))

    results, vjp = _vjp(flat, arrays, call.wanted)
    residuals, vjp_structure = jax.tree.flatten(vjp)
    # XLA would copy an input to return it, and most residuals are the weights.
    inputs = {id(array): i for i, array in enumerate(arrays)}
    sources = [inputs.get(id(each)) for each in residuals]
    made = [None if id(each) in inputs else each for each in residuals]
    return _Traced(returns, _cotangent_types(results), vjp_structure, sources), results, made


def _backward(traced: _Traced, residuals: list[Array], cotangents: list[Array]) -> Result:
    return traced.vjp_structure.unflatten(residuals)(cotangents)
