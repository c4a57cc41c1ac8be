"""Budgets and escalation. Every input is agreed between the ranks, so every rank decides alike."""

import copy
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from composer_lossguard.errors import SetupError
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.policy.spikes import SHIFT_STEPS, Spike, SpikeRule

STATE_VERSION = 1
NONFINITE = ("nonfinite_loss", "nonfinite_grad", "transient")


@dataclass(frozen=True)
class Evidence:
    fault: str | None = None
    """The cause of the step's gravest fault."""
    loss: float = math.nan
    grad_norm: float = math.nan
    overflow: bool = False
    """An fp16 overflow, which is the scaler's business."""


@dataclass(frozen=True)
class Decision:
    action: str = "take"
    cause: str | None = None
    reason: str = ""
    """Why the action goes beyond a skip."""
    loss_spike: Spike | None = None
    norm_spike: Spike | None = None
    trouble_began: int = 0
    """For a rollback: the first step that is under suspicion."""

    @property
    def abandons_step(self) -> bool:
        return self.action in ("skip", "rollback", "halt")


@dataclass
class Counters:
    steps: int = 0
    """Steps judged. Unlike Composer's clock it is never reset."""
    steps_taken: int = 0
    skipped_total: int = 0
    rollbacks: int = 0
    consecutive_skips: int = 0
    budget_skips: list[int] = field(default_factory=list)
    nonfinite_streak: int = 0
    divergence_rollback_at: int = -1
    incidents: int = 0
    saved_batches: int = 0
    recent_incidents: list[str] = field(default_factory=list)
    transients_by_host: dict[str, int] = field(default_factory=dict)


class Policy:
    def __init__(self, options: GuardOptions) -> None:
        self.options = options
        self.counters = Counters()
        self.run_length: int | None = None
        self._loss_rule = SpikeRule(options.spikes.window, options.spikes.threshold)
        self._norm_rule = SpikeRule(options.spikes.window, options.spikes.threshold, logarithmic=True)

    @property
    def rollback_enabled(self) -> bool:
        return self.options.rollback.max_rollbacks > 0 and not self.options.dry_run

    @property
    def is_calm(self) -> bool:
        """Whether the last step was ordinary, so that a snapshot taken now predates any trouble."""
        counters = self.counters
        return not (counters.consecutive_skips or counters.nonfinite_streak or self._loss_rule.episode_age)

    @property
    def may_be_diverging(self) -> bool:
        """Whether the weights are ones that a rollback may be about to discard."""
        levels = self._loss_rule.episode_levels
        return self.rollback_enabled and levels is not None and self._is_far_up(*levels)

    def _is_far_up(self, expected: float, level: float) -> bool:
        return level - expected >= (self.options.rollback.divergence_ratio - 1) * abs(expected)

    @property
    def wants_replay(self) -> bool:
        return self.options.replay != "never" and self.counters.nonfinite_streak == 0

    @property
    def _window(self) -> int:
        return min(self.options.skip_window, self.run_length or self.options.skip_window)

    def decide(self, evidence: Evidence) -> Decision:
        """What to do with this step. Nothing is remembered until `commit`, as the step may be run again."""
        options, cause = self.options, evidence.fault
        if cause is None:
            return Decision() if evidence.overflow else self._judge_spikes(evidence)
        if cause == "invalid_loss":  # there is nothing to train on, even in a dry run
            return Decision("halt", cause)
        if cause == "transient" and options.replay == "retry":
            return Decision("retry", cause)
        if options.dry_run:
            return Decision("warn", cause)
        if cause == "scale_collapse":
            return Decision("halt", cause)
        if cause == "nonfinite_state":
            return self.decide_on_broken_state()
        if cause == "bad_token" and options.tokens.action == "raise":
            return Decision("halt", cause, "tokens.action is raise")
        if cause in NONFINITE and options.action == "raise":
            return Decision("halt", cause, "action is raise")
        return self._spend_budget(cause)

    def decide_on_broken_state(self) -> Decision:
        if self.options.dry_run:
            return Decision("warn", "nonfinite_state")
        return self._escalate("nonfinite_state", "", self.counters.steps + 1)

    def _escalate(self, cause: str, reason: str, began: int, loss_spike: Spike | None = None) -> Decision:
        limit = self.options.rollback.max_rollbacks
        if self.counters.rollbacks < limit:
            return Decision("rollback", cause, reason, loss_spike, trouble_began=began)
        if limit:
            reason = "; ".join(filter(None, [reason, f"no rollback is left (rollback.max_rollbacks is {limit})"]))
        return Decision("halt", cause, reason, loss_spike)

    def _skips_in_window(self) -> list[int]:
        """The budgeted skips that still count if this step is skipped too, this one included."""
        now = self.counters.steps
        return [step for step in self.counters.budget_skips if step > now - self._window] + [now]

    def _spend_budget(self, cause: str) -> Decision:
        options, skips = self.options, self._skips_in_window()
        in_a_row = self.counters.consecutive_skips + 1
        if in_a_row > options.max_consecutive_skips:
            reason = f"{in_a_row} bad steps in a row exceed max_consecutive_skips ({options.max_consecutive_skips})"
            return self._escalate(cause, reason, skips[-min(in_a_row, len(skips))])
        allowed = max(options.max_consecutive_skips, math.floor(options.max_skip_fraction * self._window + 1e-9))
        if len(skips) > allowed:
            reason = f"{len(skips)} bad steps in {self._window} exceed max_skip_fraction ({options.max_skip_fraction})"
            return self._escalate(cause, reason, skips[0])
        return Decision("skip", cause)

    def _judge_spikes(self, evidence: Evidence) -> Decision:
        loss_spike = self._loss_rule.judge(evidence.loss)
        norm_spike = self._norm_rule.judge(evidence.grad_norm)
        reason = ""
        if loss_spike and loss_spike.new_level is not None:
            began = self.counters.steps - self._loss_rule.episode_age
            is_far_up = self._is_far_up(loss_spike.expected, loss_spike.new_level)
            # If restored weights meet the high loss at once, the data changed and the weights are not to blame.
            if self.rollback_enabled and is_far_up and began != self.counters.divergence_rollback_at:
                reason = f"the loss has diverged: it stayed near {loss_spike.new_level:.4g} for {SHIFT_STEPS} steps"
                return self._escalate("spike", reason, began, loss_spike)
            reason = f"after {SHIFT_STEPS} such steps, {loss_spike.new_level:.4g} is accepted as the new level"
        action = self.options.spikes.action
        if action == "ignore" or not (loss_spike or norm_spike):
            return Decision()
        return Decision("warn" if self.options.dry_run else action, "spike", reason, loss_spike, norm_spike)

    def commit(self, evidence: Evidence, decision: Decision) -> None:
        counters = self.counters
        if decision.abandons_step:
            counters.skipped_total += 1
            if decision.cause != "spike":
                counters.budget_skips = self._skips_in_window()
                counters.consecutive_skips += 1
        elif not evidence.overflow:
            counters.steps_taken += 1
            counters.consecutive_skips = 0
        is_sound = evidence.fault is None or decision.action == "retry"
        if is_sound:
            counters.nonfinite_streak = 0
        elif evidence.fault in NONFINITE:
            counters.nonfinite_streak += 1
        if is_sound and not evidence.overflow:
            self._loss_rule.observe(evidence.loss)
            self._norm_rule.observe(evidence.grad_norm)
        counters.steps += 1

    def commit_rollback(self, cause: str | None, curves: dict[str, Any]) -> None:
        """Clear the budgets, and expect of the restored weights the loss that they had then."""
        counters = self.counters
        counters.rollbacks += 1
        counters.consecutive_skips, counters.budget_skips, counters.nonfinite_streak = 0, [], 0
        if cause == "spike":
            counters.divergence_rollback_at = counters.steps
        self._load_curves(curves)

    def curves(self) -> dict[str, Any]:
        return {"loss": self._loss_rule.state_dict(), "grad_norm": self._norm_rule.state_dict()}

    def _load_curves(self, curves: dict[str, Any]) -> None:
        self._loss_rule.load_state_dict(curves["loss"])
        self._norm_rule.load_state_dict(curves["grad_norm"])

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "counters": asdict(self.counters), "curves": self.curves()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_known_version(state, "loss_guard")
        # In place, because the recorder counts in the same object.
        vars(self.counters).update(vars(Counters(**copy.deepcopy(state["counters"]))))
        self._load_curves(state["curves"])


def require_known_version(state: dict[str, Any], owner: str) -> None:
    if state.get("version") != STATE_VERSION:
        raise SetupError(
            f"the checkpoint holds {owner} state of version {state.get('version')!r}, and this release reads "
            f"version {STATE_VERSION}. Upgrade composer-lossguard"
        )
