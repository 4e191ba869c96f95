"""The decision for one array: share it, copy it for a reason, or refuse."""

from dataclasses import dataclass, field

from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.layouts import Shape, redescribe, regrouped, unfold_lanes
from dlhub._arrays.needs import Layout, Misfit, Needs
from dlhub._arrays.reading import Source
from dlhub._arrays.view import View
from dlhub._base.devices import Device
from dlhub._base.dtypes import DType
from dlhub._base.errors import ExchangeError
from dlhub._base.text import array_text
from dlhub._exchange.report import Step

_ORDER_WANTED = {
    Layout.FORWARD: "strides that aren't negative",
    Layout.DENSE: "packed memory",
    Layout.PITCHED: "a packed last axis",
    Layout.ROW_MAJOR: "row-major order",
}


@dataclass
class ArrayPlan:
    """One array's way to a consumer that wants it as `dtype[shape]` on `device`.

    With no reasons it is shared. `convert` and kernels add reasons of their own, carry it out, and
    report this same record when they are asked to explain.
    """

    source: Source
    consumer: str
    dtype: DType
    device: Device
    needs: Needs
    shape: Shape = field(init=False)
    reasons: list[Reason] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        source = self.source
        shape = regrouped(source.shape, source.dtype, self.dtype)
        if shape is None:
            raise ExchangeError(
                f"must have a last axis that fills {self.consumer}'s {self.dtype}, got "
                f"{array_text(source.dtype, source.shape)}. "
                f"Pad it to a multiple of {self.dtype.lanes}"
            )
        self.shape = shape
        if source.dtype != self.dtype and (self.dtype.lanes > 1 or self.dtype.bits < 8):
            # Only packed memory can be regrouped in place.
            vector_bytes = max(self.dtype.bits * self.dtype.lanes // 8, 1)
            align = self.needs.align or vector_bytes & -vector_bytes
            self.needs = self.needs._replace(layout=Layout.ROW_MAJOR, align=align)
        if isinstance(source, CopyOnlyArray):
            self.reasons.append(source.reason)
        if source.device != self.device:
            moves = f"it moves from {source.device} to {self.device}"
            self.reasons.append(Reason(moves, f"keep it on {self.device}"))
        elif isinstance(source, View):
            self.reasons += misfits(self.elements(source), self.needs, self.consumer)

    def elements(self, view: View) -> View:
        """`view` in the units in which it is checked and copied."""
        return view if view.dtype == self.dtype else unfold_lanes(view)

    def as_wanted(self, view: View) -> View:
        """The `elements` of a view that fits, as the consumer sees them."""
        if (view.dtype, view.shape) == (self.dtype, self.shape):
            return view
        return redescribe(view, shape=self.shape, dtype=self.dtype)

    def refusal(self) -> ExchangeError:
        return ExchangeError(
            f"({self.source!r}) must be copied, but copy=False: {self.causes}. "
            f"Allow the copy, or {self.remedies}"
        )

    @property
    def causes(self) -> str:
        return "; ".join(reason.cause for reason in self.reasons)

    @property
    def remedies(self) -> str:
        return "; ".join(dict.fromkeys(reason.remedy for reason in self.reasons))

    def step(self, name: str, trips: int = 1) -> Step:
        copies = bool(self.reasons)
        return Step(
            name,
            repr(self.source),
            f"{self.consumer} {self.device}",
            copies,
            self.source.nbytes * trips * copies,
            self.causes or "it fits as it lies",
            self.remedies,
        )


def misfits(view: View, needs: Needs, consumer: str) -> list[Reason]:
    """The native test's verdict, in words."""
    found, reasons = view._misfit(needs), []
    if found & Misfit.ORDER:
        cause = f"its strides are {view.strides} and {consumer} needs {_ORDER_WANTED[needs.layout]}"
        reasons.append(Reason(cause, "make it contiguous once and reuse that"))
    if found & Misfit.ALIGNMENT:
        wanted = view._required_alignment(needs)
        cause = f"it is aligned to {view.alignment} bytes and {consumer} needs {wanted}"
        reasons.append(Reason(cause, f"align it once with dlhub.convert(..., align={wanted})"))
    if found & Misfit.WRITABILITY:
        cause = f"it is read-only and {consumer} has no read-only flag"
        reasons.append(Reason(cause, "pass readonly=True if the result is only read"))
    if found & Misfit.PACKING:
        form = "one element to a byte" if needs.padded else "its elements packed"
        reasons.append(Reason(f"{consumer} needs {view.dtype} with {form}", "convert it once"))
    return reasons
