"""A kernel as the rest of dlhub sees it. `Kernel` is its public face."""

import uuid
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from dlhub._arrays.stream_scope import StreamScope
from dlhub._base.aliases import Argument, Gradient, Result
from dlhub._base.devices import CPU, Device
from dlhub._base.errors import ExchangeError, naming_errors
from dlhub._base.locks import RenewedLock
from dlhub._cuda import driver
from dlhub._kernels.contract import Contract
from dlhub._kernels.launcher import make_launcher
from dlhub._kernels.program import Build, Gradients, Program

GradientRule: TypeAlias = Callable[..., Gradient]
CallShortcut: TypeAlias = Callable[[tuple[Argument, ...], dict[str, Argument]], Result]
"""An adapter's quick way through a common call that the native one declines. None declines too."""


class KernelCore:
    """A kernel's program, contract and gradient rule, and the code built for each device."""

    def __init__(self, program: Program, contract: Contract, copy: bool | None) -> None:
        self.program, self.contract, self.copy = program, contract, copy
        self.name, self.signature = program.name, contract.signature
        self.default_device = Device("cuda") if program.devices == frozenset({"cuda"}) else CPU
        self.launchers: list[object] = []  # only appended to: native calls are reading it
        self.warned: set[int] = set()  # the positions that have had their CopyWarning
        self.shortcut: CallShortcut | None = None
        self.stand_in: object = None  # see `stand_in_for`
        self.origin: list[Any] | None = None  # as JSON, how another kernel made it
        # For a variant of `jit`, what makes the function's own structure of its flat results.
        self.restructure: Callable[[Result], Result] | None = None
        # And each argument that it reads after writing another, with that one: they must be apart.
        self.late_reads: list[tuple[int, int]] = []
        self._builds: dict[Device, Build] = {}
        self._lock = RenewedLock()
        self.set_rule(None)

    def set_rule(self, rule: GradientRule | None) -> None:
        # Dynamo's graphs are cached by key, so no two kernels or rules may ever share one.
        self.rule, self.key = rule, uuid.uuid4().hex
        self.label: str | None = None  # see `label_of`
        self.derived: dict[Hashable, Any] = {}  # what `_transforms` has made of the two

    def subject(self, position: int) -> str:
        """How a message names a parameter."""
        return f"{self.name}: {self.contract.parameter(position).name}"

    def gradients(self) -> Gradients:
        """What it takes to train with no compiler. Raises NotDerivableError."""
        # A scalar's gradient is a sum over everything, so there is also one without.
        requests = dict.fromkeys(self.contract.whole_gradient(scalars=s) for s in (False, True))
        return tuple(
            (request, self.program.derive(request, self.signature))
            for request in requests
            if self.signature is not None and request.inputs and request.outputs
        )

    def build_for(self, device: Device, scope: StreamScope | None = None) -> Build:
        """The code for `device`, which is compiled or loaded the first time."""
        if device not in self._builds:
            self._check_device(device, scope)
            with self._lock:
                if device not in self._builds:
                    self._add_build(device)
        return self._builds[device]

    def _check_device(self, device: Device, scope: StreamScope | None) -> None:
        devices = self.program.devices or {"cpu", "cuda"}
        if device.type not in devices:
            raise ExchangeError(
                f"{self.name} runs on {' and '.join(sorted(devices))}, got arrays on {device}. "
                "Move them with dlhub.convert(..., device=...), or compile it for that device"
            )
        if device != CPU:
            with naming_errors(self.name):
                driver.primary_context(device.index)
            if scope is not None and scope.is_capturing(device):
                raise ExchangeError(
                    f"{self.name} has not run on {device} yet, and its code can't be loaded "
                    "during a CUDA graph capture. Call it once before the capture"
                )

    def _add_build(self, device: Device) -> None:
        build = self.program.build(device)
        launcher = make_launcher(
            self.contract,
            build,
            device,
            stages=self.copy is not False and not self.late_reads,
            is_default=device == self.default_device,
        )
        self.launchers.append(launcher)
        self._builds[device] = build
