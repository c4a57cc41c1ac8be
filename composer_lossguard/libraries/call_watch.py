"""Shows the calls of torch's functions to watchers, and keeps that from `torch.compile`. It uses private names."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch.overrides import TorchFunctionMode

from composer_lossguard.utils.patching import missing_attributes

CallWatcher = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]
"""Gets a torch function with its arguments and keywords, and returns the arguments to call it with."""
ResultWatcher = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]
"""Gets a torch function with its arguments, its keywords and what it has returned."""


def missing_names() -> list[str]:
    """Return the names that this module relies on and the installed torch lacks."""
    return missing_attributes((torch.overrides, "_get_current_function_mode"), (eval_frame, "_stance"))


class _CallWatch(TorchFunctionMode):
    """Shows each call of a torch function to the watchers, except in code that is being compiled."""

    def __init__(self) -> None:
        super().__init__()
        self.watchers: list[CallWatcher] = []
        self.result_watchers: list[ResultWatcher] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Dynamo traces this method. Watchers would change its graph, and their state would make it compile again.
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        for watcher in self.watchers:
            args = watcher(function, args, kwargs)
        result = function(*args, **kwargs)
        for result_watcher in self.result_watchers:
            result_watcher(function, args, kwargs, result)
        return result


class _StanceWithoutWatch:
    """Stands in for dynamo's stance, and takes the watch away for as long as a compiled function runs.

    Dynamo compiles a function once for each stack of modes that it is called under, and so would compile it for
    watched passes and again for the others. It has no hook for entering one, but reads its stance as it does.
    """

    def __init__(self, stance: Any) -> None:
        self._stance = stance

    def __getattr__(self, name: str) -> Any:
        reader: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        # Only the wrapper of a compiled function has this list. It calls each entry when the function has returned.
        cleanups = reader.f_back.f_locals.get("cleanups")
        mode = torch.overrides._get_current_function_mode()
        if cleanups is not None and isinstance(mode, _CallWatch):
            mode.__exit__(None, None, None)
            cleanups.append(mode.__enter__)
        return getattr(self._stance, name)


class _SharedWatch:
    """Enters a mode unless one is the innermost already, so that nested watches share one."""

    def __init__(self) -> None:
        innermost = torch.overrides._get_current_function_mode()
        self._owns_mode = not isinstance(innermost, _CallWatch)
        self.mode: _CallWatch = innermost
        if self._owns_mode:
            self.mode = _CallWatch().__enter__()
            self._outer_stance: Any = getattr(eval_frame, "_stance", None)  # An older torch has none.
            eval_frame._stance = _StanceWithoutWatch(self._outer_stance)  # type: ignore[assignment]

    def close(self) -> None:
        if self._owns_mode:
            eval_frame._stance = self._outer_stance
            self.mode.__exit__(None, None, None)


@contextmanager
def watching_calls(watcher: CallWatcher) -> Iterator[None]:
    """Show `watcher` each call of a torch function, outside compiled functions."""
    with closing(_SharedWatch()) as shared:
        shared.mode.watchers.append(watcher)
        try:
            yield
        finally:
            shared.mode.watchers.remove(watcher)


class ResultWatch:
    """Shows a watcher the result of each call of a torch function. It can stop in the middle of a forward pass."""

    def __init__(self, watcher: ResultWatcher) -> None:
        self._watcher: ResultWatcher | None = watcher
        self._shared = _SharedWatch()
        self._shared.mode.result_watchers.append(watcher)

    @property
    def can_stop(self) -> bool:
        """Whether no other mode has been entered since the start. Modes must be left in order."""
        return torch.overrides._get_current_function_mode() is self._shared.mode

    def stop(self) -> None:
        """Stop, and let go of the watcher and of the tensors that it may hold."""
        if self._watcher is not None:
            self._shared.mode.result_watchers.remove(self._watcher)
            self._watcher = None
            self._shared.close()
