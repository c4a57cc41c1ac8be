"""Guards one evaluator's pass. The ranks compare notes once, at its end."""

from composer import State

from composer_lossguard.agreement import accounts
from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.checks.evaluation import EvalCheck, account_of, empty_metrics
from composer_lossguard.checks.tokens.batch import TokenFindings, token_check
from composer_lossguard.host.composer import composer_model
from composer_lossguard.host.transformers import shifts_labels
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.records.incidents import MAX_DETAILS, Account, Incident
from composer_lossguard.records.recorder import Recorder


class GuardedEvaluation:
    def __init__(self, options: GuardOptions, state: State, ranks: Ranks, recorder: Recorder) -> None:
        self._options, self._state, self._ranks, self._recorder = options, state, ranks, recorder
        model = composer_model(state)
        self._tokens = token_check(model, options.tokens)
        self._bad_tokens = TokenFindings()
        is_on = options.eval.action != "ignore"
        self._check = EvalCheck(options.tokens.ignore_index, shifts_labels(model)) if is_on else None

    def begin_batch(self) -> None:
        if self._tokens:
            self._state.batch, found = self._tokens.defuse(self._state.batch)
            self._bad_tokens.count += found.count
            self._bad_tokens.describers += found.describers[: MAX_DETAILS - len(self._bad_tokens.describers)]

    def before_forward(self) -> None:
        if self._check:
            self._check.before_forward(self._state.batch)

    def after_forward(self) -> None:
        if self._check:
            self._check.after_forward(self._state.outputs)

    def end(self) -> None:
        if not (self._check or self._tokens):
            return
        ranks, label = self._ranks, str(self._state.dataloader_label)
        count = int(self._bad_tokens.count)
        # On a GPU it is not known in time which batches to keep for their details.
        details = self._bad_tokens.details() or ([{"key": "a batch", "count": count}] if count else [])
        own = accounts.RankReport(ranks.rank, ranks.host, token_count=count)
        own.tokens = [{**detail, "evaluator": label} for detail in details[:MAX_DETAILS]]
        gathered = ranks.gather((own, self._check and self._check.report(self._state, ranks.rank, ranks.host)))
        if any(report.tokens for report, _ in gathered):
            found = accounts.of_tokens([report for report, _ in gathered])
            account = Account(f"in evaluator {label!r}, {found.text}", found.ranks, found.details)
            self._record("bad_token", account, self._options.tokens.action == "raise", "replace")
        checked = [report for _, report in gathered if report]
        for name in empty_metrics(checked):
            self._recorder.note(f"metric {name!r} of evaluator {label!r} is empty: it saw no samples")
        if nonfinite := account_of(label, checked):
            self._record("nonfinite_eval", nonfinite, self._options.eval.action == "raise", "warn")

    def _record(self, cause: str, account: Account, should_halt: bool, otherwise: str) -> None:
        batch = int(self._state.timestamp.batch)
        if should_halt and not self._options.dry_run:
            self._recorder.halt(Incident(batch, cause, "halt", account))
        self._recorder.incident(Incident(batch, cause, otherwise, account))
        self._recorder.flush()
