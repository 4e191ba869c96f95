"""docs/api.md says what the docstrings say."""

import ast
import inspect
import re
import runpy
from pathlib import Path

import dlhub

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "api_reference.py"))


def test_the_page_is_current():
    assert SCRIPT["PAGE"].read_text() == SCRIPT["reference"](), "run `make api`"


def test_every_public_name_and_member_is_on_it():
    page = SCRIPT["reference"]()
    assert sorted(re.findall(r"^## (?:class )?(\w+)$", page, re.MULTILINE)) == sorted(dlhub.__all__)
    for name in dlhub.__all__:
        thing = getattr(dlhub, name)
        if isinstance(thing, type) and not issubclass(thing, BaseException):
            for member in [*dir(thing), *getattr(thing, "__annotations__", ())]:
                assert member.startswith("_") or re.search(rf"### `{name}\.{member}\b", page)


def test_type_checkers_know_every_option_of_convert():
    stub = ast.parse(Path(dlhub.__file__).with_name("_typed.pyi").read_text())
    options = next(node for node in stub.body if getattr(node, "name", "") == "_Options")
    typed = ["x", "to", *(field.target.id for field in options.body), "out"]
    assert typed == list(inspect.signature(dlhub.convert).parameters)
