"""The manual is true: its examples run, print what it shows, and its tables hold."""

import doctest
import importlib
import re
from pathlib import Path

import nbformat
import numpy as np
import pytest

import dlhub
from support import arrays
from support.processes import run_python

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    """One that can't run here, as without a GPU, has a title after its language and is left out."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def table(page, heading):
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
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


def prose(page):
    """A page without its code, where a comment would look like a heading."""
    if page.suffix == ".ipynb":
        cells = nbformat.read(page, 4).cells
        return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page, text):
    """The file and the anchor of each link in `text`, which is from `page`."""
    found = re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", text)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def check_link(target, anchor):
    assert target.exists(), target
    if anchor:
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
        assert anchor in anchors, target


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in links(page, prose(page)):
        check_link(target, anchor)


def test_the_pages_that_the_source_names_exist():
    named = {
        found
        for folder in ("dlhub", "adapters", "benchmarks", "examples", "scripts")
        for path in (ROOT / folder).rglob("*.py")
        for found in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", path.read_text())
    }
    assert named
    for path, anchor in named:
        check_link(ROOT / path, anchor)


def test_the_index_and_the_readme_list_every_page_in_one_order():
    index, readme = ROOT / "docs" / "README.md", ROOT / "README.md"
    listed = [target for target, _ in links(index, prose(index))]
    assert set(listed) >= set(PAGES) - {index, readme}
    in_readme = links(readme, prose(readme).split("## Manual\n")[1])
    assert [target for target, _ in in_readme] == [index, *listed]


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^make test\S*", blocks(ROOT / "README.md", "sh")[0], re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()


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
    rows = table("arrays.md", "What is shared")
    assert {row["From"].lower() for row in rows} == set(arrays.FRAMEWORKS)
    for row in rows:
        source = row["From"].lower()
        for kind in row["The array is"].split("; "):
            how = KINDS[kind]
            for target in ("NumPy", "torch", "JAX", "TVM"):
                array = how() if callable(how) else arrays.make(source, *how)[0]
                assert outcome(array, target.lower()) == row[f"To {target}"], (source, kind, target)
