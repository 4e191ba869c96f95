"""A kernel call that JAX traces."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from dlhub._arrays.reading import is_traced, reader_of
from dlhub._arrays.registry import adapter_named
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


def call_traced(kernel: Kernel, invocation: Invocation) -> Any:
    site, arrays = TracedCall.of(kernel, invocation)
    site.check_recordable("JAX")
    site.check_target(invocation.to, adapter_named("jax"))
    contract = site.core.contract
    for position in site.written:
        if position not in contract.returned:
            name = contract.parameter(position).name
            raise ArgumentError(
                f"{site.subject(position)} would be written in place, which traced JAX code can't "
                + (
                    "do. Leave it out, and use the result"
                    if contract.use(position) is Use.WRITTEN
                    else f"do. To get its new value, use dlhub.kernel(..., outputs={name!r})"
                )
            )
    arrays = [_as_jax(site, *each) for each in zip(site.positions, arrays, strict=True)]
    return site.rebuild(_KernelOperation(site, arrays).apply(arrays))


def _as_jax(site: TracedCall, position: int, array: Any) -> Any:
    if isinstance(array, jax.Array):
        return array
    subject = site.subject(position)
    if is_traced(array):
        raise ArgumentError(
            f"{subject} must not be tracked by {reader_of(subject, array).name} while JAX traces "
            f"the call, got a {type_name(array)} that is. Detach it, or use one framework"
        )
    return site.adopt(position, array, adapter_named("jax"))


class _KernelOperation(Operation):
    def __init__(self, site: TracedCall, arrays: Sequence[Any]) -> None:
        self.name, self._site = site.core.name, site
        given = [type_of(site.subject(i), a) for i, a in zip(site.positions, arrays, strict=True)]
        self._types = site.predict(given, _refuse_unknown_size)
        for type_ in self._types.values():
            check_carried(f"{self.name}: an array", type_)
        adapter = adapter_named("jax")
        self._outputs = {i: site.as_held(self._types[i], adapter) for i in site.output_positions}

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        return self._site.flatten(self._site.run(arrays))

    def predict(self, inputs: list[ArrayType]) -> list[ArrayType]:
        return list(self._outputs.values())

    def pull_back(
        self, inputs: Sequence[Any], outputs: Sequence[Any], grads: list[Any], wanted: list[bool]
    ) -> list[Any]:
        return pull_back(self._site, inputs, outputs, grads, wanted, (jax.Array, np.ndarray))

    def lower(self, context: Any, arrays: Sequence[Any], platform: str) -> list[Any]:
        site, builds = self._site, self._builds(platform)
        build = next(iter(builds.values()))
        if not site.check_extents(self._types, build):
            return [_zeros(type_) for type_ in self._outputs.values()]
        values = site.values(arrays)
        slots = [self._slot(position, value, build) for position, value in enumerate(values)]
        for position in list(self._outputs)[len(self._outputs) - len(site.results) :]:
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
        site, core = self._site, self._site.core
        if platform == "cpu":
            return {0: core.build_for(CPU)}
        for position in range(len(site.constants)):
            if position in self._types and core.contract.parameter(position).on_host:
                raise ArgumentError(
                    f"{site.subject(position)} must be on cpu, but XLA keeps a CUDA call's arrays "
                    "on the GPU. Call the kernel outside jit"
                )
        builds, alike = {}, dict[object, Build]()
        for index in (gpu.local_hardware_id for gpu in jax.local_devices(backend="cuda")):
            # A model's weights are on one GPU; plain code serves every GPU of its kind.
            kind = index if site.results else driver.architecture(index)
            if kind not in alike:
                alike[kind] = core.build_for(Device(f"cuda:{index}"))
            builds[index] = alike[kind]
        return builds

    def _slot(self, position: int, value: Any, build: Build) -> Slot:
        contract = self._site.core.contract
        if (type_ := self._types.get(position)) is None:
            kind = contract.parameter(position).kind
            if kind is Kind.SCALAR and isinstance(value, int) and value >= 2**63:
                value -= 2**64  # a packed call has signed integers only
            return Slot(Role.STREAM if kind is Kind.STREAM else Role.CONSTANT, value)
        item = type_.dtype.bits // 8 * type_.dtype.lanes
        align = contract.needs(position, build).align or item & -item
        if (output := self._outputs.get(position)) is None:
            return Slot(Role.READ, value, type_, None, align)
        if contract.use(position) is Use.WRITTEN:
            # A stranger's reduction may write nothing when there is nothing to reduce.
            reduces_nothing = not all(math.prod(each.shape) for each in self._types.values())
            is_zeroed = contract.is_zeroed(position, build) or reduces_nothing
            value = _zeros(output) if is_zeroed else None
        return Slot(Role.WRITTEN, value, type_, output, align)


def _zeros(type_: ArrayType) -> Any:
    return jnp.zeros(type_.shape, str(type_.dtype))


def _refuse_unknown_size(subject: str) -> NoReturn:
    raise ArgumentError(
        f"{subject} must have a shape that the inputs' shapes fix, got one that depends on their "
        "values. Call it outside the traced function"
    )
