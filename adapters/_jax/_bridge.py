"""JAX's two parts in a bridge: calling another framework's function, and being that function."""

from collections.abc import Sequence
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np

from dlhub._arrays.capabilities import ArrayFunction
from dlhub._arrays.casts import NARROWING_FAILS, cast_copy
from dlhub._arrays.memory import copy_into
from dlhub._arrays.needs import Needs
from dlhub._arrays.reading import is_traced, view
from dlhub._arrays.registry import framework_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base import copy_log
from dlhub._base.aliases import Array, Context, Gradient
from dlhub._base.devices import CPU
from dlhub._base.errors import ArgumentError, ExchangeError, naming_errors, type_name
from dlhub._base.ffi import ffi
from dlhub._exchange.plan import record
from dlhub._exchange.report import Step
from dlhub._exchange.targets import Target, resolve_target
from dlhub._transforms.flat_function import FlatFunction, scatter
from dlhub.adapters._jax._dispatch import Role, Slot, check_carried, custom_call
from dlhub.adapters._jax._primitives import Operation, conjugated, is_differentiable, type_of
from dlhub.adapters._tvm._convention import TvmConvention
from dlhub.kernels._checks import ArrayType


def call_bridged(flat: FlatFunction, arrays: Sequence[Array]) -> list[jax.Array]:
    arrays = list(arrays)
    for i, (label, array) in enumerate(zip(flat.labels, arrays, strict=True)):
        if isinstance(array, jax.Array):
            type_of(f"{flat.name}: {label}", array)
        elif is_traced(array):
            raise ArgumentError(
                f"{flat.name}: {label} must not be tracked by its own framework while JAX "
                f"traces the call, got a {type_name(array)} that is. Detach it"
            )
        else:
            arrays[i] = jnp.array(flat.leave([array], resolve_target("jax"))[0])
    return _BridgedOperation(flat).results(arrays)


class _BridgedOperation(Operation):
    """A bridged call under JAX's transforms.

    Its outputs are the function's results, then the state that lets it be run again.
    """

    def __init__(self, flat: FlatFunction, known: list[ArrayType] | None = None) -> None:
        self.name, self._flat = flat.name, flat
        self._known = known  # the results' types, where they need no trial
        self._types: list[ArrayType] | None = None
        self._state_count = 0
        self.is_repeatable = known is not None  # a pullback replays the state that it is given

    def results(self, arrays: Sequence[Array]) -> list[jax.Array]:
        outputs = self.apply(arrays)
        return outputs[: len(outputs) - self._state_count]

    def _run(self, entered: list[Array]) -> list[Array]:
        with self._flat.recording(entered) as state:
            self._state_count = len(state)
            return [*self._flat.function(entered), *state]

    def __call__(self, arrays: Sequence[Array]) -> list[jax.Array]:
        outputs = self._run(self._flat.enter(arrays))
        outputs = self._flat.leave(outputs, resolve_target(arrays[0]))
        self._types = [type_of(self.name, output) for output in outputs]
        return outputs

    def predict(self, inputs: list[ArrayType]) -> list[ArrayType]:
        """Only running the function tells, so it is run once on samples."""
        if self._types is None:
            flat = self._flat
            for type_ in inputs:
                check_carried(f"{self.name}: an argument", type_)
            with jax.core.eval_context():  # JAX has no current trace while it asks for types
                samples = flat.enter([jnp.asarray(_sample(type_)) for type_ in inputs])
                with (
                    flat.replaying(samples, []),
                    flat.recording(samples) as state,
                ):
                    results = self._try(samples) if self._known is None else []
                outputs = flat.leave([*results, *state], resolve_target("jax"))
            self._state_count = len(state)
            self._types = (self._known or []) + [type_of(self.name, each) for each in outputs]
        return self._types

    def _try(self, samples: list[Array]) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                results = self._flat.function(samples)
        except Exception as error:
            error.add_note(f"dlhub ran {self.name} on sample values, to learn its results' shapes")
            raise
        # A number would keep the value that the samples gave it.
        self._flat.returns.allow_only(str, "under jit or vmap")
        return results

    def pull_back(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        grads: list[Gradient],
        wanted: list[bool],
    ) -> list[Gradient]:
        count = len(outputs) - self._state_count
        given = [grad is not None for grad in grads[:count]]
        pullback = self._flat.pullback(wanted, given, self._state_count)
        types = [type_of(self.name, array) for array in compress(inputs, wanted)]
        arrays = [*inputs, *compress(grads, given), *outputs[count:]]
        return scatter(_BridgedOperation(pullback, types).results(arrays), wanted)

    def lower(self, context: Context, arrays: Sequence[Array], platform: str) -> list[jax.Array]:
        if self._flat.options.copy is False:
            raise ExchangeError(
                f"{self.name}: its arguments must be copied, but copy=False: XLA only lends them "
                "until the function returns. Allow the copy, or call it outside jit"
            )
        inputs = [type_of(self.name, array) for array in arrays]
        outputs = self.predict(inputs)
        for type_ in outputs:
            check_carried(f"{self.name}: the result", type_)
        if not outputs:
            return []
        slots = [Slot(Role.READ, *each) for each in zip(arrays, inputs, strict=True)]
        slots += [Slot(Role.WRITTEN, None, type_, type_) for type_ in outputs]
        gpus = jax.local_devices(backend="cuda") if platform == "cuda" else []
        function = ffi().convert(_Callback(self._flat, len(inputs)))
        functions = dict.fromkeys([gpu.local_hardware_id for gpu in gpus] or [0], function)
        return custom_call(context, self.name, functions, slots, platform=platform, borrows=True)


class _Callback:
    """What XLA calls, with borrowed tensors for the inputs and then the outputs."""

    def __init__(self, flat: FlatFunction, input_count: int) -> None:
        self._flat, self._input_count = flat, input_count

    def __call__(self, *tensors: Array) -> None:
        try:
            self._run(tensors[: self._input_count], tensors[self._input_count :])
        except BaseException as error:
            del tensors  # a traceback must not keep them
            TvmConvention().send_error(error)
            raise

    def _run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        flat, tvm = self._flat, framework_named("tvm")
        entered = flat.enter(inputs, borrowed=True)
        with flat.recording(entered) as state:
            results = [*flat.function(entered), *state]
        destinations = [view(output) for output in outputs]
        results = flat.leave(results, Target(tvm, str(destinations[0].device)))
        with (
            naming_errors(f"{flat.name}: the result"),
            StreamScope(None, [tvm], launches=True) as scope,
        ):
            for destination, result in zip(destinations, map(view, results), strict=True):
                if flat.options.narrow and _is_narrower(destination, result):
                    result = cast_copy(
                        result, destination.dtype, CPU, Needs(), scope, None, NARROWING_FAILS
                    )
                came, expected = (ArrayType(v.dtype, v.shape) for v in (result, destination))
                if came != expected:
                    raise ExchangeError(
                        f"must be {expected}, as it was for sample values, got {came}. Under jit "
                        "its type can't depend on the arguments' values: pad it, or call it outside"
                    )
                copy_into(destination, result, scope)
                if copy_log.listeners:
                    record(_into_xla(flat.name, result))


def _into_xla(name: str, result: View) -> Step:
    why = "XLA owns the outputs of a compiled function", "call it outside jit, or make it a kernel"
    target = f"jax {result.device}"
    return Step(f"{name}: the result", repr(result), target, True, result.nbytes, *why)


def _is_narrower(destination: View, result: View) -> bool:
    narrow, wide = destination.dtype, result.dtype
    return bool(narrow.code == wide.code and 2 * narrow.bits == wide.bits >= 64)


def _sample(type_: ArrayType) -> Array:
    """Values that few functions refuse: valid indices, and positive definite matrices."""
    sample = np.zeros(type_.shape, str(type_.dtype))
    if is_differentiable(sample):
        diagonal = np.eye(*type_.shape[-2:]) if sample.ndim > 1 else 1
        sample[...] = 0.25 + 0.25 * diagonal
    return sample


def differentiate(
    function: ArrayFunction, arrays: list[Array], wanted: list[bool]
) -> tuple[list[Array], ArrayFunction]:
    def moved(*moving: Array) -> tuple[list[Array], list[Array]]:
        pairs = zip(arrays, scatter(moving, wanted), strict=True)
        results = function([array if new is None else new for array, new in pairs])
        return list(filter(is_differentiable, results)), results

    inexact, vjp, results = jax.vjp(moved, *compress(arrays, wanted), has_aux=True)
    mask, dtypes = list(map(is_differentiable, results)), [each.dtype for each in inexact]

    def pull(grads: list[Gradient]) -> list[Gradient]:
        given = zip(compress(grads, mask), dtypes, strict=True)
        return list(map(conjugated, vjp([conjugated(g).astype(dtype) for g, dtype in given])))

    return results, pull
