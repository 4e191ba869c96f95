"""Finding the tensors that a torch function uses besides its arguments, and undoing its writes.

A closure over a module reaches the module's weights and buffers, and nothing lists them. So the
function runs under a dispatch mode, which sees the operands of every operator. A tensor whose
memory no operator of this run has made is captured.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from dlhub._base.aliases import Argument, Result

_STATISTICS = ("running_mean", "running_var", "running_min", "running_max")
_FRESH_CONSTANT = torch.ops.aten.lift_fresh.default  # how `torch.tensor` shows what it has made


class Overwritten(NamedTuple):
    """A captured tensor, and the bytes that its storage had before the first write."""

    tensor: Tensor
    before: Tensor


class Captures(TorchDispatchMode):
    """What one run of a function of `arguments` reads and writes of other tensors."""

    supports_higher_order_operators = True

    def __init__(self, arguments: Iterable[Argument]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._own = {0, *map(address_of, arguments)}
        self.read: dict[int, Tensor] = {}  # by id
        self.written: dict[int, Overwritten] = {}  # by address
        self.written_addresses: set[int] = set()  # those of the arguments too
        self._storages: dict[int, Tensor] = {}  # by id, an alias of what each tensor first held
        self._replaced: dict[tuple[torch.nn.Module, str], Tensor] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would give up for good on each function that it meets

    def __torch_dispatch__(
        self,
        operator: Argument,
        types: object,
        args: Sequence[Argument] = (),
        kwargs: dict[str, Argument] | None = None,
    ) -> Result:
        kwargs = kwargs or {}
        if operator is not _FRESH_CONSTANT:
            self.note_reads([*args, *kwargs.values()])
        if names := _parameters_if_it_writes(operator):
            given = dict(zip(names, args, strict=False)) | kwargs
            self.note_writes(given.get(name) for name in _written(operator, given))
        result = operator(*args, **kwargs)
        self.note_results(result, [] if operator is _FRESH_CONSTANT else [*args, *kwargs.values()])
        return result

    def note_reads(self, values: Iterable[Argument]) -> None:
        for tensor in _tensors(values):
            if id(tensor) not in self.read and address_of(tensor) not in self._own:
                self.read[id(tensor)], self._storages[id(tensor)] = tensor, tensor.detach()

    def note_writes(self, values: Iterable[Argument]) -> None:
        """Call it before they are written."""
        for tensor in _tensors(values):
            self.written_addresses.add(address := address_of(tensor))
            if address not in self._own and address not in self.written:
                self.written[address] = Overwritten(tensor, bytes_of(tensor).clone())

    def note_results(self, result: Result, operands: Iterable[Argument]) -> None:
        made = set(map(address_of, _tensors([result]))) - self._own
        self._own |= made.difference(map(address_of, _tensors(operands)))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surround the run. A module's buffer that is given a new tensor is noted too."""
        thread = threading.get_ident()

        def note_buffer(module: torch.nn.Module, name: str, new: Tensor | None) -> None:
            old = module._buffers.get(name)
            # An update reads the old value. Anything else is a cache, whose keys we can't restore.
            is_update = old is not None and new is not None and old.shape == new.shape
            if threading.get_ident() == thread and is_update and id(old) in self.read:
                self._replaced.setdefault((module, name), self.read[id(old)])

        with register_module_buffer_registration_hook(note_buffer), self:
            yield

    def has_changed_any(self) -> bool:
        """Whether the run has left anything for `undo` to do."""
        return bool(self.written or self._replaced or self._rebound())

    def unchanged(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Those of these captured tensors that the run has left as they were."""
        rebound = {id(tensor) for tensor, _ in self._rebound()}
        return [t for t in tensors if id(t) not in rebound and address_of(t) not in self.written]

    def _rebound(self) -> list[tuple[Tensor, Tensor]]:
        """The tensors whose `data` has been set, each with what it was."""
        pairs = [(self.read[key], alias) for key, alias in self._storages.items()]
        # New memory and a new shape at once is how a cache grows.
        return [
            (tensor, alias)
            for tensor, alias in pairs
            if (address_of(tensor) != address_of(alias)) != (tensor.shape != alias.shape)
        ]

    def undo(self) -> None:
        """Leave the captured tensors as they were before the run."""
        for (module, name), old in self._replaced.items():
            module._buffers[name] = old
        for tensor, alias in self._rebound():
            tensor.data = alias
        for tensor, before in self.written.values():
            bytes_of(tensor)[: len(before)] = before


@contextlib.contextmanager
def stepping_out(read: Sequence[Argument], written: Sequence[Argument] = ()) -> Iterator[None]:
    """Surround a kernel or a bridge, which would take a `Captures` for a tracer.

    Their operands are noted in place of what the mode can't see.
    """
    if (captures := current_captures()) is None:
        yield
        return
    captures.__exit__(None, None, None)  # type: ignore[no-untyped-call]
    try:
        captures.note_reads(read)
        captures.note_writes(written)
        yield
    finally:
        captures.__enter__()  # type: ignore[no-untyped-call]


def current_captures() -> Captures | None:
    """The one that is watching this thread, if any."""
    mode = _get_current_dispatch_mode()
    return mode if isinstance(mode, Captures) else None


def address_of(value: Argument) -> int:
    """The address of a tensor's storage object, which its views share. It is 0 if there is none."""
    if not isinstance(value, Tensor) or not torch._C._has_storage(value):
        return 0
    is_wrapper = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return 0 if is_wrapper else value.untyped_storage()._cdata


def bytes_of(tensor: Tensor) -> Tensor:
    """The whole of its storage. Autograd doesn't count a write through this."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _tensors(values: Iterable[Argument]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


@functools.cache
def _parameters_if_it_writes(operator: Argument) -> list[str]:
    parameters = operator._schema.arguments if hasattr(operator, "_schema") else []
    writes = any(each.is_write or each.name in _STATISTICS for each in parameters)
    return [each.name for each in parameters] if writes else []


def _written(operator: Argument, given: dict[str, Argument]) -> list[str]:
    """The names of the operands that it writes. Batch norm's schemas don't declare theirs."""
    declared = [each.name for each in operator._schema.arguments if each.is_write]
    is_training = given.get("training", "_no_training" not in operator.name())
    return [*declared, *_STATISTICS] if is_training else declared
