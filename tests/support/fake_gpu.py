"""Lets a CPU run stand in for a GPU run, as far as the package's own code can tell.

The model and its batches are labelled as on the device, and the label follows the data through every torch call.
Where the package is the caller, such a tensor claims another device, mixing it with a host tensor is noted as an
error, and reading it is counted as a sync.
"""

import inspect
import traceback
from collections import Counter

import torch
from composer.devices import DeviceCPU
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "equal"}
_MAY_MIX = {"copy_", "_foreach_copy_", "__getitem__", "__setitem__"}


def _storage(tensor):
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()


def _is_on_device(tensor):
    return hasattr(_storage(tensor), "is_on_device")


def _label(values):
    for value in tree_leaves(values):
        if isinstance(value, torch.Tensor):
            _storage(value).is_on_device = True
    return values


def _caller():
    """The package's file, if it made this call itself or through torch's plain helpers."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        path = frame.f_code.co_filename
        if "/fsdp/" in path or "/distributed/tensor/" in path or "/nn/parallel/" in path:
            return None
        if path != __file__ and "/torch/" not in path and "__torch_" not in frame.f_code.co_name:
            return path.partition("composer_lossguard/")[2]
    return None


def label_model(state):
    """Again after FSDP2, which makes new parameters."""
    _label([*state.model.parameters()])


class LabellingDevice(DeviceCPU):
    def module_to_device(self, module):
        _label([*module.parameters(), *module.buffers()])
        return module

    def tensor_to_device(self, tensor):
        return _label(tensor.clone())


class FakeGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.syncs, self.errors = Counter(), set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_device, caller = [*map(_is_on_device, given)], _caller()
        if caller and name in ("device", "is_cpu") and on_device[0]:
            return DEVICE if name == "device" else False
        if caller and name in ("to", "cpu"):
            return self._move(caller, function, args, kwargs)
        if caller:
            self._check(caller, name, given, on_device, kwargs)
        result = function(*args, **kwargs)
        is_labelled = (any(on_device) and name not in _MAY_MIX - {"__getitem__"}) or kwargs.get("device") == DEVICE
        return _label(result) if is_labelled else result

    def _move(self, caller, function, args, kwargs):
        source, *rest = args
        target = "cpu" if function.__name__ == "cpu" else kwargs.get("device", rest[0] if rest else None)
        if isinstance(target, torch.Tensor):
            goes_to_device = _is_on_device(target)
        else:
            goes_to_device = target == DEVICE if isinstance(target, str | torch.device) else _is_on_device(source)
        result = function(*args, **kwargs)
        if goes_to_device != _is_on_device(source):
            self.syncs[caller] += not kwargs.get("non_blocking")
            result = result.clone()
        return _label(result) if goes_to_device else result

    def _check(self, caller, name, given, on_device, kwargs):
        on_host = [x for x, is_there in zip(given, on_device, strict=True) if not is_there]
        if name == "all_reduce" and on_host:
            self.errors.add(f"{caller}: NCCL is given a host tensor")
        elif any(on_device) and name == "numpy":
            self.errors.add(f"{caller}: numpy() of a device tensor")
        elif any(on_device) and name not in _MAY_MIX and any(x.ndim or name in ("stack", "cat") for x in on_host):
            self.errors.add(f"{caller}: {name} mixes devices")
        elif any(on_device) and name in _READS:
            self.syncs[caller] += 1
