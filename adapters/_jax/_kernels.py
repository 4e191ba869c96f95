"""A kernel call that JAX traces."""

from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from dlhub._arrays.reading import checked_framework, is_traced
from dlhub._arrays.registry import framework_named
from dlhub._base.aliases import Argument, Array, Context, Gradient, Result
from dlhub._base.devices import CPU, Device
from dlhub._base.errors import ArgumentError, type_name
from dlhub._cuda import driver
from dlhub._transforms.gradients import pull_back
from dlhub._transforms.traced_call import TracedCall
from dlhub.adapters._jax._dispatch import Role, Slot, check_carried, custom_call
from dlhub.adapters._jax._primitives import Operation, type_of
from dlhub.kernels._arguments import Invocation
from dlhub.kernels._checks import ArrayType
from dlhub.kernels._contract import Use
from dlhub.kernels._kernel import Kernel
from dlhub.kernels._program import Build
from dlhub.kernels._signature import Kind
from dlhub.kernels._values import as_packed


def call_traced(kernel: Kernel, invocation: Invocation) -> Result:
    traced, arrays = TracedCall.of(kernel, invocation)
    traced.check_recordable("JAX")
    traced.check_target(invocation.to, framework_named("jax"))
    contract = traced.core.contract
    for position in traced.written:
        if position not in contract.returned:
            name = contract.parameter(position).name
            raise ArgumentError(
                f"{traced.subject(position)} would be written in place, which traced JAX code "
                + (
                    "can't do. Leave it out, and use the result"
                    if contract.use(position) is Use.WRITTEN
                    else f"can't do. To get its new value, use dlhub.kernel(..., outputs={name!r})"
                )
            )
    arrays = [_as_jax(traced, *each) for each in zip(traced.positions, arrays, strict=True)]
    return traced.rebuild(_KernelOperation(traced, arrays).apply(arrays))


def _as_jax(traced: TracedCall, position: int, array: Array) -> Array:
    if isinstance(array, jax.Array):
        return array
    subject = traced.subject(position)
    if is_traced(array):
        tracker = checked_framework(subject, array).name
        raise ArgumentError(
            f"{subject} must not be tracked by {tracker} while JAX traces "
            f"the call, got a {type_name(array)} that is. Detach it, or use one framework"
        )
    return traced.adopt(position, array, framework_named("jax"))


class _KernelOperation(Operation):
    """A kernel call under JAX's transforms."""

    def __init__(self, traced: TracedCall, arrays: Sequence[Array]) -> None:
        self.name, self._traced = traced.core.name, traced
        given = [
            type_of(traced.subject(i), a) for i, a in zip(traced.positions, arrays, strict=True)
        ]
        self._types = traced.predict(given, _refuse_unknown_size)
        for type_ in self._types.values():
            check_carried(f"{self.name}: an array", type_)
        framework = framework_named("jax")
        self._outputs = {
            i: traced.as_held(self._types[i], framework) for i in traced.output_positions
        }

    def __call__(self, arrays: Sequence[Array]) -> list[jax.Array]:
        return self._traced.flatten(self._traced.run(arrays))

    def predict(self, inputs: list[ArrayType]) -> list[ArrayType]:
        return list(self._outputs.values())

    def pull_back(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        grads: list[Gradient],
        wanted: list[bool],
    ) -> list[Gradient]:
        return pull_back(self._traced, inputs, outputs, grads, wanted, (jax.Array, np.ndarray))

    def lower(self, context: Context, arrays: Sequence[Array], platform: str) -> list[jax.Array]:
        traced, builds = self._traced, self._builds(platform)
        build = next(iter(builds.values()))
        if not traced.check_extents(self._types, build):
            return [_zeros(type_) for type_ in self._outputs.values()]
        values = traced.values(arrays)
        slots = [self._slot(position, value, build) for position, value in enumerate(values)]
        for position in list(self._outputs)[len(self._outputs) - len(traced.results) :]:
            slots.append(Slot(Role.RESULT, None, self._types[position], self._outputs[position]))
        return custom_call(
            context,
            self.name,
            {index: each.function for index, each in builds.items()},
            slots,
            platform=platform,
            borrows=build.generated,
            waits=platform == "cuda" and build.pooled,
        )

    def _builds(self, platform: str) -> dict[int, Build]:
        """By device index: the compiled function may be put on any of the local devices."""
        traced, core = self._traced, self._traced.core
        if platform == "cpu":
            return {0: core.build_for(CPU)}
        for position in range(len(traced.constants)):
            if position in self._types and core.contract.parameter(position).on_host:
                raise ArgumentError(
                    f"{traced.subject(position)} must be on cpu, but XLA keeps a CUDA call's "
                    "arrays on the GPU. Call the kernel outside jit"
                )
        builds, alike = {}, dict[object, Build]()
        for index in (gpu.local_hardware_id for gpu in jax.local_devices(backend="cuda")):
            # A model's weights are on one GPU; plain code serves every GPU of its kind.
            kind = index if traced.results else driver.architecture(index)
            if kind not in alike:
                alike[kind] = core.build_for(Device(f"cuda:{index}"))
            builds[index] = alike[kind]
        return builds

    def _slot(self, position: int, value: Argument, build: Build) -> Slot:
        contract = self._traced.core.contract
        if (type_ := self._types.get(position)) is None:
            kind = contract.parameter(position).kind
            value = as_packed(value) if kind is Kind.SCALAR else value
            return Slot(Role.STREAM if kind is Kind.STREAM else Role.CONSTANT, value)
        item = type_.dtype.bits // 8 * type_.dtype.lanes
        align = contract.needs(position, build).align or item & -item
        if (output := self._outputs.get(position)) is None:
            return Slot(Role.READ, value, type_, None, align)
        if contract.use(position) is Use.WRITTEN:
            shapes = (each.shape for each in self._types.values())
            value = _zeros(output) if contract.is_zeroed(position, build, shapes) else None
        return Slot(Role.WRITTEN, value, type_, output, align)


def _zeros(type_: ArrayType) -> jax.Array:
    return jnp.zeros(type_.shape, str(type_.dtype))


def _refuse_unknown_size(subject: str) -> NoReturn:
    raise ArgumentError(
        f"{subject} must have a shape that the inputs' shapes fix, got one that depends on their "
        "values. Call it outside the traced function"
    )
