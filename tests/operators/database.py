"""Samples of torch's operator database, and dlhub's verdict on each."""

import dataclasses
import logging
import math
import multiprocessing
import random
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from support.comparison import Case, Verdict, judge

DTYPES = (torch.float32, torch.int64, torch.bool, torch.float16)
SAMPLES = 2  # for each operator and dtype
FAILURES = (Verdict.WRONG, Verdict.RAW_ERROR, Verdict.CRASH)

_OUTSIDE = ("linalg.", "fft.", "special.")
_SPARSE = ("sparse.", "to_sparse")
_SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0)
_SECONDS = 900  # for one operator, after which it has hung
# They wrap a random number generator without saying so.
_RANDOM = {
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like", "uniform"),
    *("pca_lowrank", "svd_lowrank"),
}
_RANDOM_LAYERS = ("dropout", "rrelu", "fractional_max_pool")
# Which of several equal elements these point at is left open, so only their values are compared.
_TIED = ("topk", "kthvalue", "median", "nanmedian", "mode")


def operators(*, everything=False):
    """The deterministic dense operators by name: those outside linalg, fft and special, or all."""
    return {
        op.full_name: op
        for op in op_db
        if not op.name.startswith(_SPARSE if everything else _SPARSE + _OUTSIDE)
        and op.name not in _RANDOM
        and not (op.name.startswith("nn.") and any(word in op.name for word in _RANDOM_LAYERS))
        and not op.has_nondeterministic_output
        and "empty" not in op.name  # their contents are undefined
        and not op.supported_dtypes("cpu").isdisjoint(DTYPES)
    }


def cases(op, samples, seed):
    chosen = []
    for dtype in DTYPES:
        if dtype in op.supported_dtypes("cpu"):
            listed = list(enumerate(op.sample_inputs("cpu", dtype)))
            random.Random(f"{seed} {op.full_name} {dtype}").shuffle(listed)
            usable = (_case(op, f"{dtype} #{index}", sample) for index, sample in listed)
            chosen += [case for _, case in zip(range(samples), filter(None, usable), strict=False)]
    return chosen


def _case(op, name, sample):
    """None for a sample that isn't dense and deterministic, or that gives no tensor."""
    leaves, nesting = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def function(*given):
        given = iter(given)
        filled = [next(given).clone() if isinstance(x, torch.Tensor) else x for x in leaves]
        first, args, named = pytree.tree_unflatten(filled, nesting)
        results = pytree.tree_leaves(op.op(first, *args, **named))
        results = [x for x in results if isinstance(x, torch.Tensor)]
        return results[:1] if op.name in _TIED else results

    if any(x.layout != torch.strided for x in tensors) or sample.kwargs.get("dropout_p"):
        return None
    case = Case(name, function, [x.detach() for x in tensors])
    try:
        return case if case.expected() else None
    except RuntimeError:  # it reads beyond its operand's own memory
        return None


def with_special_values(case):
    """The case with NaN, infinities and zeros among its floats, unless torch refuses those."""
    generator = torch.Generator().manual_seed(0)

    def planted(x):
        if not x.is_floating_point():
            return x
        choices = torch.randint(4 * len(_SPECIAL_VALUES), x.shape, generator=generator)
        special = torch.tensor(_SPECIAL_VALUES, dtype=x.dtype)[choices % len(_SPECIAL_VALUES)]
        return torch.where(choices < len(_SPECIAL_VALUES), special, x)

    variant = dataclasses.replace(case, tensors=list(map(planted, case.tensors)))
    try:
        variant.expected()
    except (RuntimeError, ValueError):
        return case
    return variant


def _judge_operator(name, samples, seed, dynamic, pipe):
    warnings.simplefilter("ignore")
    logging.disable()
    listed = cases(operators(everything=True)[name], samples, seed)
    pipe.send([case.name for case in listed])
    pipe.send(judge(listed, dynamic=dynamic, variants=with_special_values) if listed else [])


def judge_operator(name, samples=SAMPLES, seed=0, *, dynamic=False):
    """A (case, verdict, reason) for each sample, from a process whose crash is only a verdict."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["operators.preload"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_judge_operator, args=(name, samples, seed, dynamic, theirs))
    process.start()
    theirs.close()
    names = ["sampling"]
    try:
        names = ours.recv()
        if not ours.poll(_SECONDS):
            process.kill()
        verdicts = ours.recv()
    except EOFError:
        process.join()
        verdicts = [(Verdict.CRASH, f"exit status {process.exitcode}")] * len(names)
    process.join()
    return [(case, *verdict) for case, verdict in zip(names, verdicts, strict=True)]
