"""The state of one step, and of one attempt at it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from composer_lossguard.agreement.accounts import Detail
from composer_lossguard.checks.loss import LossRecord
from composer_lossguard.checks.tokens.batch import TokenFindings
from composer_lossguard.checks.trace import Tracer
from composer_lossguard.policy.policy import Decision, Evidence
from composer_lossguard.records.incidents import Account, Incident


@dataclass(frozen=True)
class Findings:
    """The agreed result of an attempt."""

    evidence: Evidence
    account: Account | None = None
    tokens: Account | None = None
    """Bad tokens that were replaced, or that a graver fault overshadows."""


@dataclass
class Attempt:
    """One run through all microbatches. A replay, SAM, LBFGS and running out of memory each make more."""

    microbatches: Sequence[Any]
    logged_losses: dict[str, Tensor]
    is_first_closure: bool
    tracer: Tracer | None = None
    losses: LossRecord = field(default_factory=LossRecord)
    errors: list[Detail] = field(default_factory=list)
    has_no_tokens: bool = False
    """Composer counted no supervised token on any rank."""
    backward_is_spared: bool = False
    clipping_norm: Tensor | None = None
    own_norm: float = 0.0
    findings: Findings | None = None


@dataclass
class Step:
    batch: int
    scaled: bool
    """Whether an fp16 loss scaler is at work."""
    tokens: TokenFindings
    microbatches: Sequence[Any] | None = None
    logged_losses: dict[str, Tensor] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Evidence)
    decision: Decision = field(default_factory=Decision)
    incident: Incident | None = None
    replaced_tokens: Incident | None = None


class StepAbandoned(Exception):
    """Carries every rank from the verdict past the optimizer. It never leaves the guard."""
