"""Samples of torch's operator database, and dlhub's verdict on each."""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import math
import multiprocessing
import random
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils import _pytree as pytree

import dlhub
from support.comparison import Case, Verdict, judge

DTYPES = (torch.float32, torch.int64, torch.bool, torch.float16)
SAMPLES = 1  # for each operator and dtype
FAILURES = (Verdict.WRONG, Verdict.RAW_ERROR, Verdict.CRASH)

_OUTSIDE = ("linalg.", "fft.", "special.")
_SPARSE = ("sparse.", "to_sparse")
_SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0)
_SECONDS = 900  # for one process, after which it has hung
# They wrap a random number generator without saying so.
_RANDOM = {
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like", "uniform"),
    *("pca_lowrank", "svd_lowrank"),
}
_RANDOM_LAYERS = ("dropout", "rrelu", "fractional_max_pool")
# Which of several equal elements these point at is left open, so only their values are compared.
_TIED = ("topk", "kthvalue", "median", "nanmedian", "mode")
# Whether they make NaN of an infinity depends on where it comes, and on torch's choice of kernel.
_NORMALIZING = ("var_mean", "std_mean", "batch_norm", "group_norm", "instance_norm", "layer_norm")


@functools.cache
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
        and "jiterator" not in op.name  # they need a GPU
        and not op.supported_dtypes("cpu").isdisjoint(DTYPES)
    }


def cases(op, samples, seed, dtypes):
    chosen = []
    for dtype in [each for each in DTYPES if each in op.supported_dtypes("cpu")][:dtypes]:
        set_rng_seed(seed)  # `sample_inputs` would, but it also inspects the stack, which is slow
        listed = list(enumerate(op.sample_inputs_func(op, "cpu", dtype, False)))
        random.Random(f"{seed} {op.full_name} {dtype}").shuffle(listed)
        usable = (_case(op, f"{op.full_name} {dtype} #{index}", sample) for index, sample in listed)
        chosen += itertools.islice(filter(None, usable), samples)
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


def with_special_values(case, values):
    """The case with NaN, infinities and zeros among its floats, unless torch refuses those."""
    generator = torch.Generator().manual_seed(0)

    def planted(x):
        if not x.is_floating_point():
            return x
        choices = torch.randint(4 * len(values), x.shape, generator=generator)
        special = torch.tensor(values, dtype=x.dtype)[choices % len(values)]
        return torch.where(choices < len(values), special, x)

    variant = dataclasses.replace(case, tensors=list(map(planted, case.tensors)))
    try:
        variant.expected()
    except (RuntimeError, ValueError):
        return case
    return variant


def _variant(case):
    normalizes = any(word in case.name for word in _NORMALIZING)
    values = [value for value in _SPECIAL_VALUES if not (normalizes and math.isinf(value))]
    return with_special_values(case, values)


def _on_stand_in(model, tensors):
    from stand_in import gpu  # only a process that its build.py started has it

    try:
        results = model(dlhub.convert(tensors, "tvm", device="cuda"), to="tvm")
        return dlhub.convert(results, "torch", device="cpu")
    finally:
        assert not (violations := gpu.take_violations()), violations[0]


def _judged_for_cuda(listed, dynamic):
    """A refusal is a fault too, unless the CPU has one as well."""
    options = {"dynamic": dynamic, "variants": _variant}
    verdicts = judge(listed, **options, call=_on_stand_in)
    for case, (verdict, reason) in zip(listed, verdicts, strict=True):
        if verdict == Verdict.REFUSED and judge([case], **options)[0][0] != Verdict.REFUSED:
            yield Verdict.RAW_ERROR, f"only for CUDA, {reason}"
        else:
            yield verdict, reason


def _judge_operators(names, samples, seed, dtypes, dynamic, cuda, pipe):
    warnings.simplefilter("ignore")
    logging.disable()
    by_name = {n: cases(operators(everything=True)[n], samples, seed, dtypes) for n in names}
    listed = list(itertools.chain(*by_name.values()))
    with contextlib.redirect_stderr(io.StringIO()):  # reports of progress
        judging = _judged_for_cuda if cuda else functools.partial(judge, variants=_variant)
        verdicts = iter(list(judging(listed, dynamic=dynamic)) if listed else [])
    pipe.send({name: [(case.name, *next(verdicts)) for case in by_name[name]] for name in names})


def judge_operators(names, samples, seed, *, dtypes, dynamic, cuda):
    """By name, a (case, verdict, reason) for each sample. A crash is only a verdict."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["operators.preload"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(
        target=_judge_operators, args=(names, samples, seed, dtypes, dynamic, cuda, theirs)
    )
    process.start()
    theirs.close()
    with contextlib.suppress(EOFError):
        if not ours.poll(_SECONDS):
            process.kill()
        return ours.recv()
    process.join()
    if len(names) == 1:
        return {names[0]: [(names[0], Verdict.CRASH, f"exit status {process.exitcode}")]}
    options = {"dtypes": dtypes, "dynamic": dynamic, "cuda": cuda}
    alone = (judge_operators([name], samples, seed, **options) for name in names)
    return dict(collections.ChainMap(*alone))
