"""The manual is true: its examples run, print what it shows, and its tables hold."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import dlhub
from support import arrays
from support.processes import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """One that needs a GPU has a title after its language, and so is left out."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def table(page, heading):
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path):
    script = tmp_path / "page.py"  # TVMScript reads its own source
    script.write_text("\n".join(blocks(page, "python")))
    output = run_python(f"""
        import os, runpy
        os.chdir({str(tmp_path)!r})
        runpy.run_path("page.py", run_name="__main__")
    """)
    assert output == "".join(blocks(page, "text")).strip()


@pytest.mark.parametrize("name", dlhub.__all__)
def test_public_names_have_docstrings_whose_examples_run(name):
    thing = getattr(dlhub, name)
    assert thing.__doc__
    names = vars(importlib.import_module(thing.__module__))
    test = doctest.DocTestParser().get_doctest(thing.__doc__, dict(names), name, None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def outcome(array, target):
    try:
        result = dlhub.convert(array, target)
    except dlhub.ExchangeError:
        return "refuse"
    return "share" if arrays.address(result) == arrays.address(array) else "copy"


def read_only():
    array = arrays.aligned(8)
    array.flags.writeable = False
    return array


# A row of the table: a layout and a dtype, or a way to make it in NumPy.
KINDS = {
    "row-major, on 64 bytes": ("contiguous", "float32"),
    "row-major, off 64 bytes": ("offset", "float32"),
    "transposed": ("transposed", "float32"),
    "stepped": ("stepped", "float32"),
    "broadcast": ("broadcast", "float32"),
    "reversed": ("reversed", "float32"),
    "bfloat16": ("contiguous", "bfloat16"),
    "float8_e3m4": ("contiguous", "float8_e3m4"),
    "float64": ("contiguous", "float64"),
    "read-only": read_only,
    "big-endian": lambda: arrays.aligned(8, ">f4"),
    "strings": lambda: np.array(["text"]),
}


def test_the_table_of_what_is_shared():
    rows = table("converting.md", "What is shared")
    assert {row["From"].lower() for row in rows} == set(arrays.FRAMEWORKS)
    for row in rows:
        source = row["From"].lower()
        for kind in row["The array is"].split("; "):
            how = KINDS[kind]
            for target in ("NumPy", "torch", "JAX", "TVM"):
                array = how() if callable(how) else arrays.make(source, *how)[0]
                assert outcome(array, target.lower()) == row[f"To {target}"], (source, kind, target)
