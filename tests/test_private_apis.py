"""Doing without the frameworks' private interfaces, and living beside old frameworks."""

import pytest

from dlhub.adapters._private_apis import SWITCH, are_allowed
from support.processes import run_python

# Arrays cross every way, and a kernel runs between two of Dynamo's graphs.
WORK = """
    import numpy as np, torch, tvm_ffi, dlhub
    from dlhub.__main__ import checks

    frozen = dlhub.convert(np.float32([1, 2]), "numpy", align=64)
    frozen.flags.writeable = False
    for there in ("torch", "jax", "tvm"):
        back = dlhub.convert(dlhub.convert(frozen, there, readonly=True), "numpy")
        assert back.tolist() == [1, 2] and not back.flags.writeable, there
    kernel = dlhub.kernel(tvm_ffi.convert(lambda x: x))
    graphs = []
    compiled = torch.compile(
        lambda x: kernel((x + 1)[::2]) * 2,
        backend=lambda graph, inputs: graphs.append(graph) or graph,
    )
    assert compiled(torch.arange(4.0)).tolist() == [2, 6]
    assert len(graphs) == 2, graphs
    for title, check in checks():
        if title in ("numpy", "torch", "jax"):
            print(check().rpartition(". ")[2])
"""


def test_the_switch_turns_them_off():
    off = f"No native route: {SWITCH} is set"
    assert run_python(WORK, **{SWITCH: "1"}).splitlines() == ["Native route", off, off]


@pytest.mark.parametrize(
    ("value", "allowed"), [("", True), ("0", True), ("False", True), ("1", False), ("yes", False)]
)
def test_its_spellings(monkeypatch, value, allowed):
    monkeypatch.setenv(SWITCH, value)
    assert are_allowed() == allowed


def test_interfaces_that_have_changed_are_left_alone():
    changes = """
    import jaxlib._jax, torch._dynamo
    # Dynamo itself needs this one, so it changes only for dlhub.
    def strategy(code, how, original=torch._dynamo.eval_frame.set_code_exec_strategy):
        assert not code.co_qualname.startswith("Kernel.")
        original(code, how)
    torch._dynamo.eval_frame.set_code_exec_strategy = strategy
    del torch._C._dispatch_key_parse
    del jaxlib._jax.buffer_to_dlpack_managed_tensor
    """
    _, torch, jax = run_python(changes + WORK, **{SWITCH: ""}).splitlines()
    for line, name in [(torch, "_dispatch_key_parse"), (jax, "buffer_to_dlpack_managed_tensor")]:
        assert line.startswith("No native route: its private interfaces have changed")
        assert name in line


def test_an_old_framework_is_refused_and_harms_no_other():
    output = run_python("""
        import jax, numpy as np, torch, dlhub
        from dlhub._arrays.registry import frameworks_offering
        torch.__version__, jax.__version__ = "2.8.0+cu128", "0.7.2"
        assert dlhub.convert(dlhub.convert(np.arange(2), "tvm"), "numpy").tolist() == [0, 1]
        assert not list(frameworks_offering("copies"))
        for x, to in [(torch.ones(1), "numpy"), (np.ones(1), "torch"), (np.ones(1), "jax")]:
            try:
                dlhub.convert(x, to)
            except dlhub.Error as error:
                print(error)
    """)
    refusal = "dlhub needs {0} {1} or newer, got {2}. Upgrade it, as installing dlhub[{0}] does"
    torch, jax = (
        refusal.format("torch", "2.11", "2.8.0+cu128"),
        refusal.format("jax", "0.8", "0.7.2"),
    )
    assert output.splitlines() == [torch, torch, jax]
