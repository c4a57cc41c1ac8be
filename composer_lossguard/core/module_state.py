"""Records everything that a forward pass can change in a module, so that all of it can be restored."""

import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.torch import is_module_machinery
from composer_lossguard.utils.tensors import is_expanded

# Objects from these libraries, such as a tokenizer or a process group, hold no state of the model.
_LIBRARIES = {"torch", "composer", "composer_lossguard", "transformers", "tokenizers", "llmfoundry", "peft"}
# A larger numpy array is a table or a dataset, which a pass only reads and which would be slow to copy.
_MAX_ARRAY_BYTES = 1 << 20


class ModuleState:
    """The modules' attributes, and the contents of the containers, helper objects and generators that they hold.

    So a cache and the attribute that gives its length are restored together. Tensors are copied lazily: pass each
    one to `before_write` before it is written to.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._visited_ids: set[int] = set()
        self._undo_actions: list[Callable[[], object]] = []
        self._uncopied_by_address: dict[int | None, list[Tensor]] = {}
        for module in modules:
            if fsdp.is_wrapper(module):
                continue
            attributes = vars(module)
            self._on_restore(_refill, attributes, attributes.copy())
            self._record(value for name, value in attributes.items() if not is_module_machinery(name))

    def before_write(self, tensor: Tensor) -> None:
        """Copy the recorded tensors that share this tensor's storage, unless they have been copied already."""
        for values in self._uncopied_by_address.pop(_storage_address(tensor), ()):
            if not is_expanded(values):
                self._on_restore(values.copy_, values.to("cpu", copy=True))

    def restore(self) -> None:
        """Put everything back as it was when this object was made."""
        for undo in self._undo_actions:
            undo()

    def _on_restore(self, function: Callable[..., object], *args: Any) -> None:
        self._undo_actions.append(partial(function, *args))

    def _record(self, values: Iterable[Any]) -> None:
        """Record how to restore each value, and all that it holds."""
        for value in values:
            is_immutable = value is None or isinstance(value, int | float | str)
            if is_immutable or id(value) in self._visited_ids:
                continue
            self._visited_ids.add(id(value))

            if isinstance(value, Tensor):
                self._record_tensor(value)
            elif isinstance(value, dict):
                self._on_restore(_refill, value, dict(value))
                self._record(value.values())
            elif isinstance(value, list | set | deque):
                self._on_restore(_refill, value, list(value))
                self._record(value)
            elif isinstance(value, tuple):
                self._record(value)
            elif isinstance(value, torch.Generator):
                self._on_restore(value.set_state, value.get_state())
            elif isinstance(value, random.Random):
                self._on_restore(value.setstate, value.getstate())
            elif isinstance(value, np.random.Generator):
                self._on_restore(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif isinstance(value, np.random.RandomState):
                self._on_restore(value.set_state, value.get_state(legacy=False))
            elif isinstance(value, np.ndarray):
                if value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
                    self._on_restore(np.copyto, value, value.copy())
            elif _is_users_helper(value):
                self._record_helper(value)

    def _record_helper(self, helper: Any) -> None:
        """Record the attributes of an object, whether it keeps them in a `__dict__` or in slots."""
        if hasattr(helper, "__dict__"):
            self._record([vars(helper)])
        if not hasattr(helper, "__slots__"):
            return
        for name, slot in inspect.getmembers(type(helper)):
            if inspect.ismemberdescriptor(slot) and hasattr(helper, name):
                value = getattr(helper, name)
                self._on_restore(slot.__set__, helper, value)
                self._record([value])

    def _record_tensor(self, tensor: Tensor) -> None:
        """Record which storage the tensor has, since a forward pass may rebind or resize it."""
        is_parameter = type(tensor) is nn.Parameter
        # A plain tensor with a gradient is an activation, or FSDP's view of a weight, and is never written to.
        is_buffer = type(tensor) is Tensor and not tensor.requires_grad
        if not (is_parameter or is_buffer) or fsdp.is_sharded(tensor):
            return
        address = _storage_address(tensor)
        if not address:
            return
        values = tensor.data
        self._on_restore(_rebind, tensor, values)
        self._uncopied_by_address.setdefault(address, []).append(values)


def _is_users_helper(value: Any) -> bool:
    """Return whether the value is an object of the user's own, in which a model may keep state."""
    package = type(value).__module__.partition(".")[0]
    if package in _LIBRARIES:
        return False
    # `types` is the exception in the standard library, because of SimpleNamespace.
    if package in sys.stdlib_module_names and package != "types":
        return False
    return not isinstance(value, nn.Module | type)


def _member_ids(container: Any) -> list[int]:
    """Return the identity of each item of a container, or of each key and value of a dict."""
    ids = list(map(id, container))
    if isinstance(container, dict):
        ids.extend(map(id, container.values()))
    return ids


def _refill(container: Any, contents: Any) -> None:
    """Give a container its earlier contents again. An unchanged one is left alone, since many kinds are read-only."""
    if _member_ids(container) == _member_ids(contents):
        return
    container.clear()
    if isinstance(container, dict):
        # Hugging Face's outputs refuse `update`.
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _storage_address(tensor: Tensor) -> int | None:
    """Return the address of a dense tensor's storage, which its views share, or None for any other layout."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    return tensor.untyped_storage().data_ptr()


def _rebind(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor its earlier storage again. A buffer keeps its dtype: FSDP1 casts it in the first pass only."""
    if isinstance(tensor, nn.Parameter):
        tensor.data = values
    else:
        tensor.data = values.to(tensor.device, tensor.dtype)
