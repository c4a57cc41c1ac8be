"""Runs a step again from its start: to see where a NaN begins, whether it passes, or what the step is without a row."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from composer import State
from safetensors.torch import save

from composer_lossguard.core.passes import Passes
from composer_lossguard.core.records import Attempt, Findings, MicrobatchPlan, Step
from composer_lossguard.core.undo import StepUndo
from composer_lossguard.extra_passes.runner import ExtraPasses
from composer_lossguard.extra_passes.trace import Tracer
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.options.sections import SavedBatchOptions
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import local_values, tensors_in


class Replayer:
    """Each method gives None on every rank if the passes failed on one. The step's gradients are gone either way."""

    def __init__(
        self, state: State, train_state: TrainState, ranks: Ranks, passes: Passes, extra: ExtraPasses, undo: StepUndo
    ) -> None:
        self._state, self._train_state, self._ranks = state, train_state, ranks
        self._passes, self._extra, self._undo = passes, extra, undo

    def plan(self, step: Step) -> MicrobatchPlan:
        """Return fresh microbatches for another attempt at the step."""
        return self._passes.plan(step)

    def run_instead(self, step: Step, traces: bool) -> Findings | None:
        """In place of the last attempt, so that the step can be taken from this one."""
        attempt = self._new_attempt(step, traces)
        findings = self._run("run the step again", step, attempt, replaces_attempt=True)
        return findings and self._adopt(step, attempt, findings)

    def run_compiled(self, step: Step) -> Findings:
        """As an ordinary step, for one that an eager replay has shown to be sound. Eager code rounds differently."""
        self._ranks.join_oom_handshake()
        self._undo.undo_passes()
        if step.randomness:
            step.randomness.restore()
        attempt = self._new_attempt(step, traces=False)
        return self._adopt(step, attempt, self._passes.run(step, attempt))

    def _new_attempt(self, step: Step, traces: bool) -> Attempt:
        for metric in (self._state.train_metrics or {}).values():
            metric.reset()
        tracer = Tracer(self._train_state.model) if traces else None
        return Attempt(self._passes.plan(step), self._passes.new_losses(), tracer)

    def _adopt(self, step: Step, attempt: Attempt, findings: Findings) -> Findings:
        losses = step.attempt.logged_losses  # Composer holds this very dict
        losses.clear()
        losses.update(attempt.logged_losses)
        attempt.logged_losses, step.attempt = losses, attempt
        return findings

    def run_aside(
        self, purpose: str, step: Step, plan: MicrobatchPlan, is_search: bool = False
    ) -> tuple[Attempt, Findings] | None:
        """Traced, and only to learn something."""
        attempt = Attempt(plan, self._passes.new_losses(), Tracer(self._train_state.model), is_search)
        with Patches() as patches:
            patches.set(self._state, "train_metrics", None)
            findings = self._run(purpose, step, attempt, replaces_attempt=False)
        return (attempt, findings) if findings else None

    def _run(self, purpose: str, step: Step, attempt: Attempt, replaces_attempt: bool) -> Findings | None:
        def passes() -> Findings:
            if step.randomness:
                step.randomness.restore()
            return self._passes.run(step, attempt)

        batch = self._state.batch
        self._ranks.join_oom_handshake()
        self._undo.undo_passes()
        findings = self._extra.run(purpose, passes, has_backward=True, replaces_attempt=replaces_attempt)
        if findings is None:  # Composer was stopped in the middle of a microbatch
            self._state.batch, self._state.outputs = batch, ()
            self._state.loss = torch.full((), torch.nan, device=self._ranks.device)
        if findings is None or not replaces_attempt:
            self._undo.undo_passes()
        return findings


def save_bad_microbatch(
    incident: Incident,
    batch: int,
    microbatches: Sequence[Any],
    limits: SavedBatchOptions,
    ranks: Ranks,
    reporter: IncidentReporter,
) -> None:
    """Send the first offending microbatch to rank 0, which writes it, and name the file in the details."""
    detail = next((detail for detail in incident.details if "microbatch" in detail), None)
    if detail is None or reporter.counts.saved_batches >= limits.max_count:
        return
    content = None
    if detail["rank"] == ranks.rank:
        with reporter.only_warning("serialise the offending microbatch"):
            content = _serialise(microbatches[detail["microbatch"]], detail.get("rows", []), limits.max_megabytes * 1e6)
    content = ranks.broadcast(content, detail["rank"])
    if content is None:
        detail["not_saved"] = "the microbatch holds no tensor, or exceeds saved_batches.max_megabytes"
        return
    detail["file"] = f"batch{batch}-rank{detail['rank']}-microbatch{detail['microbatch']}.safetensors"
    if ranks.rank == 0:
        with reporter.only_warning(f"save the offending microbatch in {reporter.path}"):
            reporter.path.mkdir(parents=True, exist_ok=True)
            (reporter.path / detail["file"]).write_bytes(content)
    reporter.counts.saved_batches += 1


def _serialise(microbatch: Any, rows: list[int], max_bytes: float) -> bytes | None:
    tensors = {name or "batch": local_values(tensor) for name, tensor in tensors_in(microbatch)}
    metadata = {}
    if rows and sum(tensor.nbytes for tensor in tensors.values()) > max_bytes:
        tensors = {name: x[rows] if x.ndim and len(x) > max(rows) else x for name, x in tensors.items()}
        metadata["rows"] = json.dumps(rows)
    if not tensors or sum(tensor.nbytes for tensor in tensors.values()) > max_bytes:
        return None
    own = {name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return save(own, metadata or None)
