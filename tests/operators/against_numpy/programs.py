"""Compiles calls of the operator set in each of its two settings: a generic kernel, or a model."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tvm_ffi
from tvm import ir

import dlhub
from dlhub._compiler.models.builder import Builder, building
from dlhub._compiler.models.context import GraphContext
from dlhub._compiler.ops.context import Context
from dlhub._compiler.ops.shapes import size
from dlhub._compiler.ops.sizes import Sizes


@dataclasses.dataclass
class Case:
    """`call(ctx, *tensors)` uses `operator`, and must give `reference(*arrays)`."""

    operator: Callable
    call: Callable
    reference: Callable
    arrays: list


class KernelContext(Context):
    """All that a front end has to supply in a generic kernel that takes these te tensors."""

    def __init__(self, tensors):
        super().__init__(Sizes(), "result")
        self._lengths, self._requirements = [n for x in tensors for n in x.shape], []
        for length in self._lengths:
            if isinstance(length, ir.Var):
                self.sizes.add(length)

    def check(self, condition, needed):
        self._requirements.append((condition, needed))

    def refuse(self, case, remedy):
        raise dlhub.ArgumentError(f"it can't be compiled {case}. {remedy}")

    def verify(self, arrays):
        """Test each requirement on the sizes of one call."""
        given = [size(n) for array in arrays for n in array.shape]
        values = dict(zip(self._lengths, given, strict=True))
        for condition, needed in self._requirements:
            if not self.sizes.proves(tvm_ffi.structural_map(condition, (ir.Var, values.get))):
                raise dlhub.ArgumentError(f"it needs {needed}")


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def generic(function, *examples, **options):
    """`function(ctx, *tensors)` as a function of arrays. It is traced once, with symbolic sizes."""
    contexts = []

    def traced(*tensors):
        contexts.append(KernelContext(tensors))
        return function(contexts[0], *tensors)

    kernel = dlhub.kernel(traced, **options).specialize(*examples)

    def call(*arrays):
        contexts[0].verify(arrays)
        return kernel(*arrays)

    return call


def in_a_kernel(cases):
    """Each case's results, from one generic kernel."""
    arrays, results = _arrays_of(cases), []

    def body(ctx, *tensors):
        results.extend(_called(cases, ctx, dict(zip(arrays, tensors, strict=True))))
        return [x for each in results for x in each]

    kernel = generic(body, *arrays.values(), schedule=False)
    return _regrouped(kernel(*arrays.values()), results)


def in_a_model(cases):
    """Each case's results, from one model."""
    arrays, results = _arrays_of(cases), []
    with building():
        builder = Builder(Sizes())
        inputs = {
            key: builder.parameter(f"x{i}", array.shape, str(array.dtype))
            for i, (key, array) in enumerate(arrays.items())
        }

        def body():
            results.extend(_called(cases, GraphContext(builder, "result", "an operator"), inputs))
            return [x for each in results for x in each]

        module = builder.module(body)
    return _regrouped(dlhub.model(module, schedule=False)(*arrays.values()), results)


def _arrays_of(cases):
    return {id(array): array for case in cases for array in case.arrays}


def _called(cases, ctx, inputs):
    return [listed(case.call(ctx, *(inputs[id(x)] for x in case.arrays))) for case in cases]


def _regrouped(flat, results):
    flat = iter(listed(flat))
    return [[np.asarray(next(flat)) for _ in each] for each in results]
