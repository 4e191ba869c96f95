"""The decision for one array: share it, copy it for a reason, or refuse."""

from collections.abc import Iterable

from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.layouts import regrouped, unfold_lanes, unfolded_shape
from dlhub._arrays.needs import Layout, Misfit, Needs
from dlhub._arrays.reading import Source
from dlhub._arrays.view import View, misfit, redescribe, required_alignment
from dlhub._base import copy_log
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


class ArrayPlan:
    """The decision for one array whose consumer wants it as `dtype` on `device`.

    It is copied if there is any reason to, and else shared. The reasons are those that its
    description gives, then the consumer's `own_reasons`. `explain` reports this same record.
    """

    def __init__(
        self,
        source: Source,
        consumer: str,
        dtype: DType,
        device: Device,
        needs: Needs,
        own_reasons: Iterable[Reason] = (),
        cast: DType | None = None,
        *,
        needs_a_view: bool = True,
    ) -> None:
        """`cast` is the scalar dtype that its numbers become, for one of `own_reasons`.

        A framework that is given back its own array may not need a view of it.
        """
        if cast:
            shape = regrouped(unfolded_shape(source.shape, source.dtype), cast, dtype)
        else:
            shape = regrouped(source.shape, source.dtype, dtype)
        if shape is None:
            raise ExchangeError(
                f"must have a last axis that fills {consumer}'s {dtype}, got "
                f"{array_text(source.dtype, source.shape)}. Pad it to a multiple of {dtype.lanes}"
            )
        if source.dtype != dtype and (dtype.lanes > 1 or dtype.bits < 8):
            # Only packed memory can be regrouped in place.
            vector_bytes = max(dtype.bits * dtype.lanes // 8, 1)
            align = needs.align or vector_bytes & -vector_bytes
            needs = needs._replace(layout=Layout.ROW_MAJOR, align=align)
        self.source, self.consumer, self.needs = source, consumer, needs
        self.dtype, self.shape, self.device, self.cast = dtype, shape, device, cast

        reasons = [source.reason] if isinstance(source, CopyOnlyArray) and needs_a_view else []
        if source.device != device:
            moves = f"it moves from {source.device} to {device}"
            reasons.append(Reason(moves, f"keep it on {device}"))
        elif isinstance(source, View) and not cast:
            reasons += _misfits(self.elements(source), needs, consumer)
        self._reasons = [*reasons, *own_reasons]
        self.copies = bool(self._reasons)

    def copy_because(self, reason: Reason) -> None:
        """Add a reason that only the other arrays' plans could show. It comes before any run."""
        self._reasons.append(reason)
        self.copies = True

    def must_copy(self, values: View, *, is_fresh: bool) -> bool:
        """Whether `values` are still to be copied. A fresh copy of them serves if it fits."""
        if is_fresh:
            return values.device != self.device or bool(misfit(values, self.needs))
        return self.copies

    def elements(self, view: View) -> View:
        """`view` in the units in which it is checked and copied."""
        return view if view.dtype == self.dtype else unfold_lanes(view)

    def as_wanted(self, view: View) -> View:
        """The `elements` of a view that fits, as the consumer sees them."""
        if (view.dtype, view.shape) == (self.dtype, self.shape):
            return view
        return redescribe(view, shape=self.shape, dtype=self.dtype)

    def refusal(self) -> ExchangeError:
        """What to raise if it copies and the caller has passed `copy=False`."""
        return ExchangeError(
            f"({self.source!r}) must be copied, but copy=False: {self.causes}. "
            f"Allow the copy, or {self.remedies}"
        )

    @property
    def causes(self) -> str:
        return "; ".join(reason.cause for reason in self._reasons)

    @property
    def remedies(self) -> str:
        return "; ".join(dict.fromkeys(reason.remedy for reason in self._reasons))

    def step(self, name: str, trips: int = 1) -> Step:
        return Step(
            name,
            repr(self.source),
            f"{self.consumer} {self.device}",
            self.copies,
            self.source.nbytes * trips * self.copies,
            self.causes or "it fits as it lies",
            self.remedies,
        )


def record(step: Step) -> None:
    """Tell the open profiles of a step that is being carried out."""
    if step.copies:
        copy_log.report(
            copy_log.Copy(
                step.name, step.source, step.target, step.bytes_copied, step.reason, step.remedy
            )
        )


def _misfits(view: View, needs: Needs, consumer: str) -> list[Reason]:
    """The native test's verdict, in words."""
    found, reasons = misfit(view, needs), []
    if found & Misfit.ORDER:
        cause = f"its strides are {view.strides} and {consumer} needs {_ORDER_WANTED[needs.layout]}"
        reasons.append(Reason(cause, "make it contiguous once and reuse that"))
    if found & Misfit.ALIGNMENT:
        wanted = required_alignment(view, needs)
        cause = f"it is aligned to {view.alignment} bytes and {consumer} needs {wanted}"
        reasons.append(Reason(cause, f"align it once with dlhub.convert(..., align={wanted})"))
    if found & Misfit.WRITABILITY:
        cause = f"it is read-only and {consumer} has no read-only flag"
        reasons.append(Reason(cause, "pass readonly=True if the result is only read"))
    if found & Misfit.PACKING:
        form = "one element to a byte" if needs.padded else "its elements packed"
        reasons.append(Reason(f"{consumer} needs {view.dtype} with {form}", "convert it once"))
    if found & Misfit.TRUTH:
        cause = f"it stores true as bytes other than 1, which {consumer} would misread"
        reasons.append(Reason(cause, "convert it once"))
    return reasons
