"""Rewrites a program, in torch, until only operators that have a rule should be left."""

import math
import warnings
from typing import Any

import torch
from torch._decomp import get_decompositions

from dlhub._base.errors import Error
from dlhub._compiler.targets import detail
from dlhub.adapters._torch._export import operators  # noqa: F401 (it fills RULES)
from dlhub.adapters._torch._export._operation import RULES, aten

# torch has these decompositions, but an export doesn't apply them by default.
_FROM_TORCH = (
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._batch_norm_no_update,
    aten._batch_norm_with_update_functional,
    aten.addmv,
    aten.bucketize,
    aten.dist,
    aten.elu,
    aten.grid_sampler_2d,
    aten.hardtanh,
    aten.linalg_vector_norm,
    aten.narrow_copy,
    aten.native_batch_norm,
    aten.native_dropout,
    aten.tril_indices,
    aten.triu_indices,
)


def decomposed(program: Any) -> Any:
    table = torch.export.default_decompositions()
    table.update(get_decompositions(_FROM_TORCH) | _OWN)
    for overload in RULES:
        if overload in table:
            del table[overload]
    try:
        with warnings.catch_warnings():  # torch warns of its own use of a deprecated class
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            return program.run_decompositions(table)
    except Exception as error:
        raise Error(
            f"model: torch can't decompose the program: {detail(error)}\n"
            "Write the module without what it objects to"
        ) from error


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Two products and a softmax. torch's own decomposition adds copies to mimic its layouts."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    q, k, v = query.to(dtype), key.to(dtype), value.to(dtype)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (1 / torch.sym_sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(n, device=q.device) for n in scores.shape[-2:])
        scores = scores.masked_fill(rows[:, None] < columns, -math.inf)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = scores + (torch.where(attn_mask, 0, -math.inf) if is_bool else attn_mask)
    weights = torch.dropout(aten._safe_softmax(scores, -1), dropout_p, train=dropout_p > 0)
    return (weights @ v).to(query.dtype)


def _addbmm(x: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """One product, whose sum runs over the batch too."""
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _distances(a: Any, b: Any, p: float, _compute_mode: int | None) -> Any:
    gaps = (a.unsqueeze(-2) - b.unsqueeze(-3)).abs()
    if p == 0:  # unlike a norm, it is NaN if a gap is
        return gaps.ceil().clamp(max=1).sum(-1)
    if p == math.inf:  # and here it passes over NaN
        gaps = gaps.masked_fill(gaps.isnan(), 0)
    return torch.linalg.vector_norm(gaps, p, dim=-1)


def _is_in(x: Any, others: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    """One comparison of every pair, where torch's own decomposition needs a sort and a search."""
    found = (x.unsqueeze(-1) == others.flatten()).any(-1)
    return ~found if invert else found


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    # A source that is too short gives an index out of range.
    places = mask.flatten().cumsum(0).view(mask.shape) * mask
    return torch.where(mask, torch.cat([source.new_zeros(1), source.flatten()])[places], x)


def _multi_margin_loss(
    x: Any, target: Any, p: Any = 1, margin: Any = 1, weight: Any = None, reduction: int = 1
) -> Any:
    """The operator passes over a term that is NaN, and torch's decomposition doesn't."""
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    gaps = margin - rows.gather(1, labels) + rows
    terms = gaps**p if weight is None else gaps**p * torch.atleast_1d(weight)[labels]
    counts = (gaps > 0) & (torch.arange(rows.shape[1], device=x.device) != labels)
    losses = torch.where(counts, terms, 0).mean(1)
    return (losses.view(target.shape), losses.mean(), losses.sum())[reduction]


_OWN = {
    aten.multi_margin_loss.default: _multi_margin_loss,
    aten.isin.Tensor_Tensor: _is_in,
    aten.masked_scatter.default: _masked_scatter,
    aten.scaled_dot_product_attention.default: _attention,
    aten.addbmm.default: _addbmm,
    aten._cdist_forward.default: _distances,
}
