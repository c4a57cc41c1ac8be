"""Everything that a forward pass can change in a module, remembered so that all of it can be put back."""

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

# Their objects are machinery, such as a tokenizer or a process group, and hold no state of the model.
_LIBRARIES = {"torch", "composer", "composer_lossguard", "transformers", "tokenizers", "llmfoundry", "peft"}
# A larger one is a table or a dataset, which a pass only reads and which would be slow to copy.
_LARGEST_ARRAY = 1 << 20


def _is_users_helper(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_foreign = package in _LIBRARIES or (package in sys.stdlib_module_names and package != "types")
    return not is_foreign and not isinstance(value, nn.Module | type)


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: Any, contents: Any) -> None:
    """Only if it has changed, since many kinds refuse to. Hugging Face's outputs also refuse `update`."""
    if [*map(id, _members(container))] == [*map(id, _members(contents))]:
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _address(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and not tensor.is_nested else None


def _rebind(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor its earlier storage again. A buffer keeps its type: FSDP1 casts it in the first pass only."""
    if isinstance(tensor, nn.Parameter):
        tensor.data = values
    else:
        tensor.data = values.to(tensor.device, tensor.dtype)


class ModuleState:
    """The modules' attributes, and what is in the containers, helper objects and generators that they hold.

    A cache and the attribute that gives its length go back together. Tensors are not copied: pass each one to
    `before_write` before it is written to.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._visited_ids: set[int] = set()
        self._undo: list[Callable[[], object]] = []
        self._unwritten: dict[int | None, list[Tensor]] = {}
        for module in modules:
            if not fsdp.is_wrapper(module):
                attributes = vars(module)
                self._undo.append(partial(_refill, attributes, attributes.copy()))
                self._remember(value for name, value in attributes.items() if not is_module_machinery(name))

    def _remember(self, values: Iterable[Any]) -> None:
        for value in values:
            if value is None or isinstance(value, int | float | str) or id(value) in self._visited_ids:
                continue
            self._visited_ids.add(id(value))
            if isinstance(value, Tensor):
                self._remember_tensor(value)
            elif isinstance(value, dict | list | set | deque):
                self._undo.append(partial(_refill, value, dict(value) if isinstance(value, dict) else list(value)))
                self._remember(value.values() if isinstance(value, dict) else value)
            elif isinstance(value, tuple):
                self._remember(value)
            elif isinstance(value, torch.Generator):
                self._undo.append(partial(value.set_state, value.get_state()))
            elif isinstance(value, random.Random):
                self._undo.append(partial(value.setstate, value.getstate()))
            elif isinstance(value, np.random.Generator):
                self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
            elif isinstance(value, np.random.RandomState):
                self._undo.append(partial(value.set_state, value.get_state(legacy=False)))
            elif isinstance(value, np.ndarray):
                if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                    self._undo.append(partial(np.copyto, value, value.copy()))
            elif _is_users_helper(value):
                self._remember_helper(value)

    def _remember_helper(self, helper: Any) -> None:
        if hasattr(helper, "__dict__"):
            self._remember([vars(helper)])
        for name, slot in inspect.getmembers(type(helper)) if hasattr(helper, "__slots__") else ():
            if inspect.ismemberdescriptor(slot) and hasattr(helper, name):
                self._undo.append(partial(slot.__set__, helper, getattr(helper, name)))
                self._remember([getattr(helper, name)])

    def _remember_tensor(self, tensor: Tensor) -> None:
        # A plain tensor with a gradient is an activation, or FSDP's view of a weight, and is never written to.
        is_ordinary = type(tensor) is nn.Parameter or (type(tensor) is Tensor and not tensor.requires_grad)
        if is_ordinary and not fsdp.is_sharded(tensor) and (address := _address(tensor)):
            values = tensor.data
            self._undo.append(partial(_rebind, tensor, values))  # a forward pass may rebind or resize it
            self._unwritten.setdefault(address, []).append(values)

    def before_write(self, tensor: Tensor) -> None:
        for values in self._unwritten.pop(_address(tensor), ()):
            if not is_expanded(values):
                self._undo.append(partial(values.copy_, values.to("cpu", copy=True)))

    def restore(self) -> None:
        for undo in self._undo:
            undo()
