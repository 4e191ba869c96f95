"""What an environment installs. `make` uses `--no-deps`, so each has to name what dlhub needs."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def listed(file):
    found = set()
    for line in (ROOT / "requirements" / file).read_text().splitlines():
        if line.startswith("-r "):
            found |= listed(line.removeprefix("-r "))
        elif line and not line.startswith(("#", "-")):
            found |= names([line])
    return found


@pytest.mark.parametrize(
    "environment", ["demo", "notebook", "test", "libraries", "cuda12", "cuda13"]
)
def test_an_environment_lists_every_dependency(environment):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert names(project["dependencies"]) - listed(f"{environment}.txt") == set()


def test_the_wheel_has_every_package():
    tool = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    own = {path.parent.relative_to(ROOT).parts for path in ROOT.glob("dlhub/**/__init__.py")}
    own |= {("dlhub", *p.parent.relative_to(ROOT).parts) for p in ROOT.glob("adapters/**/*.py")}
    assert set(map(".".join, own)) == set(tool["setuptools"]["packages"])
