"""Classes that are registered as pytrees with JAX or torch.

These look only at what the program has imported, and load no adapter: JAX's starts its backend.
"""

import sys

from dlhub._base.aliases import Argument
from dlhub._exchange.containers import Label, Parts


def open_jax_node(value: Argument) -> Parts | None:
    pytrees = sys.modules.get("jax.tree_util")
    if pytrees is None or not pytrees.is_tree_node(type(value)):
        return None
    found, structure = pytrees.tree_flatten_with_path(value, lambda part: part is not value)
    keys = [_key(entry, pytrees.DictKey, pytrees.SequenceKey) for (entry,), _ in found]
    return Parts(keys, [child for _, child in found], structure.unflatten)


def open_torch_node(value: Argument) -> Parts | None:
    pytrees = sys.modules.get("torch.utils._pytree")
    if pytrees is None or (rules := pytrees.SUPPORTED_NODES.get(type(value))) is None:
        return None
    children, context = rules.flatten_fn(value)
    children = list(children)
    keys: list[object] = list(range(len(children)))
    if rules.flatten_with_keys_fn:
        entries = [entry for entry, _ in rules.flatten_with_keys_fn(value)[0]]
        keys = [_key(entry, pytrees.MappingKey, pytrees.SequenceKey) for entry in entries]
    return Parts(keys, children, lambda new: rules.unflatten_fn(new, context))


def _key(entry: Argument, of_mapping: Argument, of_sequence: Argument) -> object:
    """A step of a pytree's path, as the key that a dict or a list would have for it."""
    if isinstance(entry, of_mapping):
        return entry.key
    return entry.idx if isinstance(entry, of_sequence) else Label(entry)
