"""Whether each trainable weight is in the optimizer, gets a gradient, and moves."""

from collections.abc import Iterator

import torch
from torch import Tensor

from composer_lossguard.hosts import fsdp
from composer_lossguard.hosts.torch import clean_name
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.monitors.rules import Progress
from composer_lossguard.utils.tensors import local_values, sample

_VALUES = 64


class ProgressCheck:
    """Holds a few values of each weight."""

    def __init__(self, train_state: TrainState) -> None:
        self._train_state = train_state
        fsdp.drop_gathered_weights(train_state.model)
        self._waiting = {name: p for name, p in train_state.model.named_parameters() if p.requires_grad}
        self._start = dict(self._samples(gradients=False))
        self._peaks: dict[str, Tensor] = {}
        self._had_gradient: set[str] = set()
        self._trainable = dict(self._waiting)
        self._steps_without: dict[str, int] = {}

    def _samples(self, gradients: bool) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._train_state.model.named_parameters():
            whole = parameter.grad if gradients else parameter
            if parameter.requires_grad and whole is not None and not whole.is_sparse:
                pieces = fsdp.named_pieces(name, parameter, local_values(whole))
                yield from ((piece, sample(values, _VALUES)) for piece, values in pieces if values.numel())

    def after_step(self, gradient_count: int, is_recount: bool) -> None:
        """On every step, so that a rare gradient is not missed. It has no sync, and soon nothing to do."""
        # The count is from before clipping, so a recount also catches a callback that takes gradients away.
        lacking = (
            self._trainable.items()
            if gradient_count < len(self._trainable) or self._steps_without or is_recount
            else ()
        )
        self._steps_without = {name: self._steps_without.get(name, 0) + 1 for name, p in lacking if p.grad is None}
        for name, parameter in self._waiting.items():
            if parameter.grad is not None:
                for piece, values in fsdp.named_pieces(name, parameter, local_values(parameter.grad)):
                    peak = torch.linalg.vector_norm(values, torch.inf).float() if values.numel() else None
                    if peak is not None:
                        self._peaks[piece] = peak + self._peaks[piece] if piece in self._peaks else peak

    def _read_gradients(self) -> None:
        if self._peaks:
            peaks = torch.stack([*self._peaks.values()]).tolist()
            self._had_gradient |= {piece for piece, peak in zip(self._peaks, peaks, strict=True) if peak}
            self._peaks = {}
        self._waiting = {
            name: parameter
            for name, parameter in self._waiting.items()
            if any(
                x.numel() and piece not in self._had_gradient
                for piece, x in fsdp.named_pieces(name, parameter, local_values(parameter))
            )
        }

    def finish(self) -> dict[str, Progress]:
        """The last full report. From then on it only follows which weights have no gradient at all."""
        report, self._waiting = self.report(movement=True), {}
        return report

    @property
    def longest_without(self) -> int:
        return max(self._steps_without.values(), default=0)

    def report(self, movement: bool) -> dict[str, Progress]:
        """`movement` reads the samples too."""
        self._read_gradients()
        counts = self._count_moves() if movement else {}
        rates = {p: float(group["lr"]) for group in self._train_state.groups for p in group["params"]}
        # A group at rate 0 beside others that train is a way to freeze layers.
        is_frozen_so = any(rates.values())
        return {
            clean_name(piece): Progress(
                parameter in rates,
                bool(rates.get(parameter)),
                piece in self._had_gradient,
                parameter.dtype.itemsize < 4,
                self._steps_without.get(name, 0),
                *counts.get(piece, (0, 0)),
            )
            for name, parameter in self._train_state.model.named_parameters()
            if parameter.requires_grad and not (is_frozen_so and rates.get(parameter) == 0)
            for piece, values in fsdp.named_pieces(name, parameter, local_values(parameter))
            if values.numel() and (piece in self._start or piece in self._had_gradient)
        }

    def _count_moves(self) -> dict[str, tuple[int, int]]:
        now, gradients = dict(self._samples(gradients=False)), dict(self._samples(gradients=True))
        names = [
            x for x in gradients if x in self._start and self._start[x].shape == now[x].shape == gradients[x].shape
        ]
        if not names:
            return {}
        sizes = [len(now[name]) for name in names]
        pushes, moves = (
            torch.cat([gradients[name] for name in names]).abs().cpu(),
            (torch.cat([now[name] for name in names]) != torch.cat([self._start[name] for name in names])).cpu(),
        )
        # A key's bias, for one, has no gradient but rounding noise.
        is_pushed = pushes > 1e-3 * pushes.mean()
        pairs = zip(names, is_pushed.split(sizes), (moves & is_pushed).split(sizes), strict=True)
        return {name: (int(pushed.sum()), int(moved.sum())) for name, pushed, moved in pairs}
