"""Lets JAX's CUDA plugin start on the stand-in, and hand it PTX. Import it before JAX computes."""

import ctypes as c
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # it misses much of NVML

from jax._src import hardware_utils, lib

from stand_in import gpu
from stand_in.build import PACKAGES

hardware_utils.has_visible_nvidia_gpu = lambda: True  # it looks for the driver's files in /dev
lib.cuda_path = str(Path(__file__).with_name("toolkit"))

# XLA starts cuDNN for any program, and cuDNN asks the driver for tables that only NVIDIA's has.
cudnn = c.CDLL(PACKAGES / "cudnn" / "lib" / "libcudnn.so.9")
for function in (cudnn.cudnnCreate, cudnn.cudnnDestroy):
    gpu.redirect(*(c.cast(each, c.c_void_p).value for each in (function, gpu.library.cuInit)))

FLAGS = [
    "--xla_gpu_force_compilation_parallelism=1",
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_enable_command_buffer=",
    "--xla_gpu_enable_triton_gemm=false",
]
os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *FLAGS])
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
