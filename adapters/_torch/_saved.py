"""What an autograd node keeps for its backward pass."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from dlhub._base.aliases import Context, Gradient

# torch 2.11 gives all of the saved tensors or none.
_UNPACKS_SINGLY = hasattr(torch._C._autograd.SavedTensor, "unpack")


def save(
    ctx: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor], read: Sequence[int] | None
) -> None:
    """What the gradient will `read`, by index among the inputs and then the outputs; else all."""
    ctx.input_count, ctx.read = len(inputs), read
    if read is None:
        ctx.save_for_backward(*inputs, *outputs)
        ctx.versions = [output._version for output in outputs if not output.is_inference()]
    else:
        tensors = (*inputs, *outputs)
        ctx.save_for_backward(*(tensors[i] for i in read))
        ctx.set_materialize_grads(False)


def restore(ctx: Context, name: str) -> tuple[Sequence[Gradient], Sequence[Tensor]]:
    """The inputs, with None for those that weren't saved, and the outputs that were."""
    count = ctx.input_count
    if ctx.read is not None:
        known = dict(zip(ctx.read, ctx.saved_tensors, strict=True))
        return [known.get(i) for i in range(count)], [known[i] for i in known if i >= count]
    try:
        saved = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error) or not _UNPACKS_SINGLY:
            raise
        return _with_changed_outputs(ctx, name)
    return saved[:count], saved[count:]


def _with_changed_outputs(ctx: Context, name: str) -> tuple[list[Tensor], list[Tensor]]:
    """An output that was changed in place is an error only for a rule that reads it."""
    raw, outputs = ctx._raw_saved_tensors, []
    inputs = [each.unpack() for each in raw[: ctx.input_count]]
    for each, version in zip(raw[ctx.input_count :], ctx.versions, strict=True):
        # Taken alone, an output has no history, which a higher derivative would need.
        is_usable = each.data._version == version and not torch.is_grad_enabled()
        outputs.append(each.data if is_usable else _Changed(name))
    return inputs, outputs


class _Changed(Tensor):
    """In place of an output that is no longer what the call gave. Any use of it raises."""

    _owner: str

    def __new__(cls, name: str) -> "_Changed":
        with torch._C._DisableTorchDispatch():
            changed = torch.empty(0).as_subclass(cls)
        changed._owner = name
        return changed

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: object = (), kwargs: object = None
    ) -> NoReturn:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        name = next(leaf._owner for leaf in leaves if isinstance(leaf, cls))
        raise RuntimeError(
            f"{name}: its gradient needs an output that has been modified by an inplace "
            "operation. Change a clone() of it"
        )
