"""A check is a feature that only looks. One runner builds the checks, and calls their hooks inside a containment."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.step.containment import Containment
from composer_lossguard.step.eval_feature import EvalFeature, EvalRun
from composer_lossguard.step.feature import Feature, Run
from composer_lossguard.step.records import Step
from composer_lossguard.step.restore_points import RestorePoint
from composer_lossguard.step.verdict import Decision, Verdict

# These hooks may make no collective.
_LOCAL_HOOKS = ("check_batch", "before_attempt", "before_microbatch", "after_forward", "before_backward")
# These may make collectives and probes, in a step for which `is_due` holds.
_STEP_HOOKS = ("before_step", "after_step", "batch_end")
# These hooks change what becomes of a step, so a check has none of them.
_ACTING_HOOKS = ("add_faults", "retry", "recover")


class Check(Feature):
    """Observes the run, and returns incidents. docs/architecture.md lists what else each check may write."""

    counts_after_failure: ClassVar[Mapping[str, float]] = {}
    """What `local_counts` returns once the check has failed. It has the same keys."""

    def __init_subclass__(cls) -> None:
        for name in _ACTING_HOOKS:
            if name in vars(cls):
                raise TypeError(f"{cls.__name__} is a check, and so cannot have the hook {name}")

    def is_due(self, step: Step, verdict: Verdict) -> bool:
        """Return whether the next hook makes a collective or a probe, or may find something that ranks act on.

        Go only by numbers that all ranks share, so that all of them answer alike.
        """
        return False


class CheckRunner:
    """Builds the checks of one fit, and adds them to its features."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def contain(self, name: str, needs: Sequence[Containment] = (), consequence: str = "") -> Containment:
        """Return the containment for a check. `name` is how a warning speaks of it."""
        run = self._run
        return Containment(name, run.ranks, run.notices, run.options.show_text, needs, consequence)

    def add(self, containment: Containment, construct: Callable[[], Check]) -> Any:
        """Build a check, and return it, or None if its constructor has raised on some rank."""
        check = containment.build(construct)
        if check is not None:
            self._run.features.append(_ContainedCheck(check, containment))
        return check


def _listed(hook: Callable[..., Iterable[Incident] | None], *args: Any) -> list[Incident]:
    """Call a hook and list its incidents, so that a generator too runs inside the containment."""
    return list(hook(*args) or ())


class _ContainedCheck(Feature):
    """Stands in for a check among the features. A hook that the check does not override stays a plain no-op."""

    def __init__(self, check: Check, containment: Containment) -> None:
        self._check = check
        self._containment = containment
        callers: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_LOCAL_HOOKS, containment.call),
            **dict.fromkeys(_STEP_HOOKS, self._call_step_hook),
            "begin_fit": self._call_begin_fit,
            "local_counts": self._call_local_counts,
            "before_update": self._call_before_update,
            "describe_state": self._call_describe_state,
        }
        for name, call in callers.items():
            is_overridden = getattr(type(check), name) is not getattr(Feature, name)
            if is_overridden:
                setattr(self, name, partial(call, getattr(check, name)))

    def _call_begin_fit(self, hook: Callable[[], Any]) -> Any:
        return self._containment.call_together(_listed, hook, default=())

    def _call_local_counts(self, hook: Callable[[Step], Any], step: Step) -> Any:
        return self._containment.call(hook, step, default=self._check.counts_after_failure)

    def _call_step_hook(self, hook: Callable[[Step], Any], step: Step) -> Any:
        is_due = self._check.is_due
        return self._containment.call_step_hook(is_due, (step, step.verdict), _listed, hook, step, default=())

    def _call_describe_state(self, hook: Callable[..., None], point: RestorePoint, is_checkpoint: bool) -> None:
        """Let the check describe a copy of the point, which counts only if it has done so on every rank."""
        described = copy.copy(point)
        self._containment.call_together(hook, described, is_checkpoint)
        if self._containment.is_on:
            point.is_stable = described.is_stable

    def _call_before_update(
        self, hook: Callable[..., Decision], step: Step, verdict: Verdict, decision: Decision
    ) -> Decision:
        is_due = self._check.is_due
        return self._containment.call_step_hook(
            is_due, (step, verdict), hook, step, verdict, decision, default=decision
        )


class ContainedEvalCheck(EvalFeature):
    """Builds a check for one evaluator's pass, and stands in for it. The ranks learn of an error at the pass's end."""

    def __init__(self, run: EvalRun, name: str, construct: Callable[[EvalRun, Containment], EvalFeature]) -> None:
        self._containment = Containment(name, run.ranks, run.notices, run.options.show_text)
        self._check = self._containment.call(construct, run, self._containment, default=EvalFeature())

    def check_batch(self) -> None:
        self._containment.call(self._check.check_batch)

    def before_forward(self) -> None:
        self._containment.call(self._check.before_forward)

    def after_forward(self) -> None:
        self._containment.call(self._check.after_forward)

    def end(self) -> Iterable[Incident]:
        return self._containment.call_together(_listed, self._check.end, default=())
