"""torch's two parts in a bridge: calling another framework's function, and being that function."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from dlhub._arrays.capabilities import ArrayFunction
from dlhub._arrays.overlaps import find_overlaps
from dlhub._arrays.registry import framework_named
from dlhub._base.aliases import Array, Gradient
from dlhub._base.errors import ArgumentError
from dlhub._exchange.saved_writes import reporting_writes
from dlhub._exchange.targets import Target, resolve_target
from dlhub._transforms.flat_function import Entered, FlatFunction, scatter
from dlhub._transforms.repeats import excerpt
from dlhub.adapters._torch._autograd import Operation, is_tracked_leaf, refuse_jit_trace
from dlhub.adapters._torch._batching import apply_vectorized
from dlhub.adapters._torch._captures import stepping_out
from dlhub.adapters._torch._modes import are_transforms_active, is_recorded, is_vectorized

_ON_HOST = Target(framework_named("torch"), "cpu")


def call_bridged(flat: FlatFunction, arrays: Sequence[Array]) -> list[Tensor]:
    refuse_jit_trace(flat.name)
    with stepping_out(arrays):
        if any(is_recorded(array) for array in arrays if isinstance(array, Tensor)):
            raise ArgumentError(
                f"{flat.name} is a {flat.home.name} function, which a torch graph can't hold. "
                "Call it outside the exported or traced part, or make it a dlhub.kernel"
            )
        tensors = [
            array if isinstance(array, Tensor) else flat.leave([array], resolve_target("torch"))[0]
            for array in arrays
        ]
        operation = _BridgedOperation(flat, tensors)
        if any(map(is_vectorized, tensors)):
            outputs = apply_vectorized(operation, tensors)
        else:
            outputs = list(operation.apply(tensors))
    if flat.has_gradient:
        return outputs[: len(outputs) // 2]
    for index in operation.written:
        if not isinstance(arrays[index], Tensor):
            raise flat.lost_write(index, "is no tensor, while torch tracks the call")
        if is_tracked_leaf(tensors[index]):
            raise flat.lost_write(index, "is a leaf that requires grad")
    # Autograd sees the update, so the new values are tied to the call's other inputs.
    for index in reversed(operation.written):
        tensors[index].copy_(outputs.pop())
    return outputs


class _BridgedOperation(Operation):
    """A bridged call under torch's transforms.

    Its outputs are the function's results. If it has a gradient, an excerpt of each follows, to
    check a second run by. Otherwise the new values of the inputs that it has `written` do.
    """

    def __init__(self, flat: FlatFunction, tensors: Sequence[Tensor]) -> None:
        self.name, self._flat = flat.name, flat
        self._target = _ON_HOST if tensors[0].is_cpu else resolve_target("torch", tensors[0].device)
        self._wanted = [tensor.requires_grad for tensor in tensors]
        self._is_transformed = are_transforms_active() or any(map(is_vectorized, tensors))
        self._keeps_pullback = (
            self.has_gradient and torch.is_grad_enabled() and not self._is_transformed
        )
        self._pull: ArrayFunction | None = None
        self.written: list[int] = []

    @property
    def has_gradient(self) -> bool:
        return self._flat.has_gradient

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        flat, entered = self._flat, self._flat.enter(tensors)
        if self._keeps_pullback and any(self._wanted):
            results, self._pull = flat.differentiate(entered.arrays, self._wanted)
        else:
            is_shared = flat.minds_writes and not entered.watched
            with reporting_writes(self.name, tensors if is_shared else ()):
                results = flat.function(entered.arrays)
        outputs = flat.leave(results, self._target)
        if self.has_gradient:
            return outputs + [excerpt(output).clone() for output in outputs]
        return outputs + self._updates(entered) if entered.watched else outputs

    def _updates(self, entered: Entered) -> list[Tensor]:
        flat, written = self._flat, entered.written(self._flat.home)
        if written and self._is_transformed:
            raise flat.lost_write(written[0], "can't be updated under torch.func")
        views = [argument.footprint for argument in entered.watched]
        for index in find_overlaps(views, written, range(len(views))):
            raise flat.lost_write(index, "overlaps another argument")
        self.written = written
        return flat.leave([entered.watched[index].copy for index in written], self._target)

    def read_by_gradient(self, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Sequence[int]:
        first_excerpt = (len(wanted) + len(tensors)) // 2
        return [*range(len(wanted)), *range(first_excerpt, len(tensors))] * self.has_gradient

    def pull_back(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: list[Gradient],
        wanted: list[bool],
    ) -> list[Gradient]:
        grads = grads[: len(grads) - len(outputs)]  # the outputs that were saved are the excerpts
        flat, given = self._flat, [grad is not None for grad in grads]
        if not (present := list(compress(grads, given))):
            return [None] * len(wanted)
        # The kept pullback serves once, so that its memory goes, and not for a higher derivative.
        pull, self._pull = self._pull, None
        is_plain = not (
            torch.is_grad_enabled() or are_transforms_active() or any(map(is_vectorized, present))
        )
        if pull is not None and is_plain:
            gradients = flat.leave(pull(scatter(flat.enter(present).arrays, given)), self._target)
        else:
            excerpts = [each.detach() for each in compress(outputs, given)]
            gradients = call_bridged(flat.pullback(wanted, given), [*inputs, *present, *excerpts])
        return scatter(gradients, wanted)


def differentiate(
    function: ArrayFunction, arrays: list[Tensor], wanted: list[bool]
) -> tuple[list[Tensor], ArrayFunction]:
    is_nested = any(array.requires_grad for array in arrays)
    with torch.inference_mode(False), torch.enable_grad():
        arrays = [array.clone() if array.is_inference() else array for array in arrays]
        # Each gets a node of its own, so that a gradient that depends on it is not counted too.
        leaves = [
            (array.clone() if array.requires_grad else array.detach().requires_grad_())
            for array in compress(arrays, wanted)
        ]
        # Clones, which the function may write to, as it may not to a leaf.
        inputs = zip(arrays, scatter(leaves, wanted), strict=True)
        results = function([array if leaf is None else leaf.clone() for array, leaf in inputs])

    def pull(grads: list[Gradient]) -> list[Gradient]:
        pairs = [
            (result, grad.to(result))
            for result, grad in zip(results, grads, strict=True)
            if grad is not None and getattr(result, "requires_grad", False)
        ]
        if not pairs:
            return [torch.zeros_like(leaf) for leaf in leaves]
        outputs, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            outputs, leaves, given, create_graph=is_nested, materialize_grads=True
        )
        # A sparse embedding's is sparse, which no other framework takes.
        return [each if each.layout is torch.strided else each.to_dense() for each in found]

    return results, pull
