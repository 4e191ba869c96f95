"""`Model`: one kernel over flat arrays, called with the original's nesting."""

from collections.abc import Mapping
from typing import Any

from dlhub._base import html
from dlhub._base.errors import ArgumentError, suggestion
from dlhub._exchange.report import Plan
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._kernels.models.structure import Node, decode
from dlhub._signatures.signature import Access


class Model:
    """A compiled model, made by `dlhub.model` or `dlhub.load`. It is safe on many threads."""

    __module__ = "dlhub"

    def __init__(self, kernel: Kernel, inputs: Mapping[str, Node], outputs: Node) -> None:
        self._kernel, self._inputs, self._outputs = kernel, dict(inputs), outputs
        parameters = tuple(kernel.signature or ())
        self._parameters = tuple(each for each in parameters if each.access is not Access.OUT)
        self._results = core_of(kernel).program.results or parameters[len(self._parameters) :]
        self._name = self.__name__ = core_of(kernel).program.name

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """`model(*args, to=None, copy=None, stream=None)` runs it. Inputs also go by name."""
        flat, options = self._flatten(args, named)
        results = self._kernel(*flat, **options)
        return self._outputs.build(results if isinstance(results, tuple) else (results,))

    def explain(self, /, *args: Any, **named: Any) -> Plan:
        """What the same call would share and copy. The model is compiled but not run."""
        flat, options = self._flatten(args, named)
        steps, count = self._kernel.explain(*flat, **options).steps, len(flat)
        return Plan((*steps[:count], *(result for result in steps[count:] if result.copies)))

    def _flatten(
        self, args: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        names, options = list(self._inputs), {}
        if len(args) > len(names):
            raise self._wrong(f"takes {len(names)} arguments, got {len(args)}.")
        given = dict(zip(names, args, strict=False))
        for name, value in named.items():
            if name in self._inputs and name not in given:
                given[name] = value
            elif name in ("to", "copy", "stream"):
                options[name] = value
            elif name in given:
                raise self._wrong(f"{name} was given twice.")
            else:
                raise self._wrong(f"has no input {name!r}.{suggestion(name, names)}")
        flat = [None] * len(self._parameters)
        for name, node in self._inputs.items():
            if name not in given:
                raise self._wrong(f"{name} is missing.")
            node.collect(f"{self._name}: {name}", given[name], flat)
        return flat, options

    def _wrong(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self._name}: {problem} Call it as {self._name}{self._call_text}")

    @property
    def _input_texts(self) -> list[tuple[str, str]]:
        types = [parameter.type_text for parameter in self._parameters]
        return [(name, node.text(types)) for name, node in self._inputs.items()]

    @property
    def _result_text(self) -> str:
        return self._outputs.text([result.type_text for result in self._results])

    @property
    def _call_text(self) -> str:
        return f"({', '.join(map(': '.join, self._input_texts))}) -> {self._result_text}"

    @property
    def _structure(self) -> dict[str, Any]:
        inputs = {name: node.encode() for name, node in self._inputs.items()}
        return {"inputs": inputs, "outputs": self._outputs.encode()}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self  # as for a function

    def __repr__(self) -> str:
        return f"<dlhub.Model {self._name}{self._call_text}>"

    def _repr_html_(self) -> str:
        return html.listing("Model", self._name, [*self._input_texts, ("→", self._result_text)])


def model_parts(model: Model) -> tuple[Kernel, dict[str, Any]]:
    """The kernel and the plain data from which `restore_model` makes the model again."""
    return model._kernel, model._structure


def restore_model(kernel: Kernel, structure: Mapping[str, Any]) -> Model:
    inputs = {name: decode(record) for name, record in structure["inputs"].items()}
    return Model(kernel, inputs, decode(structure["outputs"]))
