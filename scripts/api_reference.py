"""Writes docs/api.md from the docstrings of dlhub's public names. `make api` runs it."""

import ast
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, GetSetDescriptorType

import dlhub

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_INTRODUCTION = """# API reference

Every public name, from its docstring. `make api` writes this page."""


def reference() -> str:
    names = sorted(dlhub.__all__, key=lambda name: (name[0].isupper(), name))
    contents = " · ".join(f"[{name}](#{_anchor(name)})" for name in names)
    sections = [part for name in names for part in _section(name, getattr(dlhub, name))]
    return "\n\n".join([_INTRODUCTION, contents, *sections]) + "\n"


def _heading(name: str) -> str:
    """Anchors ignore case, and `kernel` has a `Kernel`."""
    return f"class {name}" if inspect.isclass(getattr(dlhub, name)) else name


def _anchor(name: str) -> str:
    return _heading(name).lower().replace(" ", "-")


def _section(name: str, thing: object) -> Iterator[str]:
    yield f"## {_heading(name)}"
    if not inspect.isclass(thing):
        yield f"`dlhub.{name}{_parameters(thing)}`"
    yield from _paragraphs(inspect.getdoc(thing))
    if inspect.isclass(thing) and issubclass(thing, BaseException):
        yield f"It derives from {' and '.join(f'`{base.__name__}`' for base in thing.__bases__)}."
    elif inspect.isclass(thing):
        for label, text in _members(thing):
            yield f"### `{name}.{label}`"
            yield from _paragraphs(text)


def _parameters(function: object) -> str:
    """Without annotations, which are mostly aliases of `Any`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def _members(cls: type) -> Iterator[tuple[str, str]]:
    yield from _attributes(cls)
    inherited_first = [item for base in reversed(cls.__mro__[:-1]) for item in vars(base).items()]
    for name, member in dict(inherited_first).items():
        if name.startswith("_") and name not in ("__call__", "__dlpack__"):
            continue
        if isinstance(member, property | GetSetDescriptorType):
            yield name, _documented(cls, name, inspect.getdoc(member))
        elif isinstance(member, FunctionType | staticmethod | classmethod):
            method = getattr(cls, name)
            yield name + _parameters(method), _documented(cls, name, inspect.getdoc(method))


def _attributes(cls: type) -> Iterator[tuple[str, str]]:
    """Python drops the string after an attribute, so it is read from the source."""
    # A public class gives "dlhub" as its module, but its methods know their file.
    functions = [each for each in vars(cls).values() if isinstance(each, FunctionType)]
    files = {Path(function.__code__.co_filename) for function in functions}
    for file in sorted(filter(Path.is_file, files)):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
                yield from _annotated(cls, node)


def _annotated(cls: type, node: ast.ClassDef) -> Iterator[tuple[str, str]]:
    for field, after in itertools.pairwise([*node.body, None]):
        if isinstance(field, ast.AnnAssign) and (name := ast.unparse(field.target))[0] != "_":
            text = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else None
            default = f" = {ast.unparse(field.value)}" if field.value else ""
            yield name + default, inspect.cleandoc(_documented(cls, name, text))


def _documented(cls: type, name: str, text: str | None) -> str:
    if not text:
        raise ValueError(f"{cls.__name__}.{name} is public, and has no docstring")
    return text


def _paragraphs(docstring: str) -> Iterator[str]:
    for paragraph in docstring.split("\n\n"):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith("Args:"):
            entries = re.split(r"\n    (?=\S)", paragraph)[1:]
            rows = (" ".join(each.split()).replace("|", r"\|").split(": ", 1) for each in entries)
            lines = [f"| `{name}` | {meaning} |" for name, meaning in rows]
            yield "\n".join(["| Argument | Meaning |", "|---|---|", *lines])
        else:
            yield paragraph


if __name__ == "__main__":
    PAGE.write_text(reference())
