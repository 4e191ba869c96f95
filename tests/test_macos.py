"""What dlhub does where it is told that the system is macOS. This is no run on macOS."""

import pickle
import platform

import numpy as np
import pytest

import dlhub
from dlhub._libraries import cpu
from support import kernels
from support.processes import run_python


def test_converting_and_compiling_use_nothing_of_linux():
    output = run_python("""
        import platform, sys
        import numpy as np, torch, tvm, dlhub
        from tvm import relax, te

        def watch(event, arguments):
            is_linux_file = event == "open" and str(arguments[0]).startswith(("/proc", "/sys"))
            is_named_so = event == "ctypes.dlopen" and arguments[0] not in (None, torch._C.__file__)
            if is_linux_file or is_named_so or event == "subprocess.Popen":
                print(event, arguments[0])

        x = te.placeholder((te.var("n", "int64"),))
        function = te.create_prim_func([x, te.compute(x.shape, lambda i: te.exp(x[i]))])
        builder, v = relax.BlockBuilder(), relax.Var("v", relax.TensorType((2,), "float32"))
        with builder.function("main", [v]):
            builder.emit_func_output(builder.emit(relax.op.add(v, v)))

        platform.system = lambda: "Darwin"
        sys.addaudithook(watch)
        zeros = dlhub.convert(np.zeros(4, np.float32)[::-2], "torch")
        ones = dlhub.kernel(function)(zeros)
        print(ones.tolist(), dlhub.model(builder.get())(ones).tolist())
    """)
    assert output == "[1.0, 1.0] [2.0, 2.0]"


def test_libraries_and_pickles_are_refused_by_name(monkeypatch, tmp_path):
    add = dlhub.kernel(kernels.add())
    (tmp_path / "other.dylib").write_bytes(bytes.fromhex("cffaedfe0c000001"))
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    for refused in [
        lambda: dlhub.save(tmp_path / "kernels.so", {"add": add}),
        lambda: pickle.dumps(add),
        lambda: dlhub.load(tmp_path / "other.dylib"),
    ]:
        with pytest.raises(dlhub.Error, match="needs Linux, and this is Darwin"):
            refused()
    assert [file.name for file in tmp_path.iterdir()] == ["other.dylib"]


def test_a_target_beyond_the_cpus_model_is_refused(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    beyond = {"x86_64": ["+xop"], "aarch64": ["+sme"]}[platform.machine()]
    add = dlhub.kernel(kernels.add(), target={"kind": "llvm", "mattr": beyond})
    with pytest.raises(dlhub.Error, match="which this CPU lacks"):
        add(np.ones(1, np.float32), np.ones(1, np.float32))


def test_both_names_of_arm_are_one_architecture(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert cpu.is_this_architecture("arm64-apple-darwin24.0.0")
    assert cpu.is_this_architecture("aarch64-apple-darwin")
    assert not cpu.is_this_architecture("x86_64-apple-darwin")
