"""Install dlhub outside the checkout, from a wheel and from its git URL, and use it there."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PINS = ROOT / "requirements" / "pins.txt"

BASE_INSTALL = """
import importlib.util, numpy as np, dlhub
assert not any(map(importlib.util.find_spec, ["adapters", "torch", "jax", "tvm"]))
assert dlhub.convert(dlhub.convert(np.arange(3)[::-1], "tvm"), "numpy").tolist() == [2, 1, 0]
assert dlhub.load("kernels.so").double(np.float32([1, 2])).tolist() == [2, 4]
for extra in ("torch", "jax", "cupy"):
    try:
        dlhub.convert(np.ones(1), extra)
    except dlhub.Error as error:
        assert f"dlhub[{extra}]" in str(error), error
    else:
        raise AssertionError(extra)
"""
SAVE_A_KERNEL = """
import dlhub
from tvm import te
x = te.placeholder((te.var("n", "int64"),))
double = te.create_prim_func([x, te.compute(x.shape, lambda i: 2 * x[i])])
dlhub.save("kernels.so", {"double": dlhub.kernel(double)})
"""
SERIALISE_IR = """
import copy
from tvm import te
x = te.placeholder((4,))
copy.deepcopy(te.create_prim_func([x, te.compute(x.shape, lambda i: x[i])]))
"""


def main(wheel: Path) -> None:
    check_contents(wheel)
    readme = (ROOT / "README.md").read_text()
    example = "\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python = folder / "venv" / "bin" / "python"
        # tvm-ffi is left to the resolver, since dlhub's own bounds must lead to one that works.
        pins = re.sub(r"^apache-tvm-ffi==.*", "", PINS.read_text(), flags=re.MULTILINE)
        (folder / "pins.txt").write_text(pins)

        def run(*command: str | Path, has_compiler: bool = False) -> None:
            path = os.environ["PATH"] if has_compiler else str(python.parent)
            subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, check=True)

        def install(*arguments: str | Path, has_compiler: bool = False) -> None:
            pip = python, "-m", "pip", "install", "--quiet", "--constraint", "pins.txt"
            run(*pip, *arguments, has_compiler=has_compiler)

        run(sys.executable, "-c", SAVE_A_KERNEL, has_compiler=True)
        run(sys.executable, "-m", "venv", "venv")
        for ffi in ("apache-tvm-ffi==0.1.11", "apache-tvm-ffi>=0.1.16"):
            install(wheel, ffi)
            run(python, "-c", BASE_INSTALL)

        (folder / "example.py").write_text(example)
        install(f"{wheel}[tvm,torch,jax]")
        run(python, "-c", SERIALISE_IR)
        run(python, "example.py")
        install("--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}", has_compiler=True)
        run(python, "example.py")
    print("The wheel, with no compiler, and the git URL both install and run the README's example.")


def check_contents(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    sources = {
        str("dlhub" / path.relative_to(ROOT)).replace("dlhub/dlhub/", "dlhub/")
        for package in ("dlhub", "adapters")
        for path in (ROOT / package).rglob("*.py")
    }
    missing = (sources | {"dlhub/py.typed", "dlhub/_native.pyi"}) - names
    strays = {name for name in names if not re.match(r"dlhub(/|-.*\.dist-info/)", name)}
    if missing or strays:
        sys.exit(f"the wheel lacks {sorted(missing)} and should not have {sorted(strays)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
