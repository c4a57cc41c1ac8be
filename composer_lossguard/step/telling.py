"""Turns a finished step into incidents and metrics, with its rows' samples and text."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from composer_lossguard.data.fingerprints import real_tokens
from composer_lossguard.hosts.composer import TOTAL_KEY
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import MAX_DETAILS, Detail, Incident
from composer_lossguard.step import messages as accounts
from composer_lossguard.step.attempt import Step
from composer_lossguard.step.rows import row_losses
from composer_lossguard.step.tokens.details import decoded
from composer_lossguard.utils.batches import token_ids

if TYPE_CHECKING:
    from composer_lossguard.step.fit import Fit

_WORST_ROWS, _TOKENS_SHOWN = 3, 48


class Telling:
    def __init__(self, fit: "Fit") -> None:
        self._fit = fit

    def name_rows(self, step: Step, details: Sequence[Detail]) -> list[Detail]:
        """Add the sample and the text to each detail that has a row."""
        fit, named = self._fit, [dict(detail) for detail in details[:MAX_DETAILS]]
        for detail in named:
            if "row" in detail and token_ids(step.original) is not None:
                with fit.reporter.only_warning("find a row's sample in the dataset"):
                    tokens = real_tokens(step.original, detail["row"])[detail.get("position", 0) :][:_TOKENS_SHOWN]
                    if "id" not in detail and (text := decoded(tokens.tolist(), fit.tokens.vocabulary)):
                        detail["text"] = text
                    detail.update(fit.samples.name(step.original, detail, *fit.place_in_data))
        return named

    def incidents_of(self, step: Step) -> list[Incident]:
        """The one that decided the step comes last."""
        decision, found, options = step.decision, step.findings.incidents, self._fit.policy.options
        reasons = {Action.REPLACE: "stand-ins were used", Action.WARN: "stand-ins were used"}
        incidents = [
            found[cause].decided(step.number, action, reasons.get(action, "")) for cause, action in decision.asides
        ]
        if share := self._fit.policy.budgets.lasting_drop_share():
            text = f"{share:.0%} of all rows are being dropped. So many usually means data made with another tokenizer"
            incidents.append(Incident(Cause.BAD_ROW, text, batch=step.number, is_urgent=True))
        if decision.cause is Cause.SPIKE:
            incident = self._spike(step)
        elif decision.cause is Cause.SCALE_COLLAPSE:
            incident = accounts.of_scale_collapse(step.findings.heard, options.min_loss_scale)
        elif decision.cause:
            incident = found[decision.cause]
        else:
            return incidents
        return [*incidents, incident.decided(step.number, decision.action, decision.reason)]

    def _spike(self, step: Step) -> Incident:
        fit, ranks = self._fit, self._fit.ranks
        rows = self._worst_rows(step) if fit.policy.spike_opens_episode(step.decision) else []
        own = [{"rank": ranks.rank, "host": ranks.hostname, **row} for row in rows]
        heard = ranks.gather(((ranks.hostname, float(step.attempt.logged_losses[TOTAL_KEY])), own))
        worst = sorted((row for _, rows in heard for row in rows), key=lambda row: -row["loss"])[:_WORST_ROWS]
        if worst:  # reading the dataset is left to the ranks whose rows these are
            named = ranks.gather(self.name_rows(step, [row for row in worst if row["rank"] == ranks.rank]))
            worst = sorted((row for rows in named for row in rows), key=lambda row: -row["loss"])
        return accounts.of_spike(step.decision, [loss for loss, _ in heard], worst)

    def _worst_rows(self, step: Step) -> list[Detail]:
        fit, plan = self._fit, step.attempt.plan
        settings = fit.policy.options.tokens.ignore_index, fit.tokens.vocabulary.shifts_labels
        each = fit.probe.each(
            plan.microbatches, lambda batch, outputs: row_losses(fit.train_state.model, batch, outputs, *settings)
        )
        losses = {
            row: x
            for at, values in enumerate(each or [])
            for row, x in zip(plan.rows_of(at), values, strict=False)
            if math.isfinite(x)
        }
        return [{"row": row, "loss": losses[row]} for row in sorted(losses, key=lambda row: -losses[row])[:_WORST_ROWS]]

    def record(self, step: Step, incidents: list[Incident], scheduled_rate: float, cut: float) -> None:
        """Once per batch, however often it was attempted. A halt is raised from here."""
        reporter, policy, evidence = self._fit.reporter, self._fit.policy, step.findings.evidence
        lr_scale = policy.options.lr_scale * cut
        metrics = {
            "skipped": int(step.decision.action.abandons_step),
            "skipped_total": policy.budgets.skipped_total,
            "dropped_rows_total": policy.budgets.dropped_rows_total,
            "grad_norm": evidence.grad_norm,
            "rollbacks": policy.course.logbook.rollbacks,
            "lr_scale": lr_scale,
        }
        reporter.metrics({**metrics, "overflow": int(step.decision.overflow)} if step.is_scaled else metrics)
        reporter.step(step.number, evidence.loss, evidence.grad_norm, scheduled_rate * lr_scale)
        for incident in incidents:
            reporter.incident(incident)
