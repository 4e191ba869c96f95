"""The one rule of the layers that import-linter can't see, since the extension has no source."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_layer_reaches_upwards_through_the_top_package():
    reaching = set()
    for path in [*ROOT.glob("dlhub/**/*.py"), *ROOT.glob("adapters/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "dlhub":
                reaching |= {
                    (path.name, name.name) for name in node.names if name.name != "_native"
                }
            elif isinstance(node, ast.Import) and any(name.name == "dlhub" for name in node.names):
                reaching.add((path.name, "dlhub"))
    assert reaching == {("__main__.py", "dlhub")}
