"""A kernel's name in a graph. It goes by content, so it means the same in every process."""

import hashlib
import itertools
import weakref
from typing import Any, TypeAlias

from dlhub._base.locks import RenewedLock
from dlhub._kernels.core import GradientRule, KernelCore
from dlhub._kernels.fingerprints import fingerprint

Reference: TypeAlias = list[Any]
"""As JSON: a kernel's name, its label, and its `origin`."""

_DIGITS = 24
_labelled: weakref.WeakValueDictionary[str, KernelCore] = weakref.WeakValueDictionary()
_labelling = RenewedLock()


def reference_to(core: KernelCore) -> Reference:
    return [core.name, label_of(core), core.origin]


def label_of(core: KernelCore) -> str:
    """`code.rule.n`. The number parts kernels that are alive at once and differ in another way."""
    if core.label is None:
        stem = f"{code_label(core)}.{rule_label(core.rule)}"
        with _labelling:
            for label in (f"{stem}.{number}" for number in itertools.count()):
                other = labelled(label)
                if other is None or _is_alike(core, other):
                    core.label, _labelled[label] = label, other or core
                    break
    assert core.label is not None
    return core.label


def _is_alike(core: KernelCore, other: KernelCore) -> bool:
    """Of two with the same code, one that was loaded has fewer derivatives."""
    first, second = ((type(c.program), len(c.program.stored), c.copy) for c in (core, other))
    return first == second and other.rule is core.rule


def labelled(label: str) -> KernelCore | None:
    """The kernel that was given this label here, if it lives and has had no new rule since."""
    core = _labelled.get(label)
    return core if core is not None and core.label == label else None


def code_label(core: KernelCore) -> str:
    return _hashed((core.program.fingerprint, str(core.signature), core.contract.returned))


def rule_label(rule: GradientRule | None) -> str:
    return "" if rule is None else _hashed(fingerprint(rule))


def _hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:_DIGITS]
