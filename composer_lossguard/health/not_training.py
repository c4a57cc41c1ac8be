"""`not_training`: a trainable weight that is not in the optimizer, gets no gradient, or does not move."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_lossguard.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.torch import clean_name
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.tensors import local_values, sample
from composer_lossguard.utils.text import listed

_VALUES = 64
_ADVICE = {
    "not in the optimizer": "Build the optimizer after the last change to the model, such as resizing the embedding.",
    "no gradient": "Use non-reentrant activation checkpointing and look for a detach, or freeze these weights.",
    "an update that its type rounds away": "Keep the trained weights in float32, and use precision: amp_bf16.",
    "no update": "Check that the optimizer steps these weights, and that no callback writes them back.",
    "no update, because the learning rate is 0": "Check optimizer.lr and the scheduler.",
}


@dataclass(frozen=True)
class Progress:
    """Of one rank's share of one weight, since the fit began."""

    is_optimized: bool
    has_rate: bool
    had_gradient: bool
    is_half: bool
    steps_without: int = 0
    """Steps in a row, up to now, in which it had no gradient at all."""
    pushed: int = 0
    """Sampled values whose gradient is now large enough to matter."""
    moved: int = 0
    """Those of them that are not where they began."""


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

    def after_step(self) -> None:
        """On every step, so that a rare gradient is not missed. It has no sync, and soon nothing to do."""
        self._steps_without = {
            name: self._steps_without.get(name, 0) + 1
            for name, p in self._trainable.items()
            if p.grad is None and p.requires_grad
        }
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
        rates = {p: float(group.get("lr") or 0) for group in self._train_state.groups for p in group["params"]}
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
        known = (name for name in gradients if name in self._start)
        names = [name for name in known if self._start[name].shape == now[name].shape == gradients[name].shape]
        if not names:
            return {}
        sizes = [len(now[name]) for name in names]
        pushes = torch.cat([gradients[name] for name in names]).abs().cpu()
        moves = (torch.cat([now[name] for name in names]) != torch.cat([self._start[name] for name in names])).cpu()
        # A key's bias, for one, has no gradient but rounding noise.
        is_pushed = pushes > 1e-3 * pushes.mean()
        pairs = zip(names, is_pushed.split(sizes), (moves & is_pushed).split(sizes), strict=True)
        return {name: (int(pushed.sum()), int(moved.sum())) for name, pushed, moved in pairs}


class NotTraining(Monitor):
    """Each rank follows its own share of the weights, and only the names that one doubts are gathered."""

    cause = Cause.NOT_TRAINING
    section = "not_training"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        self._progress = ProgressCheck(run.train_state)
        self._patience = 3 * run.window // 4
        """Steps without a gradient after which a weight has stopped training."""
        self._has_judged_moves = False

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        run, progress = self.run, self._progress
        progress.after_step()
        if not step.is_due:
            return
        if not self._has_judged_moves and step.count >= run.window and not step.is_warming_up:
            own, self._has_judged_moves = progress.finish(), True
        elif step.count <= run.window or run.ranks.total(progress.longest_without >= self._patience):
            own = progress.report(movement=False)
        else:
            return
        doubted = {name for name, share in own.items() if self._reason(name, [share], step) and not run.ignores(name)}
        if not (names := sorted(set().union(*run.ranks.gather(doubted)))):
            return
        gathered = run.ranks.gather({name: own[name] for name in names if name in own})
        by_reason = defaultdict(list)
        for name in names:
            if reason := self._reason(name, [shares[name] for shares in gathered if name in shares], step):
                by_reason[reason].append(name)
        for reason, names in by_reason.items():
            groups = defaultdict(list)
            for name in names:
                groups[re.sub(r"\.\d+\.", ".*.", name)].append(name)
            details = [
                {"parameter": x[0] if len(x) == 1 else pattern, "count": len(x), "reason": reason}
                for pattern, x in groups.items()
            ]
            text = f"{len(names)} parameters do not train ({reason}): {listed([x['parameter'] for x in details])}"
            yield Incident(self.cause, text, details=details, advice=_ADVICE[reason])

    def _reason(self, name: str, shares: Sequence[Progress], step: TakenStep) -> str | None:
        """Why a weight does not train, going by every rank that holds some of it."""
        allows_unused = getattr(self.run.train_state.wrapper, "find_unused_parameters", False)
        if not any(share.is_optimized for share in shares):
            # One with no gradient either, such as a teacher's, was left out on purpose.
            return "not in the optimizer" if any(share.had_gradient for share in shares) else None
        never_had = step.count >= self.run.window and not any(share.had_gradient for share in shares)
        if never_had or all(share.steps_without >= self._patience for share in shares):
            is_excused = allows_unused or re.search("expert", name, re.IGNORECASE) or not shares[0].has_rate
            return None if is_excused else "no gradient"
        pushed, moved = sum(share.pushed for share in shares), sum(share.moved for share in shares)
        if step.is_warming_up or not pushed:
            return None
        if shares[0].is_half and shares[0].has_rate:
            return "an update that its type rounds away" if moved <= 0.1 * pushed else None
        return None if moved else "no update" if shares[0].has_rate else "no update, because the learning rate is 0"
