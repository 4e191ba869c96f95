"""Imports one module when another is first imported."""

import importlib
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class _Watcher:
    """A finder that finds nothing, and only sees what is looked for."""

    watched: str
    follower: str

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == self.watched:
            importlib.import_module(self.follower)


def import_with(watched: str, follower: str) -> None:
    if watched in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Watcher(watched, follower))
