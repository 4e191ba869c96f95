"""Kernels, gradients and models on a real GPU, against torch. Values are checked before timing.

A gradient's time includes its forward pass. Float32 stays float32 in torch too: TF32 is off.
"""

import argparse
import faulthandler
import functools
import os
import re
import statistics
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.__main__ import duration, verdict
from benchmarks.gpu_libraries import function_of
from benchmarks.gpu_networks import NETWORKS
from benchmarks.gpu_workloads import CASES, parse_with_labels, random_like
from benchmarks.timing import seconds_each
from dlhub._cuda import driver

LABELS = [*NETWORKS, *CASES]
_MEAN_LIMIT = 1.5
_CALLS_PER_WAIT = 8  # so that the device's time is measured, with the host's hidden behind it
_SLOW_SECONDS = 0.05  # a call that takes longer is timed only once
_CASE_SECONDS = 180
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

Step = Callable[[], Sequence[torch.Tensor]]


class Contest(NamedTuple):
    """dlhub's function, torch's, and their inputs on the host."""

    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    inputs: list[torch.Tensor]
    cotangent: torch.Tensor | None = None  # if it is the gradient that is wanted

    def steps(self, functions: Sequence[Callable[..., Any]], device: str) -> list[Step]:
        """Calls of each function, which give the results or else the gradients."""
        inputs = [each.to(device, copy=True) for each in self.inputs]
        cotangent = None if self.cotangent is None else self.cotangent.to(device)
        floats = [] if cotangent is None else [x for x in inputs if x.is_floating_point()]
        leaves = [each.requires_grad_() for each in floats]

        def step(function: Callable[..., Any]) -> Sequence[torch.Tensor]:
            found = function(*inputs)
            if cotangent is not None:
                return torch.autograd.grad(found, leaves, cotangent)
            return found if isinstance(found, tuple | list) else [found]

        return [functools.partial(step, function) for function in functions]


def contest(label: str, *, is_small: bool) -> Contest:
    if network := NETWORKS.get(label):
        return Contest(function_of(label), network.module(), [network.input(is_small=is_small)])
    problem, is_gradient = CASES[label]
    problem = problem.small() if is_small else problem
    chance = torch.Generator().manual_seed(1)
    cotangent = random_like(problem.results()[0], chance) if is_gradient else None
    return Contest(function_of(problem.name), problem.torch, problem.tensors(), cotangent)


def check(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], slack: int = 1) -> None:
    """Integers must be equal, and floats near in norm."""
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), "wrong shape or dtype"
        if mine.dtype not in _TOLERANCES:
            assert bool((mine == theirs.to(mine.device)).all()), "wrong integers"
            continue
        limit = slack * _TOLERANCES[mine.dtype]
        mine, theirs = mine.float(), theirs.to(mine.device).float()
        error = float(((mine - theirs).pow(2).sum() / theirs.pow(2).sum()).pow(0.5))
        assert error <= limit, f"a relative error of {error:.2g}"


def _finished(step: Step, calls: int) -> None:
    for _ in range(calls):
        step()
    torch.cuda.synchronize()


def _seconds_each(steps: Sequence[Step]) -> list[float]:
    once = [timeit.timeit(functools.partial(_finished, step, 1), number=1) for step in steps]
    quick = [i for i, seconds in enumerate(once) if seconds < _SLOW_SECONDS]
    batches = [functools.partial(_finished, steps[i], _CALLS_PER_WAIT) for i in quick]
    for i, seconds in zip(quick, seconds_each(batches) if quick else [], strict=True):
        once[i] = seconds / _CALLS_PER_WAIT
    return once


def _cells(label: str, options: argparse.Namespace) -> str:
    entry = contest(label, is_small=options.small)
    if isinstance(entry.theirs, torch.nn.Module):
        entry.theirs.cuda()
    functions = [entry.ours, entry.theirs]
    if options.compile:
        torch.compiler.reset()
        functions.append(torch.compile(entry.theirs, dynamic=False))
    steps = entry.steps(functions, "cuda")
    found, expected, *_ = (step() for step in steps)
    # Among millions of values, some round to the other side of a ReLU, and some maxima tie.
    check(found, expected, slack=30 if re.match("gradient.*(ReLU|pooling)", label) else 1)
    torch.cuda.synchronize()
    mine, *theirs = _seconds_each(steps)
    times = [*map(duration, (mine, *theirs)), ""][:3]
    return f" {' | '.join(times)} | {verdict(mine / min(theirs), None)}|"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_torch", description=__doc__)
    parser.add_argument("--compile", action="store_true", help="against torch.compile as well")
    parser.add_argument("--small", action="store_true", help="at the tests' sizes, for a dry run")
    parser.add_argument("--resume", type=Path, help="append here, and skip the cases that it has")
    options = parse_with_labels(parser, LABELS)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    table = options.resume.read_text() if options.resume and options.resume.exists() else ""

    def write(text: str) -> None:
        nonlocal table
        table += text
        print(text, end="", flush=True)
        if options.resume:
            with options.resume.open("a") as file:
                file.write(text)

    if not table:
        write("| Case | dlhub | torch eager | torch.compile | Ratio | Limit |\n")
        write("|---" * 6 + "|\n")
    if not table.endswith("\n"):
        write(" **fails**: it crashed or hung | | | | |\n")
    for label in [each for each in options.labels if f"\n| {each} |" not in table]:
        write(f"| {label} |")
        faulthandler.dump_traceback_later(_CASE_SECONDS, exit=True)
        try:
            write(_cells(label, options) + "\n")
        except Exception as error:  # one case that fails shouldn't hide the rest
            write(f" **fails**: {f'{type(error).__name__}: {error}'.splitlines()[0]} | | | | |\n")
            if driver.current_context() and driver.library().cuCtxSynchronize():
                os._exit(1)  # nothing more can run in this context
    faulthandler.cancel_dump_traceback_later()
    ratios = [max(float(each), 0.005) for each in re.findall(r"\| ([\d.]+) \| +\|\n", table)]
    mean = verdict(statistics.geometric_mean(ratios), _MEAN_LIMIT) if ratios else "|"
    write(f"| Geometric mean of {len(ratios)} | | | | {mean} |\n")
    parser.exit(int("**fails**" in table))


if __name__ == "__main__":
    main()
