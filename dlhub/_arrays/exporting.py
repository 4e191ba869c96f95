"""What `View.__dlpack__` does when a capsule alone won't do: copy, and order CUDA streams."""

from dlhub._arrays.framework import origin_of
from dlhub._arrays.memory import duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, has_flag, set_exporter
from dlhub._base import copy_log
from dlhub._base.aliases import StreamLike
from dlhub._base.devices import Device
from dlhub._cuda.streams import LEGACY, UNORDERED


class ViewExporter:
    """The `Exporter` of every View."""

    def prepare(
        self, view: View, device: Device, stream: StreamLike, *, copies: bool, versioned: bool
    ) -> View:
        ordered = device.type == "cuda" and stream != UNORDERED
        origin = origin_of(view)
        requested = (stream or LEGACY) if ordered else None
        with StreamScope(requested, [origin] if origin else []) as scope:
            if copies:
                if copy_log.listeners:
                    copy_log.report(_worded(view, device, versioned=versioned))
                needs = Needs(padded=versioned and has_flag(view, Flag.PADDED))
                view = duplicate(view, device, needs, scope, origin)
            return scope.lend(view, None) if ordered else view

    def order_before(self, view: View, stream: int) -> None:
        with StreamScope(stream) as scope:
            scope.read(view)


def _worded(view: View, device: Device, *, versioned: bool) -> copy_log.Copy:
    reason, remedy = "its consumer asked for a copy", "ask for none"
    if device != view.device:
        reason, remedy = f"it moves from {view.device} to {device}", f"keep it on {device}"
    elif not versioned and (view.readonly or has_flag(view, Flag.PADDED)):
        reason = "its consumer takes a legacy capsule, which can't say read-only or padded"
        remedy = "give it to dlhub.convert with readonly=True"
    return copy_log.Copy("a view", repr(view), f"dlpack {device}", view.nbytes, reason, remedy)


set_exporter(ViewExporter())
