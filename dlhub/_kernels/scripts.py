"""The TVMScript behind a call, or behind its gradient."""

from dataclasses import replace

from dlhub._arrays.reading import is_traced
from dlhub._base.errors import ArgumentError
from dlhub._kernels.arguments import Invocation
from dlhub._kernels.call import Call
from dlhub._kernels.core import KernelCore
from dlhub._kernels.derivations import NotDerivableError
from dlhub._kernels.program import Program
from dlhub._signatures.signature import Access


def script_of(core: KernelCore, invocation: Invocation | None, *, gradient: bool) -> str:
    device, tracked = core.default_device, list[int]()
    if invocation is not None:
        values = list(invocation.values)
        for position, value in enumerate(values):
            parameter = core.contract.parameter(position)
            if parameter.is_float and parameter.access is not Access.OUT and is_traced(value):
                tracked.append(position)
                values[position] = 0.0 if parameter.is_float_scalar else value
        device = Call(replace(invocation, values=tuple(values))).device
    return (_gradient_program(core, tracked) if gradient else core.program).script(device)


def _gradient_program(core: KernelCore, tracked: list[int]) -> Program:
    if core.rule is not None:
        raise ArgumentError(
            f"{core.name} has a defvjp rule, so its gradient has no script. Leave gradient out"
        )
    request = core.contract.whole_gradient()
    request = request._replace(inputs=tuple(tracked) or request.inputs)
    try:
        program = core.program.derive(request, core.signature).program if core.signature else None
    except NotDerivableError as error:
        raise ArgumentError(
            f"{core.name} has no derived gradient{error.clause}. Leave gradient out"
        ) from None
    if program is None:
        raise ArgumentError(f"{core.name} has no gradient to compute. Leave gradient out")
    return program
