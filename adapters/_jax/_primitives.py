"""A function that JAX can't see into, as a primitive that it batches, differentiates and lowers."""

import functools
import itertools
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from dlhub._base.aliases import Array, Context, Gradient, Result
from dlhub._base.dtypes import DType, parse_dtype
from dlhub._base.errors import ArgumentError, ExchangeError
from dlhub._signatures.binding import ArrayType
from dlhub.adapters._jax._meshes import layout_of_spec, mesh_of, spec_of
from dlhub.adapters._jax._partitioning import Partitioner, ask_for_devices, explicit_mesh

JaxValue: TypeAlias = Any
"""What JAX passes to a primitive's rules: an array, a tracer, an abstract or an MLIR value."""


class Operation(ABC):
    """One call, from arrays to arrays. Since it is callable, JAX's caches hold it weakly."""

    name: str
    is_repeatable = True
    """Whether a second run gives the same outputs, and has no other effect."""
    has_effects = False
    """Whether it changes anything besides its outputs. `predict` may be what finds that out."""
    partitioner: Partitioner | None = None
    """How it runs on shards. Without one, its operands are gathered."""
    needs_zero_gradients = True
    """Whether a `pull_back` that gets the outputs needs zeros, and not None, for an unused one."""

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

    def expect_gradient(self) -> None:  # noqa: B027
        """Learn that `pull_back` may follow the runs from now on."""

    def read_by_gradient(self, wanted: Sequence[bool]) -> Sequence[int] | None:
        """The only inputs that a derivative needs; else None, and it gets the outputs too.

        Then `pull_back` gets None for the rest, and for an output's gradient that is zero.
        """
        return None

    def push_forward(self, inputs: Sequence[Array], tangents: list[Gradient]) -> list[Gradient]:
        """A tangent, or None, for each output."""
        raise no_forward_mode(self.name)

    def batched(self, arrays: Sequence[Array], batched: list[bool]) -> list[jax.Array] | None:
        """The outputs where some arrays have a new first axis. None if that takes a loop."""
        return None

    def apply(self, arrays: Sequence[Array]) -> list[jax.Array]:
        axes = frozenset().union(*map(_varying_axes, arrays))
        avals = list(map(jax.typeof, arrays))
        if (mesh := explicit_mesh(avals)) is not None:
            # Where a mesh's axes are explicit, the types must say what is gathered.
            partition = self.partitioner and self.partitioner.by_types(avals)
            specs = map(spec_of, partition.inputs if partition else [()] * len(avals))
            arrays = [_resharded(a, jax.NamedSharding(mesh, next(specs))) for a in arrays]
        return list(_call.bind(*(_varied(each, axes) for each in arrays), operation=self))

    def __repr__(self) -> str:
        return self.name


def type_of(subject: str, array: JaxValue) -> ArrayType:
    if (dtype := _parsed(array.dtype)) is None:
        raise ExchangeError(
            f"{subject} must have a dtype that DLPack has, got {array.dtype}. Cast it; for a PRNG "
            "key, pass jax.random.key_data(key)"
        )
    return ArrayType(dtype, tuple(array.shape))


@functools.cache
def _parsed(dtype: JaxValue) -> DType | None:
    return parse_dtype(dtype.name)  # NumPy takes microseconds to spell it


def is_differentiable(array: JaxValue) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def no_forward_mode(name: str, obstacle: str = "") -> ArgumentError:
    return ArgumentError(
        f"{name} has no forward-mode derivative{obstacle}. Use reverse mode: jax.grad, vjp or "
        "jacrev, and jacrev(jacrev(f)) for a Hessian"
    )


def conjugated(grad: Gradient) -> Gradient:
    """Between JAX's convention for a complex gradient and torch's."""
    return jnp.conj(grad) if grad is not None and jnp.iscomplexobj(grad) else grad


def _resharded(array: JaxValue, sharding: JaxValue) -> JaxValue:
    """`array`, with a type that has this sharding along a mesh's explicit axes."""
    aval = jax.typeof(array)
    now, wanted = (layout_of_spec(each.spec, aval.ndim) for each in (aval.sharding, sharding))
    if now == wanted:
        return array
    mesh = mesh_of(array) or (sharding.mesh if any(wanted) else aval.sharding.mesh)
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, spec_of(wanted)))


def _like(array: JaxValue, type_: JaxValue) -> JaxValue:
    """A derivative, spread over the mesh as its primal value's type says."""
    return _varied(_resharded(array, type_.sharding), frozenset(type_.manual_axis_type.varying))


def _varying_axes(array: JaxValue) -> frozenset[Hashable]:
    """Those of an enclosing shard_map."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _varied(array: JaxValue, axes: frozenset[Hashable]) -> JaxValue:
    missing = axes - _varying_axes(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def _predict(*inputs: JaxValue, operation: Operation) -> tuple[list[JaxValue], JaxValue]:
    types = operation.predict([type_of(operation.name, each) for each in inputs])
    partition = operation.partitioner and operation.partitioner.by_types(inputs)
    mesh = explicit_mesh(inputs) or inputs[0].sharding.mesh
    outputs = [
        inputs[0].update(
            shape=type_.shape,
            dtype=str(type_.dtype),
            weak_type=False,
            sharding=jax.NamedSharding(mesh, spec_of(layout)),
        )
        for type_, layout in zip(
            types, partition.outputs if partition else [()] * len(types), strict=True
        )
    ]
    return outputs, _callback_effects() if operation.has_effects else frozenset()


@functools.cache
def _callback_effects() -> JaxValue:
    """Those of `jax.debug.callback`, which every transform allows. They have no public name."""
    return jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def _lower(context: Context, *operands: JaxValue, operation: Operation, platform: str) -> Result:
    def whole(*arrays: Array) -> list[jax.Array]:
        return operation.lower(context, arrays, platform)

    lowered = operation.partitioner.lowering(context, whole) if operation.partitioner else whole
    return mlir.lower_fun(lowered, multiple_results=True)(context, *operands)


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, operation: Operation) -> Result:
    def one(example: list[Array]) -> list[Array]:
        return operation.apply(
            [a if e is None else e for a, e in zip(arrays, example, strict=True)]
        )

    arrays = [a if not i else jnp.moveaxis(a, i, 0) for a, i in zip(arrays, axes, strict=True)]
    batched = [axis is not None for axis in axes]
    if (outputs := operation.batched(arrays, batched)) is None:
        outputs = jax.lax.map(one, [a if b else None for a, b in zip(arrays, batched, strict=True)])
    return outputs, [0] * len(outputs)


class _Linearization(NamedTuple):
    """What the operands of `_tangents` are: some of a call's inputs and outputs, then tangents."""

    types: tuple[JaxValue, ...]  # of all the inputs, and then the outputs
    saved: tuple[int, ...]  # indices among those
    wanted: tuple[bool, ...]  # for each input, whether it has a tangent

    def split(self, operands: Sequence[JaxValue]) -> tuple[list[JaxValue], list[JaxValue]]:
        """The inputs and the outputs, with None for what wasn't saved."""
        # Some may be Python's numbers.
        known = dict(zip(self.saved, map(jnp.asarray, operands[: len(self.saved)]), strict=True))
        values = [known.get(i) for i in range(len(self.types))]
        return values[: len(self.wanted)], values[len(self.wanted) :]


def _differentiate(
    inputs: Sequence[JaxValue], tangents: Sequence[Gradient], *, operation: Operation
) -> Result:
    """Reverse mode transposes the tangents' primitive, so only forward mode evaluates it."""
    operation.expect_gradient()
    outputs = operation.apply(inputs)
    wanted = tuple(
        not isinstance(tangent, ad.Zero) and is_differentiable(array)
        for array, tangent in zip(inputs, tangents, strict=True)
    )
    moving = [tangent for tangent, is_wanted in zip(tangents, wanted, strict=True) if is_wanted]
    found = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    inexact = [i for i, output in enumerate(outputs) if is_differentiable(output)]
    if moving and inexact:
        values, read = [*inputs, *outputs], operation.read_by_gradient(wanted)
        saved = tuple(range(len(values)) if read is None else read)
        form = _Linearization(tuple(map(jax.typeof, values)), saved, wanted)
        linear = _tangents.bind(
            *(values[i] for i in saved), *moving, operation=operation, form=form
        )
        for i, tangent in zip(inexact, linear, strict=True):
            found[i] = tangent
    return outputs, found


def _predict_tangents(
    *operands: JaxValue, operation: Operation, form: _Linearization
) -> list[JaxValue]:
    outputs = form.types[len(form.wanted) :]
    return [output.to_tangent_aval() for output in outputs if is_differentiable(output)]


def _transpose(
    cotangents: Sequence[Gradient], *operands: JaxValue, operation: Operation, form: _Linearization
) -> list[Gradient]:
    found: list[Gradient] = [None] * len(operands)
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return found
    inputs, outputs = form.split(operands)
    given = (
        None
        if isinstance(each, ad.Zero) and (outputs[0] is None or not operation.needs_zero_gradients)
        else conjugated(jnp.asarray(ad.instantiate_zeros(each)))
        for each in cotangents
    )
    grads = [next(given) if is_differentiable(t) else None for t in form.types[len(inputs) :]]
    gradients = operation.pull_back(inputs, outputs, grads, list(form.wanted))
    for place, i in enumerate(itertools.compress(itertools.count(), form.wanted), len(form.saved)):
        if gradients[i] is not None and ad.is_undefined_primal(operands[place]):
            found[place] = _like(conjugated(gradients[i]), form.types[i])
    return found


def _push_forward(*operands: JaxValue, operation: Operation, form: _Linearization) -> Result:
    def zeros(type_: JaxValue) -> Array:
        return ad.instantiate_zeros(ad.Zero(type_))

    moving = map(jnp.asarray, operands[len(form.saved) :])
    tangents = [next(moving) if is_wanted else None for is_wanted in form.wanted]
    found = operation.push_forward(form.split(operands)[0], tangents)
    return [
        zeros(type_) if tangent is None else _like(tangent, type_)
        for tangent, type_ in zip(found, form.types[len(tangents) :], strict=True)
        if is_differentiable(type_)
    ]


def _batch_tangents(operands: Sequence[Array], axes: Sequence[int | None], **call: Any) -> Result:
    found = jax.vmap(functools.partial(_push_forward, **call), tuple(axes))(*operands)
    return found, [0] * len(found)


def _differentiate_tangents(
    operands: Sequence[JaxValue], tangents: Sequence[Gradient], **call: Any
) -> Result:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Array) -> Result:
        given = dict(zip(moving, values, strict=True))
        return _push_forward(*(given.get(i, each) for i, each in enumerate(operands)), **call)

    return jax.jvp(of_moving, [operands[i] for i in moving], [tangents[i] for i in moving])


def _split_for_checkpoint(
    is_saved: Callable[..., object],
    unknown: Sequence[bool],
    at_hand: Sequence[bool],
    equation: JaxValue,
) -> Result:
    """Where jax.checkpoint runs a call: going forwards, going backwards, or both times."""
    count = len(equation.outvars)
    pairs = zip(equation.invars, at_hand, strict=True)
    residuals = [value for value, is_at_hand in pairs if not is_at_hand]
    if any(unknown):
        return None, equation, [True] * count, [True] * count, residuals
    inputs = [value.aval for value in equation.invars]
    saves = is_saved(_call, *inputs, **equation.params) in (True, jax.ad_checkpoint.Saveable)
    if saves or not equation.params["operation"].is_repeatable:
        return equation, None, [False] * count, [False] * count, []
    return equation, equation, [False] * count, [True] * count, residuals


def _evaluate_partially(trace: JaxValue, *operands: JaxValue, operation: Operation) -> Result:
    """JAX's own rule, but for a call whose effects a `scan` is about to lose."""
    if operation.has_effects and all(each.is_known() for each in operands) and _is_hoisting():
        raise ArgumentError(
            f"{operation.name} draws random numbers or writes an array of its own, and gets the "
            "same arguments in every iteration of a scan. To differentiate the scan, JAX would "
            "make that call only once. Give it an argument from the scan's xs, or use "
            "dlhub.jax_function, with the key and the buffers in the carry"
        )
    return trace.default_process_primitive(_call, operands, {"operation": operation})


def _is_hoisting() -> bool:
    """Whether JAX is moving invariant work out of a `scan`. It heeds no effect, and has no hook."""
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    return not callers.isdisjoint({"_scan_known_hoisting", "_scan_partial_eval_custom"})


_call = Primitive("dlhub_call")
_call.multiple_results = True
_call.def_impl(lambda *arrays, operation: operation([jnp.asarray(each) for each in arrays]))
_call.def_effectful_abstract_eval(_predict)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_call, functools.partial(_lower, platform=_platform), platform=_platform)
ask_for_devices(_call)
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _differentiate
partial_eval.custom_partial_eval_rules[_call] = _evaluate_partially
partial_eval.partial_eval_jaxpr_custom_rules[_call] = _split_for_checkpoint

_tangents = Primitive("dlhub_tangents")
_tangents.multiple_results = True
_tangents.def_impl(_push_forward)
_tangents.def_abstract_eval(_predict_tangents)
mlir.register_lowering(_tangents, mlir.lower_fun(_push_forward, multiple_results=True))
ask_for_devices(_tangents)
batching.primitive_batchers[_tangents] = _batch_tangents
ad.primitive_jvps[_tangents] = _differentiate_tangents
ad.primitive_transposes[_tangents] = _transpose
