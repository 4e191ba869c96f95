"""Running a torch function more than once as if it ran once.

JAX runs a bridged function on samples to learn its results' types, then in earnest, and then again
for its gradient. Only the run in earnest may leave a trace, and the last must repeat it exactly.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dlhub._arrays.capabilities import ArrayFunction
from dlhub._base.aliases import Array
from dlhub._base.errors import ArgumentError
from dlhub.adapters._torch._captures import Captures, bytes_of
from dlhub.adapters._torch._checksums import CHECKSUM_BYTES, checksum
from dlhub.adapters._torch._generators import (
    GENERATORS,
    from_bytes,
    generator_states,
    keeping_generators,
    set_generator_states,
    to_bytes,
)


class TorchReruns:
    """The `Reruns` of one traced call.

    Its state is a list of byte tensors. The first has a checksum of the captured tensors that are
    only read, and then the random generators. Each of the others has the starting values of a
    captured tensor that is written.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._read: list[Tensor] = []
        self._written: list[tuple[Tensor, int]] = []  # each with its size in bytes
        self._was_tried = self._drew_uncompiled = self._expects_replay = False
        self._captures_any = self.has_effects = False

    def expect_replay(self) -> None:
        self._expects_replay = True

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
            run = self._run_watched if self._expects_replay and self._read else operator.call
            starts = [bytes_of(tensor)[:size].clone() for tensor, size in self._written]
            return run(function, arrays), [self._header(generators), *starts]

    def _run_watched(self, function: ArrayFunction, arrays: list[Tensor]) -> list[Array]:
        """Since the run on samples, a weight may have been replaced, or a mode changed."""
        with (captures := Captures(arrays)).watching():
            results = function(arrays)
        known = captures.unchanged(self._read)
        gone, new = _replaced_weights(known, captures.unchanged(captures.read.values()))
        self._read = [tensor for tensor in known if not new or id(tensor) not in gone]
        self._read += new.values()
        return results

    def _discover(
        self, function: ArrayFunction, arrays: list[Tensor], captures: Captures
    ) -> tuple[list[Array], list[Tensor]]:
        generators = generator_states(arrays[0].device)
        with _uncompiled(), captures.watching():
            results = function(arrays)
        self._written = [(tensor, len(before)) for tensor, before in captures.written.values()]
        drew = generators != generator_states(arrays[0].device)
        self.has_effects = drew or captures.has_changed_any()
        self._read = captures.unchanged(captures.read.values())
        self._captures_any = bool(captures.read)
        starts = [each.before for each in captures.written.values()]
        return results, [self._header(generators), *starts]

    @contextlib.contextmanager
    def replaying(self, function: ArrayFunction, state: list[Tensor]) -> Iterator[ArrayFunction]:
        header, device = to_bytes(state[0]), state[0].device
        with keeping_generators(device), contextlib.ExitStack() as undo:
            if header[:CHECKSUM_BYTES] != checksum(self._read):
                raise ArgumentError(
                    f"{self._name}: a tensor that it reads besides its arguments, such as a "
                    "module's weight, was changed between the call and its gradient. "
                    "Take the gradient first, or use dlhub.jax_function, which passes the weights"
                )
            set_generator_states(header[CHECKSUM_BYTES:], device)
            for (tensor, size), start in zip(self._written, state[1:], strict=True):
                storage = bytes_of(tensor)[:size]
                undo.callback(storage.copy_, storage.clone())
                storage.copy_(start)
            watched: list[Captures] = []
            yield functools.partial(self._run_again, function, undo, watched)
            if watched:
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
            if self._captures_any:  # it may write more now, as after `module.train()`
                watched.append(captures := Captures(arrays))
                undo.callback(captures.undo)
                stack.enter_context(captures.watching())
            return function(arrays)

    def _check_same_weights(self, captures: Captures) -> None:
        gone, new = _replaced_weights(self._read, captures.read.values())
        if gone and new.keys() - {id(tensor) for tensor, _ in self._written}:
            raise ArgumentError(
                f"{self._name}: a weight that it reads was replaced between the call and its "
                "gradient. Take the gradient first, or use dlhub.jax_function, which passes them"
            )

    def _header(self, generators: bytes) -> Tensor:
        return from_bytes(checksum(self._read if self._expects_replay else []) + generators)


def _replaced_weights(
    before: Iterable[Tensor], now: Iterable[Tensor]
) -> tuple[set[int], dict[int, Tensor]]:
    """The ids of the parameters that are no longer read, and those that have come, by id."""
    old, new = (
        {id(tensor): tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)}
        for tensors in (before, now)
    )
    return old.keys() - new.keys(), {key: new[key] for key in new if key not in old}


def _uncompiled() -> contextlib.AbstractContextManager[object]:
    """Compiled code hides its operators from a `Captures`."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance
