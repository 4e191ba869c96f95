"""A function that JAX can't see into, as a primitive that it batches, differentiates and lowers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dlhub._base.aliases import Array, Context, Gradient, Result
from dlhub._base.dtypes import parse_dtype
from dlhub._base.errors import ArgumentError, ExchangeError
from dlhub.kernels._checks import ArrayType

JaxValue: TypeAlias = Any
"""What JAX passes to a primitive's rules: an array, a tracer, an abstract or an MLIR value."""


class Operation(ABC):
    """One call, from arrays to arrays. Since it is callable, JAX's caches hold it weakly."""

    name: str

    @abstractmethod
    def __call__(self, arrays: Sequence[Array]) -> list[jax.Array]:
        """The outputs, for concrete arrays."""

    @abstractmethod
    def predict(self, inputs: list[ArrayType]) -> list[ArrayType]:
        """The outputs' types."""

    @abstractmethod
    def lower(self, context: Context, arrays: Sequence[Array], platform: str) -> list[jax.Array]:
        """The outputs, from a custom call in the module that `context` is building."""

    @abstractmethod
    def pull_back(
        self,
        inputs: Sequence[JaxValue],
        outputs: Sequence[Array],
        grads: list[Gradient],
        wanted: list[bool],
    ) -> list[Gradient]:
        """A gradient, or None, for each input. Complex ones follow torch's convention."""

    def apply(self, arrays: Sequence[Array]) -> list[jax.Array]:
        axes = frozenset().union(*map(_varying_axes, arrays))
        return list(_call.bind(*(_varied(_whole(each), axes) for each in arrays), operation=self))

    def __repr__(self) -> str:
        return self.name


def type_of(subject: str, array: JaxValue) -> ArrayType:
    if (dtype := parse_dtype(array.dtype.name)) is None:
        raise ExchangeError(
            f"{subject} must have a dtype that DLPack has, got {array.dtype}. Cast it; for a PRNG "
            "key, pass jax.random.key_data(key)"
        )
    return ArrayType(dtype, tuple(array.shape))


def is_differentiable(array: JaxValue) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def conjugated(grad: Gradient) -> Gradient:
    """Between JAX's convention for a complex gradient and torch's."""
    return jnp.conj(grad) if grad is not None and jnp.iscomplexobj(grad) else grad


def _whole(array: JaxValue) -> JaxValue:
    """XLA gathers a custom call's operands, which an explicit mesh's types must say."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))


def _varying_axes(array: JaxValue) -> frozenset[Hashable]:
    """Those of an enclosing shard_map."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _varied(array: JaxValue, axes: frozenset[Hashable]) -> JaxValue:
    missing = axes - _varying_axes(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def _predict(*inputs: JaxValue, operation: Operation) -> list[JaxValue]:
    whole = inputs[0].sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        inputs[0].update(shape=type_.shape, dtype=str(type_.dtype), weak_type=False, sharding=whole)
        for type_ in operation.predict([type_of(operation.name, each) for each in inputs])
    ]


def _lower(context: Context, *operands: JaxValue, operation: Operation, platform: str) -> Result:
    def lowered(*arrays: Array) -> list[jax.Array]:
        return operation.lower(context, arrays, platform)

    return mlir.lower_fun(lowered, multiple_results=True)(context, *operands)


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, operation: Operation) -> Result:
    def one(example: list[Array]) -> list[Array]:
        return operation.apply(
            [a if e is None else e for a, e in zip(arrays, example, strict=True)]
        )

    pairs = zip(arrays, axes, strict=True)
    outputs = jax.lax.map(one, [None if i is None else jnp.moveaxis(a, i, 0) for a, i in pairs])
    return outputs, [0] * len(outputs)


def _differentiate(
    inputs: Sequence[JaxValue], tangents: Sequence[Gradient], *, operation: Operation
) -> Result:
    """Reverse mode transposes the tangents' primitive, so only forward mode would evaluate it."""
    outputs = operation.apply(inputs)
    wanted = tuple(
        not isinstance(tangent, ad.Zero) and is_differentiable(array)
        for array, tangent in zip(inputs, tangents, strict=True)
    )
    moving = [tangent for tangent, is_wanted in zip(tangents, wanted, strict=True) if is_wanted]
    found = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    inexact = [i for i, output in enumerate(outputs) if is_differentiable(output)]
    if moving and inexact:
        linear = _tangents.bind(*inputs, *outputs, *moving, operation=operation, wanted=wanted)
        for i, tangent in zip(inexact, linear, strict=True):
            found[i] = tangent
    return outputs, found


def _predict_tangents(
    *operands: JaxValue, operation: Operation, wanted: tuple[bool, ...]
) -> list[JaxValue]:
    outputs = operands[len(wanted) : -sum(wanted)]
    return [output.to_tangent_aval() for output in outputs if is_differentiable(output)]


def _transpose(
    cotangents: Sequence[Gradient],
    *operands: JaxValue,
    operation: Operation,
    wanted: tuple[bool, ...],
) -> list[Gradient]:
    found: list[Gradient] = [None] * len(operands)
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return found
    first = len(operands) - sum(wanted)
    known = [jnp.asarray(each) for each in operands[:first]]  # some may be Python's numbers
    inputs, outputs = known[: len(wanted)], known[len(wanted) :]
    given = (conjugated(jnp.asarray(ad.instantiate_zeros(each))) for each in cotangents)
    grads = [next(given) if is_differentiable(output) else None for output in outputs]
    gradients = operation.pull_back(inputs, outputs, grads, list(wanted))
    for place, i in enumerate((i for i, is_wanted in enumerate(wanted) if is_wanted), first):
        if gradients[i] is not None and ad.is_undefined_primal(operands[place]):
            found[place] = _varied(conjugated(gradients[i]), _varying_axes(inputs[i]))
    return found


def _refuse_forward_mode(*operands: JaxValue, operation: Operation, wanted: object) -> NoReturn:
    raise ArgumentError(
        f"{operation.name} has no forward-mode derivative. Use reverse mode: jax.grad, vjp or "
        "jacrev, and jacrev(jacrev(f)) for a Hessian"
    )


_call = Primitive("dlhub_call")
_call.multiple_results = True
_call.def_impl(lambda *arrays, operation: operation([jnp.asarray(each) for each in arrays]))
_call.def_abstract_eval(_predict)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_call, functools.partial(_lower, platform=_platform), platform=_platform)
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _differentiate

# Its operands are a call's inputs, its outputs, and the tangents of the inputs that are `wanted`.
_tangents = Primitive("dlhub_tangents")
_tangents.multiple_results = True
_tangents.def_impl(_refuse_forward_mode)
_tangents.def_abstract_eval(_predict_tangents)
mlir.register_lowering(_tangents, _refuse_forward_mode)
batching.primitive_batchers[_tangents] = ad.primitive_jvps[_tangents] = _refuse_forward_mode
ad.primitive_transposes[_tangents] = _transpose
