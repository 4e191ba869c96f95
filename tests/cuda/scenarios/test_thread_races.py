"""The stand-in fails a kernel whose threads race, and passes the same kernel once it is mended."""

import re

import numpy as np
import pytest
from stand_in import gpu
from stand_in.source import Module, zeros

import dlhub
from support import kernels

# Blocks, threads and a body. `{racy|mended}` is where the twins differ.
TWINS = {
    "read_after_write": (1, 64, "tile[t] = x[t]; {|__syncthreads();} y[t] = tile[63 - t];"),
    "write_after_read": (
        1,
        64,
        """tile[t] = x[t]; __syncthreads(); y[t] = tile[63 - t]; {|__syncthreads();}
        tile[t] = x[t + 64]; __syncthreads(); y[t + 64] = tile[63 - t];""",
    ),
    # In the interpreter's order, this one's values are right.
    "first_thread_fills": (1, 64, "if (!t) tile[0] = x[0]; {|__syncthreads();} y[t] = tile[0];"),
    "lockstep": (
        1,
        32,
        """volatile int* v = tile; v[t] = x[t]; __syncwarp();
        for (int by = 16; by; by /= 2) { if (t < by) v[t] += v[t + by]; {|__syncwarp();} }
        if (!t) y[0] = v[0];""",
    ),
    "shuffle_as_barrier": (
        1,
        32,
        """volatile int* v = tile; v[t] = x[t];
        y[t] = __shfl_xor_sync(~0u, t, 1); {|__syncwarp();} y[t] += v[t ^ 1];""",
    ),
    "other_warp": (1, 64, "tile[t] = x[t]; __sync{warp|threads}(); y[t] = tile[t ^ 32];"),
    "outside_the_mask": (
        1,
        32,
        "tile[t] = x[t]; __syncwarp(t < 16 ? 0xffff : 0xffff0000); y[t] = tile[t ^ {16|8}];",
    ),
    "syncwarp_in_each_branch": (
        1,
        32,
        """volatile int* v = tile;
        if (t & 1) { v[t] = 1; {|asm volatile("bar.warp.sync -1; // odd");} y[t] = v[t - 1]; }
        else { v[t] = x[t]; {|asm volatile("bar.warp.sync -1; // even");} x[t] = v[t + 1]; }""",
    ),
    "last_reader_writes": (1, 64, "y[t] = x[0]; {|__syncthreads();} if (t == 63) x[0] = 1;"),
    "reader_in_an_earlier_block": (
        2,
        64,
        "y[i] = x[{0|b}]; __syncthreads(); if (b == 1 && !t) x[{0|b}] = 1;",
    ),
    "barrier_between_blocks": (2, 32, "x[i] = t; __syncthreads(); y[i] = x[i ^ {32|1}];"),
    "lost_update": (2, 32, "{y[0] += t|atomicAdd(y, t)};"),
    "volatile_update": (2, 1, "{*(volatile int*)y += 1|atomicAdd(y, 1)};"),
    "atomic_of_a_block": (2, 32, "atomicAdd{_block|}(y, t);"),
    "cleared_beside_atomics": (
        1,
        64,
        "if (!t) tile[0] = 0; {|__syncthreads();} y[t] = atomicAdd(tile, 1);",
    ),
    "cleared_by_one_block": (
        2,
        32,
        "if (!i) y[{0|1}] = 0; __syncthreads(); atomicAdd(y, 1);",
    ),
    "read_beside_atomics": (1, 64, "atomicAdd(x, 1); {|__syncthreads();} if (t == 63) y[0] = *x;"),
    "equal_values": (1, 32, "{|if (!t)} y[0] = 7;"),
    "neighbouring_bytes": (1, 32, "((char*)y)[t {/ 2|}] = t;"),
    "wide_store_over_a_byte": (
        1,
        2,
        "if (t) ((char*)y)[{15|16}] = 1; else *(int4*)y = *(int4*)x;",
    ),
    **{
        f"last_block_with_no_{missing}": (
            4,
            32,
            f"""x[i + 1] = t; __syncthreads();
            if (!t) {{ {release} tile[0] = atomicAdd(x, 1) == 3; {acquire} }}
            __syncthreads();
            if (tile[0]) y[t] = x[t + 1] + x[t + 33] + x[t + 65];""",
        )
        for missing, release, acquire in [
            ("release", "{|__threadfence();}", "__threadfence();"),
            ("acquire", "__threadfence();", "{|__threadfence();}"),
            ("fence_of_the_grid", "__threadfence{_block|}();", "__threadfence();"),
        ]
    },
    "written_after_the_release": (
        2,
        1,
        """if (!b) { {|x[1] = 5;} __threadfence(); {x[1] = 5;|} atomicExch(x, 1); }
        else { while (!atomicAdd(x, 0)); __threadfence(); y[0] = x[1]; }""",
    ),
}
CHOICE = re.compile(r"\{([^{}|]*)\|([^{}|]*)\}")


@pytest.fixture(scope="module")
def twins():
    def kernel(name, body):
        return f"""extern "C" __global__ void {name}(int* x, int* y) {{
          __shared__ int tile[64];
          const int t = threadIdx.x, b = blockIdx.x, i = b * blockDim.x + t;
          {body}
        }}\n"""

    return Module(
        "".join(
            kernel(f"racy_{name}", CHOICE.sub(r"\1", body))
            + kernel(f"mended_{name}", CHOICE.sub(r"\2", body))
            for name, (_, _, body) in TWINS.items()
        )
    )


def violations_of(module, twin, name):
    blocks, threads, _ = TWINS[name]
    module.launch(f"{twin}_{name}", blocks, threads, zeros(1024), zeros(1024))
    return gpu.take_violations()


@pytest.mark.parametrize("name", TWINS)
def test_a_race_fails_and_its_mended_twin_passes(twins, name):
    (violation,) = violations_of(twins, "racy", name)
    assert violation.startswith(f"the kernel racy_{name} failed: a race at ")
    assert violations_of(twins, "mended", name) == []


def test_a_report_names_the_place_and_both_threads(twins):
    (violation,) = violations_of(twins, "racy", "barrier_between_blocks")
    assert violation.endswith(
        "a race at byte 128 of parameter 0, between thread 0 of block 0 (ld.global.u32)"
        " and thread 0 of block 1 (st.global.u32)"
    )


def test_each_thread_has_its_own_local_buffer_wherever_that_is_allocated():
    function = kernels.script("""
@T.prim_func(s_tir=True)
def twice(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    kept = T.alloc_local((1,), "float32")
    with T.launch_thread("threadIdx.x", 8) as t:
        kept[0] = x[t]
        y[t] = kept[0] + 1.0
    for i in T.thread_binding(8, "blockIdx.x"):
        kept[0] = y[i]
        y[i] = kept[0] * 2.0
""")
    x = dlhub.convert(np.arange(8, dtype=np.float32), "tvm", device="cuda")
    assert dlhub.kernel(function, outputs=[1])(x, to="numpy").tolist() == [*range(2, 18, 2)]
    assert gpu.take_violations() == []
