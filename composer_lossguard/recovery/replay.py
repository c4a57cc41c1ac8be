"""Runs a bad step once more from the same start, to learn where the fault began or that it has passed."""

import copy
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from composer import State

from composer_lossguard.agreement import accounts
from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.base.patching import Patches
from composer_lossguard.checks.trace import Tracer
from composer_lossguard.host.composer import TOTAL_KEY, composer_model
from composer_lossguard.host.torch import is_compiled
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.policy.policy import Counters
from composer_lossguard.records.recorder import Recorder
from composer_lossguard.recovery.saved_batches import save_offender
from composer_lossguard.recovery.skip import StepUndo, rearm_scaler
from composer_lossguard.step.attempt import Attempt, Findings, Step


class Replay:
    """Made before the first attempt, when the random state and the microbatches are still untouched."""

    def __init__(self, state: State, ranks: Ranks, options: GuardOptions, microbatches: Sequence[Any]) -> None:
        self._state, self._ranks, self._options = state, ranks, options
        self._microbatches = copy.deepcopy(microbatches)  # models and algorithms may write to them
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state() if ranks.device.type == "cuda" else None

    def run(
        self,
        step: Step,
        first: Attempt,
        execute: Callable[[Attempt], Findings],
        undo: StepUndo,
        counters: Counters,
        recorder: Recorder,
    ) -> Findings:
        assert first.findings is not None and first.findings.account is not None
        self._rewind(step, first, undo)
        second = Attempt(copy.deepcopy(self._microbatches), first.logged_losses, is_first_closure=True)
        model = composer_model(self._state)
        with Patches() as hooks:
            # Compiled code skips new hooks, and eager code rounds differently: a retry must stay compiled.
            if not is_compiled(model):
                second.tracer = Tracer(model, hooks)
            elif self._options.replay == "diagnose":
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
                second.tracer = Tracer(model, hooks)
            findings = execute(second)
        if findings.evidence.fault is None:
            account = accounts.of_transient(first.findings.account, counters.transients_by_host)
            findings = replace(findings, evidence=replace(findings.evidence, fault="transient"), account=account)
        limits = self._options.saved_batches
        if findings.account and counters.saved_batches < limits.max_count:
            counters.saved_batches += save_offender(
                findings.account, step.batch, self._microbatches, limits, self._ranks, recorder
            )
        return findings

    def _rewind(self, step: Step, first: Attempt, undo: StepUndo) -> None:
        state = self._state
        self._ranks.meet()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)
        undo.undo_passes()
        state.model.zero_grad(set_to_none=True)
        for metric in (state.train_metrics or {}).values():
            metric.reset()
        total = torch.zeros_like(first.logged_losses[TOTAL_KEY])
        first.logged_losses.clear()
        first.logged_losses[TOTAL_KEY] = total
        if step.scaled and state.scaler is not None:
            rearm_scaler(state.scaler)
