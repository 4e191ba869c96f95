"""Telling autograd that code with no signature has written an array that it saved.

Nothing says which arguments such code writes. To report a write to all of them would make
`backward` raise for those that were only read. So an array that autograd may be holding, which is
rare, is compared with a snapshot.
"""

import contextlib
from collections.abc import Iterable, Iterator

from dlhub._arrays.comparing import are_same
from dlhub._arrays.framework import Framework
from dlhub._arrays.memory import duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.reading import read
from dlhub._arrays.registry import framework_of
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, has_flag, write_alias
from dlhub._base import copy_log
from dlhub._base.aliases import Argument, Array
from dlhub._base.devices import CPU
from dlhub._base.errors import naming_errors
from dlhub._exchange.staging import CallerArray

_WHY = "autograd may have saved it, so it is checked for writes"
_REMEDY = "give a kernel a signature or outputs=, and a bridge readonly=True"


@contextlib.contextmanager
def reporting_writes(name: str, arguments: Iterable[Argument]) -> Iterator[None]:
    """Surround a call of the function `name`, which may write any array among `arguments`."""
    snapshots, subject = [], f"{name}: an argument"
    for argument in arguments:
        array = write_alias(argument) if isinstance(argument, View) else argument
        if (framework := framework_of(array)) and framework.reader.may_be_saved(array):
            snapshots.append(_Snapshot(subject, array, framework))
    try:
        yield
    finally:
        for snapshot in snapshots:
            snapshot.report()


class _Snapshot:
    """An array's values before a call."""

    def __init__(self, subject: str, array: Array, framework: Framework) -> None:
        self._before: View | None = None
        with naming_errors(subject), StreamScope(None, [framework]) as scope:
            self._given = CallerArray(array, framework, read(array, framework, scope))
            device = self._given.source.device
            if device != CPU and (device.type != "cuda" or scope.is_capturing(device)):
                return  # it can't be compared, so it counts as written
            values = self._given.values(scope)
            needs = Needs(padded=has_flag(values, Flag.PADDED))
            self._before = duplicate(values, device, needs, scope, framework)
        if copy_log.listeners:
            target = f"{framework.name} {device}"
            copy_log.report(
                copy_log.Copy(subject, repr(values), target, values.nbytes, _WHY, _REMEDY)
            )

    def report(self) -> None:
        """Tell the array's framework if it has changed since."""
        with StreamScope(None, [self._given.framework]) as scope:
            if not (self._before and are_same(self._before, self._given.values(scope), scope)):
                self._given.mark_written()
