"""`torch_module` and `jax_function`, which import both frameworks when they are first called."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dlhub._arrays.registry import framework_named
from dlhub._base.aliases import Nested, Result
from dlhub._pickles import module_types

if TYPE_CHECKING:
    from dlhub.adapters._types import JaxArray, TorchModule


def torch_module(apply: Callable[..., Result], params: Nested, state: Nested = None) -> TorchModule:
    """Make a JAX function a `torch.nn.Module`, which trains, moves and is saved like any other.

    Calling the module calls `apply(params, *args, **kwargs)` on its present weights. If there is a
    `state`, it calls `y, state = apply(params, state, *args, **kwargs)`, keeps the new state and
    returns `y`.

    Args:
        apply: The JAX function. Pass it through `jax.jit` for speed.
        params: A pytree. Copies of its arrays become the parameters, named by their dotted paths.
        state: A pytree, whose arrays become the buffers in the same way.

    >>> import jax.numpy as jnp, torch
    >>> module = torch_module(lambda params, x: x * params["scale"], {"scale": jnp.ones(2)})
    >>> module(torch.tensor([3.0, 4.0])).sum().backward()
    >>> module.scale.grad
    tensor([3., 4.])
    """
    _require_both()
    from dlhub.adapters._modules._torch_module import JaxModule

    return JaxModule(apply, params, state)


def jax_function(
    module: TorchModule,
) -> tuple[Callable[..., Result], dict[str, JaxArray], dict[str, JaxArray]]:
    """Make a `torch.nn.Module` a pure JAX function. It gives `apply, params, state`.

    `params` and `state` are copies of the module's parameters and buffers, keyed by their names.
    `y, state = apply(params, state, *args, key=None, **kwargs)` runs the module on them, in the
    mode that it is in now, and never changes it. `key` seeds its random numbers, and a module that
    draws some is refused without one.

    Args:
        module: The torch module.

    >>> import jax, jax.numpy as jnp, torch
    >>> apply, params, state = jax_function(torch.nn.Linear(2, 1))
    >>> loss = lambda params: apply(params, state, jnp.array([3.0, 4.0]))[0].sum()
    >>> jax.jit(jax.grad(loss))(params)["weight"]
    Array([[3., 4.]], dtype=float32)
    """
    _require_both()
    from dlhub.adapters._modules._jax_function import as_jax_function

    return as_jax_function(module)


def _require_both() -> None:
    """A framework that is missing or too old is refused here, with the remedy."""
    for name in ("torch", "jax"):
        framework_named(name)
    module_types()  # so that they can be pickled
