"""Whether two arrays hold the same bytes, which is how a write by unknown code is found."""

import math

from dlhub._arrays.framework import origin_of
from dlhub._arrays.memory import duplicate
from dlhub._arrays.needs import Needs
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, item_bits, redescribe
from dlhub._base.devices import CPU
from dlhub._base.dtypes import INT, decode_dtype
from dlhub._base.extension import _native


def are_same(first: View, second: View, scope: StreamScope) -> bool:
    """Compare two arrays of one shape and dtype, bit for bit.

    On a GPU the host waits for the answer. The framework of either array compares them where they
    lie, if it can. Otherwise both are brought to the host.
    """
    if first.nbytes == 0:
        return True
    device = first.device
    if device == second.device != CPU and item_bits(first) == item_bits(second) >= 8:
        for framework in filter(None, map(origin_of, (first, second))):
            if framework.are_equal and scope.can_hand_to(framework, device):
                scope.refuse_capture(device, "would be checked for writes")
                packed = [
                    view if view.contiguous else duplicate(view, device, Needs(), scope, framework)
                    for view in (first, second)
                ]
                for view in packed:
                    scope.use(view)
                with scope.handed_to(framework, device):
                    return framework.are_equal(*map(framework.adapter.wrap, _as_flat_words(packed)))
    return _native.same(_on_host(first, scope), _on_host(second, scope))


def _as_flat_words(views: list[View]) -> list[View]:
    """Contiguous arrays as vectors of integers, in which a NaN equals itself."""
    nbytes = views[0].nbytes
    width = math.gcd(8, nbytes, *(view.data_ptr for view in views))
    word = decode_dtype(INT, 8 * width, 1)
    return [redescribe(view, shape=(nbytes // width,), dtype=word, flags=0) for view in views]


def _on_host(view: View, scope: StreamScope) -> View:
    return view if view.device == CPU else duplicate(view, CPU, Needs(), scope)
