"""Temporary changes to one object. Classes and modules are never patched."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.hooks import RemovableHandle


class Patches(ExitStack):
    """Changes that `close()` takes back, newest first. It can be filled again afterwards."""

    def set(self, target: object, name: str, value: Any) -> None:
        attributes = vars(target)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of a method through `wrapper`, which gets the original as its first argument."""
        self.set(target, name, functools.partial(wrapper, getattr(target, name)))

    def hook(self, handle: RemovableHandle) -> None:
        self.callback(handle.remove)


def absent(*needed: tuple[Any, str]) -> list[str]:
    """Those of the (module or class, attribute) pairs that do not exist."""
    return [f"{owner.__name__}.{name}" for owner, name in needed if not hasattr(owner, name)]
