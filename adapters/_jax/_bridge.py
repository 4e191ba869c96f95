"""JAX's two parts in a bridge: calling another framework's function, and being that function."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from dlhub._arrays.casts import NARROWING_FAILS, cast_copy
from dlhub._arrays.memory import copy_into
from dlhub._arrays.needs import Needs
from dlhub._arrays.reading import is_traced, read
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
from dlhub._signatures.binding import ArrayType
from dlhub._transforms.flat_function import Entered, FlatFunction, scatter
from dlhub.adapters._jax._dispatch import Role, Slot, check_carried, custom_call
from dlhub.adapters._jax._interrupts import raise_in
from dlhub.adapters._jax._meshes import mesh_of, replicated
from dlhub.adapters._jax._primitives import Operation, is_differentiable, type_of
from dlhub.adapters._tvm._convention import TvmConvention

_NO_MESH = jax.sharding.AbstractMesh((), ())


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

    needs_zero_gradients = False

    def __init__(self, flat: FlatFunction, known: list[ArrayType] | None = None) -> None:
        """`known` has the results' types, where they need no trial."""
        self.name, self._flat, self._types = flat.name, flat, known
        make_reruns = None if flat.is_pullback else flat.home.reruns
        self._reruns = make_reruns(flat.name) if make_reruns else None
        self._state_count = 0
        self.is_repeatable = flat.is_pullback  # it replays the state that it is given

    def results(self, arrays: Sequence[Array]) -> list[jax.Array]:
        outputs = self.apply(arrays)
        return outputs[: len(outputs) - self._state_count]

    def run(self, entered: Entered, *, is_trial: bool = False) -> list[Array]:
        """The outputs, in the function's own framework."""
        flat, reruns = self._flat, self._reruns
        if reruns is None:
            with contextlib.ExitStack() as stack:
                written = stack.enter_context(flat.keeping_own_arrays()) if is_trial else []
                results, state = flat.function(entered.arrays), list[Array]()
            self.has_effects |= bool(written)
        else:
            run = reruns.try_out if is_trial else reruns.record
            results, state = run(flat.function, entered.arrays)
            self.has_effects |= reruns.has_effects
        for index in entered.written(flat.home):
            # An argument that is updated and then returned loses nothing.
            if not any(result is entered.arrays[index] for result in results):
                raise flat.lost_write(index, "is read-only under JAX's transforms")
        self._state_count = len(state)
        return [*results, *state]

    def __call__(self, arrays: Sequence[Array]) -> list[jax.Array]:
        outputs = self._flat.leave(self.run(self._flat.enter(arrays)), resolve_target(arrays[0]))
        self._types = [type_of(self.name, output) for output in outputs]
        mesh = next(filter(None, map(mesh_of, arrays)), None)
        return outputs if mesh is None else list(replicated(outputs, mesh))

    def predict(self, inputs: list[ArrayType]) -> list[ArrayType]:
        """Only running the function tells, so it is run once on samples."""
        for type_ in inputs:
            check_carried(f"{self.name}: an argument", type_)
        if self._types is None:
            # JAX has no current trace while it asks for types, and a mesh would shard the samples.
            with jax.core.eval_context(), jax.sharding.use_abstract_mesh(_NO_MESH):
                samples = self._flat.enter([jnp.asarray(_sample(type_)) for type_ in inputs])
                outputs = self._flat.leave(self._try(samples), resolve_target("jax"))
            self._types = [type_of(self.name, each) for each in outputs]
        return self._types

    def _try(self, samples: Entered) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                outputs = self.run(samples, is_trial=True)
        except Exception as error:
            error.add_note(f"dlhub ran {self.name} on sample values, to learn its results' shapes")
            raise
        # A number would keep the value that the samples gave it.
        self._flat.returns.allow_only(str, "under jit or vmap")
        if len(outputs) == self._state_count:
            raise ArgumentError(
                f"{self.name} returns no array, so JAX would never run it under jit or vmap. "
                "Return what it computes, or call it through jax.experimental.io_callback"
            )
        return outputs

    def expect_gradient(self) -> None:
        if self._reruns is not None:
            self._reruns.expect_replay()

    def pull_back(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        grads: list[Gradient],
        wanted: list[bool],
    ) -> list[Gradient]:
        count = len(outputs) - self._state_count
        given = [grad is not None for grad in grads[:count]]
        pullback = self._flat.pullback(wanted, given, self._reruns)
        types = [type_of(self.name, array) for array in compress(inputs, wanted)]
        results = map(jax.lax.stop_gradient, compress(outputs, given))
        arrays = [*inputs, *compress(grads, given), *results, *outputs[count:]]
        return scatter(_BridgedOperation(pullback, types).results(arrays), wanted)

    def lower(self, context: Context, arrays: Sequence[Array], platform: str) -> list[jax.Array]:
        if self._flat.options.copy is False:
            raise ExchangeError(
                f"{self.name}: its arguments must be copied, but copy=False: XLA only lends them "
                "until the function returns. Allow the copy, or call it outside jit"
            )
        inputs = [type_of(self.name, array) for array in arrays]
        outputs = self.predict(inputs)
        # Under shard_map there is no such count: each device's run is a call of its own.
        if self.has_effects and getattr(context.module_context.axis_context, "num_devices", 1) > 1:
            raise ArgumentError(
                f"{self.name} draws random numbers or writes an array of its own, such as a "
                "module's buffer, and each device of a sharded program would do that again. Use "
                "dlhub.jax_function, which takes a key and returns the new buffers, or call it "
                "outside jit"
            )
        for type_ in outputs:
            check_carried(f"{self.name}: the result", type_)
        slots = [Slot(Role.READ, *each) for each in zip(arrays, inputs, strict=True)]
        slots += [Slot(Role.WRITTEN, None, type_, type_) for type_ in outputs]
        gpus = jax.local_devices(backend="cuda") if platform == "cuda" else []
        function = ffi().convert(_Callback(self, self._flat, len(inputs)))
        functions = dict.fromkeys([gpu.local_hardware_id for gpu in gpus] or [0], function)
        return custom_call(
            context,
            self.name,
            functions,
            slots,
            platform=platform,
            borrows=True,
            has_effects=self.has_effects,
        )


class _Callback:
    """What XLA calls, with borrowed tensors for the inputs and then the outputs."""

    def __init__(self, operation: _BridgedOperation, flat: FlatFunction, input_count: int) -> None:
        self._operation, self._flat, self._input_count = operation, flat, input_count
        # The results are copied into XLA's buffers in any case.
        self._leave = replace(flat, options=replace(flat.options, copy=None)).leave

    def __call__(self, *tensors: Array) -> None:
        try:
            self._run(tensors)
        except BaseException as error:
            del tensors  # a traceback must not keep them
            TvmConvention().send_error(error)
            if not isinstance(error, Exception):
                raise_in(sys._getframe().f_back, error)
            raise

    def _run(self, tensors: Sequence[Array]) -> None:
        flat, tvm = self._flat, framework_named("tvm")
        inputs, destinations = (
            _views(tensors[: self._input_count]),
            _views(tensors[self._input_count :]),
        )
        results = self._operation.run(flat.enter(inputs, borrowed=True))
        results = self._leave(results, Target(tvm, str(destinations[0].device)))
        with (
            naming_errors(f"{flat.name}: the result"),
            StreamScope(None, [tvm], launches=True) as scope,
        ):
            for destination, result in zip(destinations, _views(results), strict=True):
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


def _views(tensors: Sequence[Array]) -> list[View]:
    """Of TVM's tensors. The native path takes a borrowed one only in this form."""
    tvm = framework_named("tvm")
    with StreamScope() as scope:
        return [cast(View, read(tensor, tvm, scope)) for tensor in tensors]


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
