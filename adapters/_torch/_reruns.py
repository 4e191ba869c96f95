"""Running a torch function more than once as if it ran once.

JAX runs a bridged function on samples to learn its results' types, then in earnest, and then again
for its gradient. Only the run in earnest may leave a trace, and the last must repeat it exactly.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from dlhub._arrays.capabilities import ArrayFunction
from dlhub._base.aliases import Array
from dlhub._base.errors import ArgumentError
from dlhub.adapters._torch._captures import Captures, address_of, bytes_of
from dlhub.adapters._torch._generators import (
    GENERATORS,
    from_bytes,
    generator_states,
    keeping_generators,
    set_generator_states,
    to_bytes,
)

_VERSION_BYTES = 8


class TorchReruns:
    """The `Reruns` of one traced call.

    Its state is a list of byte tensors. The first has a count of the changes to the captured
    tensors that are only read, and then the random generators. Each of the others has the starting
    values of a captured tensor that is written.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._read: list[Tensor] = []
        self._written: list[tuple[Tensor, int]] = []  # each with its size in bytes
        self._was_tried = self._drew_uncompiled = self.writes = False

    def try_out(
        self, function: ArrayFunction, arrays: list[Tensor]
    ) -> tuple[list[Array], list[Tensor]]:
        captures, self._was_tried = Captures(arrays), True
        with keeping_generators(arrays[0].device):
            try:
                return self._discover(function, arrays, captures)
            finally:
                captures.undo()

    def record(
        self, function: ArrayFunction, arrays: list[Tensor]
    ) -> tuple[list[Array], list[Tensor]]:
        with GENERATORS:
            generators = generator_states(arrays[0].device)
            if not self._was_tried:
                found = self._discover(function, arrays, Captures(arrays))
                self._drew_uncompiled |= generators != generator_states(arrays[0].device)
                return found
            starts = [bytes_of(tensor)[:size].clone() for tensor, size in self._written]
            return function(arrays), [self._header(generators), *starts]

    def _discover(
        self, function: ArrayFunction, arrays: list[Tensor], captures: Captures
    ) -> tuple[list[Array], list[Tensor]]:
        generators = generator_states(arrays[0].device)
        with _uncompiled(), captures.watching():
            results = function(arrays)
        self._written = [(tensor, len(before)) for tensor, before in captures.written.values()]
        self.writes = captures.has_changed_any()
        self._read = [
            tensor
            for tensor in captures.read.values()
            if address_of(tensor) not in captures.written and not tensor.is_inference()
        ]
        starts = [each.before for each in captures.written.values()]
        return results, [self._header(generators), *starts]

    @contextlib.contextmanager
    def replaying(self, function: ArrayFunction, state: list[Tensor]) -> Iterator[ArrayFunction]:
        header, device = to_bytes(state[0]), state[0].device
        with keeping_generators(device), contextlib.ExitStack() as undo:
            if header[:_VERSION_BYTES] != self._versions():
                raise ArgumentError(
                    f"{self._name}: a tensor that it reads besides its arguments, such as a "
                    "module's weight, was changed in place between the call and its gradient. "
                    "Take the gradient first, or use dlhub.jax_function, which passes the weights"
                )
            set_generator_states(header[_VERSION_BYTES:], device)
            for (tensor, size), start in zip(self._written, state[1:], strict=True):
                storage = bytes_of(tensor)[:size]
                undo.callback(storage.copy_, storage.clone())
                storage.copy_(start)
            watched: list[Captures] = []
            yield functools.partial(self._run_again, function, undo, watched)
            if watched and not self._was_tried:  # else one may have been replaced before the call
                self._check_same_weights(watched[0])

    def _run_again(
        self,
        function: ArrayFunction,
        undo: contextlib.ExitStack,
        watched: list[Captures],
        arrays: list[Tensor],
    ) -> list[Array]:
        with contextlib.ExitStack() as stack:
            if self._drew_uncompiled:  # compiled code would draw other numbers
                stack.enter_context(_uncompiled())
            if self._read or self._written:  # it may write more now, as after `module.train()`
                watched.append(captures := Captures(arrays))
                undo.callback(captures.undo)
                stack.enter_context(captures.watching())
            return function(arrays)

    def _check_same_weights(self, captures: Captures) -> None:
        before, now = (
            {id(tensor) for tensor in tensors if isinstance(tensor, torch.nn.Parameter)}
            for tensors in (self._read, captures.read.values())
        )
        if before - now and now - before - {id(tensor) for tensor, _ in self._written}:
            raise ArgumentError(
                f"{self._name}: a weight that it reads was replaced between the call and its "
                "gradient. Take the gradient first, or use dlhub.jax_function, which passes them"
            )

    def _header(self, generators: bytes) -> Tensor:
        return from_bytes(self._versions() + generators)

    def _versions(self) -> bytes:
        total: int = sum(tensor._version for tensor in self._read)
        return total.to_bytes(_VERSION_BYTES)


def _uncompiled() -> contextlib.AbstractContextManager[object]:
    """Compiled code hides its operators from a `Captures`."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance
