"""What to compile for: the spellings of `target=`, and the TVM target that each one becomes."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
from tvm.target import codegen

from dlhub._base.environment import is_linux
from dlhub._base.errors import ArgumentError, Error, suggestion, type_name
from dlhub._base.ffi import ffi
from dlhub._base.interrupts import keeping_interrupts
from dlhub._base.locks import compiler_lock
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._libraries import cpu

_SPELLINGS = "Use 'cpu', 'native', 'cuda', 'cuda:sm_90', a TVM target or its dict"
_NAMED: dict[str, dict[str, Any]] = {
    "cpu": {},
    "llvm": {"kind": "llvm"},
    "native": {"kind": "llvm", "mcpu": "native"},
}
_GPU = re.compile(r"(?:cuda|gpu)(?::\d+)?|(?:cuda[: ])?(?P<arch>sm_\d{2,3}[af]?)")
# TVM's own kernels need these, and it only fills them in from a GPU. Every one has them.
_GPU_LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
_MAX_DETAIL = 600
_NARROW = "prefer-256-bit"
# A target with this key also gets code for newer CPUs, in the order that standalone.c counts them.
_PORTABLE = "portable"
_NEWER_CPUS = {"x86_64": ("x86-64-v3", "x86-64-v4")}


@dataclass(frozen=True)
class CompileTarget:
    """What to compile for: a device type, and whatever else the user has fixed."""

    device: str
    options: Mapping[str, Any] = field(default_factory=dict)
    # Plain data that parses to the same again. A kernel's fingerprint holds the rest, as its repr.
    spelling: object = field(default=None, repr=False, compare=False)

    @property
    def architecture(self) -> str | None:
        return self.options.get("arch")

    def for_this_cpu(self) -> TvmTarget:
        target = _llvm(self.options or _NAMED["native"])
        if not cpu.is_this_architecture(_triple(target)):
            raise Error(f"code for {_triple(target)} can't run on this CPU. Leave target= out")
        if lacking := _missing(target):
            raise Error(
                f"the target needs {', '.join(lacking)}, which this CPU lacks. Leave target= out"
            )
        return target

    def for_any_cpu(self) -> TvmTarget:
        target = _llvm(self.options or {"kind": "llvm", "keys": ["cpu", _PORTABLE]})
        if not cpu.is_this_architecture(_triple(target)):
            raise Error(
                f"a library is linked for this machine's architecture, got a target for "
                f"{_triple(target)}. Save it on a machine of that architecture"
            )
        return target

    def for_gpu(self, architecture: str) -> TvmTarget:
        options = {"kind": "cuda", "arch": architecture, **_GPU_LIMITS, **self.options}
        options.pop("host", None)
        return tvm.target.Target(options, host="llvm")


def parse_target(target: object) -> CompileTarget:
    """Check the user's `target=`: a name, a TVM target or its dict."""
    spelling = dict(target) if isinstance(target, Mapping) else str(target)
    return replace(_parsed(target), spelling=spelling)


def _parsed(target: object) -> CompileTarget:
    if isinstance(target, str):
        name = target.strip().lower()
        if name in _NAMED:
            return CompileTarget("cpu", _NAMED[name])
        if gpu := _GPU.fullmatch(name):
            return CompileTarget("cuda", {"arch": gpu["arch"]} if gpu["arch"] else {})
    elif isinstance(target, Mapping):
        if dict(target) == {"kind": "cuda"}:
            return CompileTarget("cuda")
    elif not isinstance(target, tvm.target.Target):
        raise ArgumentError(f"target must name a target, got {type_name(target)}. {_SPELLINGS}")
    try:
        parsed = tvm.target.Target(dict(target) if isinstance(target, Mapping) else target)
    except (ValueError, TypeError, RuntimeError) as error:
        hint = suggestion(target, [*_NAMED, "cuda"]) if isinstance(target, str) else f" {error}."
        raise ArgumentError(f"unknown target {target!r}.{hint} {_SPELLINGS}") from error
    options = dict(parsed.export())
    if parsed.kind.name == "cuda":
        if isinstance(target, Mapping) and not {"arch", "tag"} & target.keys():
            del options["arch"]  # TVM's guess; the arguments' GPU decides
        return CompileTarget("cuda", options)
    if parsed.kind.name != "llvm":
        raise ArgumentError(f"target must be a CPU or CUDA, got {parsed.kind.name}. {_SPELLINGS}")
    mcpu = options.get("mcpu", "native")
    if mcpu != "native" and not codegen.llvm_is_valid_cpu(mcpu, _triple(parsed)):
        raise ArgumentError(
            f"unknown mcpu {mcpu!r} in the target. Use a name of LLVM's, or 'native'"
        )
    return CompileTarget("cpu", options)


def parse_targets(targets: object) -> list[CompileTarget]:
    """None, one target, or a list with at most one for each device type."""
    listed = targets if isinstance(targets, list | tuple) else [] if targets is None else [targets]
    parsed = [parse_target(target) for target in listed]
    if len({target.device for target in parsed}) < len(parsed):
        raise ArgumentError(
            "target may list one CPU target and one CUDA target, got two of a kind. "
            "Keep the older: newer hardware runs its code too"
        )
    return parsed


def cpu_levels(target: TvmTarget) -> list[TvmTarget]:
    """`target`, and then each newer CPU that it asks for a version of the code for."""
    if _PORTABLE not in target.keys:
        return [target]
    newer = _NEWER_CPUS.get(_triple(target).partition("-")[0], ())
    return [target, *(_llvm({"kind": "llvm", "mcpu": name}) for name in newer)]


def cpu_extensions(target: TvmTarget) -> tuple[str, ...]:
    """What a CPU must have to run code for a TVM target."""
    return cpu.extensions(codegen.llvm_get_cpu_features(target))


@contextlib.contextmanager
def compiling(name: str, target: TvmTarget) -> Iterator[None]:
    """Use the compiler, one thread at a time, and turn its failures into dlhub's errors."""
    ffi()
    # LLVM and nvcc find common subexpressions too. TVM's pass makes bindings that its code
    # generator fails on, and may move a division ahead of the check of its divisor.
    outer = tvm.transform.PassContext.current()
    config = {**outer.config, "tirx.disable_cse_tir": True}
    try:
        context = tvm.transform.PassContext(outer.opt_level, config=config)
        with keeping_interrupts(), compiler_lock, target, context, refusing_deep_nests(name):
            yield
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{name}: TVM can't compile it for {target.kind.name}: {detail(error)}\n"
            "Change what TVM objects to; its whole report is this error's cause"
        ) from error


@contextlib.contextmanager
def refusing_deep_nests(name: str) -> Iterator[None]:
    """Say so when a program's expressions are too deep for Python's stack."""
    try:
        yield
    except RuntimeError as error:  # a RecursionError loses its class on its way through TVM
        if "maximum recursion depth" not in str(error):
            raise
        raise Error(
            f"{name}: its expressions are nested too deeply to be checked. Compute it in several "
            "stages, or raise sys.setrecursionlimit"
        ) from None


def detail(error: Exception) -> str:
    """The end of a report of TVM's, which may start with the whole program."""
    text = str(error).strip() or type(error).__name__
    return text if len(text) <= _MAX_DETAIL else f"...{text[-_MAX_DETAIL:]}"


def _llvm(options: Mapping[str, Any]) -> TvmTarget:
    if options.get("mcpu") == "native":
        options = _for_this_cpu(options)
    target, attributes = tvm.target.Target(dict(options)), list(options.get("mattr", ()))
    # LLVM tunes for Intel's AVX-512 by splitting each vector in two, which halves a matmul's speed.
    is_split = {"avx512f", _NARROW} <= set(map(str, codegen.llvm_get_cpu_features(target)))
    if is_split and f"+{_NARROW}" not in attributes:
        return tvm.target.Target({**options, "mattr": [*attributes, f"-{_NARROW}"]})
    return target


def _for_this_cpu(options: Mapping[str, Any]) -> dict[str, Any]:
    # TVM takes "native" for a generic CPU, and a virtual machine may hide some of its features.
    named = {**options, "mcpu": codegen.llvm_get_system_cpu()}
    hidden = _missing(tvm.target.Target(named))
    attributes = [*options.get("mattr", ()), *(f"-{name}" for name in hidden)]
    return named | ({"mattr": attributes} if attributes else {})


def _missing(target: TvmTarget) -> list[str]:
    """The target's extensions that this CPU lacks. Off Linux, it has those of its model."""
    if is_linux():
        return cpu.missing(codegen.llvm_get_cpu_features(target))
    model = tvm.target.Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
    return sorted(set(cpu_extensions(target)) - set(cpu_extensions(model)))


def _triple(target: TvmTarget) -> str:
    return str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple())
