"""torch's symbolic numbers as a model's sizes, under the names that they were exported with."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sympy
import torch

from dlhub._base.errors import Error
from dlhub._compiler.ops import arithmetic, functions
from dlhub._compiler.ops.scalars import Scalar, c_function, cast, dtype_of
from dlhub._compiler.ops.shapes import all_of, any_of, negation, same, size, static
from dlhub._compiler.ops.sizes import Sizes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# torch traces as if every dynamic size were at least this, and then allows smaller ones too.
_TRACED_MINIMUM = 2


def _real(value: Scalar) -> Scalar:
    return cast(value, "float64")


def _divisor(value: Scalar) -> Scalar:
    """Sizes are computed before they are checked, and an empty array must not trap there."""
    return arithmetic.maximum(value, size(1)) if static(value) is None else value


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    """As a product where it can be one, since that can be reasoned about."""
    if (times := static(exponent) or 0) > 0:
        return functools.reduce(operator.mul, [base] * times)
    return cast(c_function("pow", _real(base), _real(exponent)), dtype_of(base))


# By the name of sympy's class. Those with more than two operands are folded from the left.
_FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": arithmetic.maximum,
    "Min": arithmetic.minimum,
    "FloorDiv": lambda a, b: a // _divisor(b),
    "CleanDiv": lambda a, b: a // _divisor(b),
    "Mod": lambda a, b: a % _divisor(b),
    "PythonMod": lambda a, b: a % _divisor(b),
    "Pow": _power,
    "PowByNatural": _power,
    "FloatPow": _power,
    "IntTrueDiv": lambda a, b: _real(a) / _real(b),
    "FloatTrueDiv": operator.truediv,
    "ToFloat": _real,
    "TruncToFloat": functions.trunc,
    "TruncToInt": lambda a: cast(a, "int64"),
    "FloorToInt": lambda a: cast(functions.floor(a), "int64"),
    "CeilToInt": lambda a: cast(functions.ceil(a), "int64"),
    "RoundToInt": lambda a: cast(functions.rint(a), "int64"),
    "OpaqueUnaryFn_sqrt": lambda a: functions.sqrt(_real(a)),
    "Abs": lambda a: arithmetic.maximum(a, -a),
    "Equality": arithmetic.equal,
    "Unequality": arithmetic.not_equal,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": all_of,
    "Or": any_of,
    "Not": negation,
}


def size_environment(program: Any) -> Any:
    """torch's record of the program's dynamic sizes, or None if its inputs have none."""
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    lengths: list[Any] = [n for x in examples if isinstance(x, torch.Tensor) for n in x.shape]
    return next((n.node.shape_env for n in lengths if isinstance(n, torch.SymInt)), None)


class ProgramSizes(Sizes):
    """The variables that stand for a program's dynamic sizes, and what is known of them."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self._ranges = program.range_constraints
        self._environment = size_environment(program)
        self._values: dict[Any, Scalar] = {}

    def __call__(self, number: Any) -> Scalar:
        """The expression for an int or a symbolic number of torch's."""
        if not isinstance(number, SYMBOLIC):
            return size(number)
        return self._translate(number.node.expr)

    def declare(self, inputs: dict[str, Any]) -> dict[str, list[Scalar]]:
        """The shapes of the inputs, which are given as examples by name."""
        lengths = {
            (name, axis): length.node.expr
            for name, example in inputs.items()
            for axis, length in enumerate(example.shape)
            if isinstance(length, torch.SymInt)
        }
        own = {}
        for (name, axis), length in sorted(lengths.items(), key=lambda x: not x[1].is_Symbol):
            unknown = length.free_symbols - self._values.keys()
            if length.is_Symbol and unknown:
                self._values[length] = self._variable(length, f"{name}_size{axis}")
            elif unknown:  # `2*k + 1`, where no axis is `k` itself
                own[name, axis] = self._variable(length, f"{name}_size{axis}")
                (root,) = unknown
                step, offset = int(length.coeff(root)), self._translate(length.subs(root, 0))
                self._values[root] = (own[name, axis] - offset) // size(step)
        self._derived = [same(own[place], self._translate(lengths[place])) for place in own]
        return {
            name: [own.get((name, axis), self(length)) for axis, length in enumerate(x.shape)]
            for name, x in inputs.items()
        }

    def learn(self, number: Any, value: Scalar) -> None:
        """Take `value` for a number that torch left open, as it depends on the data."""
        if isinstance(number, SYMBOLIC):
            for symbol in number.node.expr.free_symbols - self._values.keys():
                self._values[symbol] = cast(value, "int64" if symbol.is_integer else "float64")

    def is_known(self, number: Any) -> bool:
        return not isinstance(number, SYMBOLIC) or number.node.expr.free_symbols <= set(
            self._values
        )

    def assumptions(self) -> Iterator[Scalar]:
        """What the export took for granted of the sizes, such as the branch that an `if` took."""
        yield from self._derived
        for guard in self._environment.guards if self._environment else ():
            frame = guard.sloc.framework_loc
            in_torch = Path(getattr(frame, "filename", frame)).is_relative_to(torch.__path__[0])
            condition = self._environment.replace(guard.expr)
            # torch's own inequalities choose layouts and kernels, which change a value only
            # through an update in place. `_aliasing` finds those cases.
            matters = not in_torch or isinstance(condition, sympy.Eq)
            if matters and condition.free_symbols <= self._values.keys():
                yield self._translate(condition)

    def _variable(self, length: Any, fallback: str) -> Scalar:
        sources = self._environment.var_to_sources.get(length, ())
        names = (self._environment.source_name_to_debug_name.get(s.name, "") for s in sources)
        taken = {variable.name for variable in self.variables}
        fallbacks = (fallback + "_" * extra for extra in itertools.count())
        name = next(
            n for n in itertools.chain(filter(str.isidentifier, names), fallbacks) if n not in taken
        )
        if (ends := self._ranges.get(length)) is None:
            return self.add(name)
        lowest = int(ends.lower) if ends.lower > _TRACED_MINIMUM else None
        return self.add(name, lowest, int(ends.upper) if ends.upper.is_Integer else None)

    def _translate(self, number: Any) -> Scalar:
        if number in self._values:
            return self._values[number]
        if number in (sympy.true, sympy.false):
            return cast(bool(number), "bool")
        if number.is_Number:
            return size(int(number)) if number.is_Integer else cast(float(number), "float64")
        if (function := _FUNCTIONS.get(type(number).__name__)) is None:
            raise Error(
                f"model: its sizes must follow from those of its inputs by plain arithmetic, got "
                f"{number}. Export it with static sizes"
            )
        operands = [self._translate(operand) for operand in number.args]
        if "float64" in map(dtype_of, operands):
            operands = list(map(_real, operands))
        return functools.reduce(function, operands) if len(operands) > 1 else function(*operands)
