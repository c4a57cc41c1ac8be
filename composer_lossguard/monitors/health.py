"""Looks for the faults that make no NaN, when the policy's `Health` says that it is time. It only observes."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from composer import State

from composer_lossguard.hosts.transformers import is_encoder_decoder, logits_of
from composer_lossguard.monitors import label_leak as leak
from composer_lossguard.monitors import rules
from composer_lossguard.monitors.not_training import ProgressCheck
from composer_lossguard.monitors.replica_drift import checksums
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.batches import copy_to_host, row_count
from composer_lossguard.utils.tensors import bounds, tensors_in
from composer_lossguard.utils.text import listed, named_ranks

if TYPE_CHECKING:
    from composer_lossguard.step.fit import Fit

_LEAK_TRIALS = 8
_BATCHES_COMPARED = 8


class HealthWatch:
    def __init__(self, fit: "Fit", state: State) -> None:
        self._fit, self._ranks, self._state, policy = fit, fit.ranks, state, fit.policy
        self._rules = rules.Health(policy.options.health, policy.health_log, policy.curves.trend)
        self.is_on = policy.options.health.action != "ignore"
        self._progress = ProgressCheck(fit.train_state) if self._rules.heeds(Cause.NOT_TRAINING) else None
        self._contents: deque[int] = deque(maxlen=_BATCHES_COMPARED)
        # SAM moves each rank's weights by that rank's own gradient and back, which rounds differently on each.
        self._has_replicas = self._ranks.count > 1 and len(fit.train_state.optimizers) == 1
        self._is_resumed = self._has_judged_moves = False

    def _tell(self, incident: Incident, batch: int, key: str = "") -> None:
        policy = self._fit.policy
        if self._rules.heeds(incident.cause, key):
            self._rules.note_said(incident.cause, key)
            self._fit.reporter.incident(incident.decided(batch, policy.answer(policy.options.health.action)))

    def begin_fit(self, is_resumed: bool) -> None:
        policy = self._fit.policy
        self._is_resumed = is_resumed and self._fit.batch_number > 0 and policy.is_first_fit
        policy.is_first_fit = False
        if self._is_resumed and self._rules.heeds(Cause.BROKEN_RESUME):
            now, saved = self._count_optimized(), policy.health_log.optimized
            keeps_state = any("betas" in group or group.get("momentum") for group in self._fit.train_state.groups)
            if now < saved if saved is not None else keeps_state and not now:
                before = (
                    "though the run has taken steps" if saved is None else f"and at the save it had state for {saved}"
                )
                text = f"after the load, the optimizer has state for {now} parameters, {before}"
                detail = {"part": "optimizer state", "now": now, "before": saved}
                self._tell(Incident(Cause.BROKEN_RESUME, text, details=[detail]), self._fit.batch_number)

    def before_save(self) -> None:
        if self.is_on:
            self._fit.policy.health_log.optimized = self._count_optimized()

    def _count_optimized(self) -> int:
        """Parameters whose optimizer state is not all zeros on some rank."""
        found = [
            (index, tensor)
            for optimizer in self._fit.train_state.optimizers
            for index, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"])
            for key, tensor in tensors_in(optimizer.state.get(parameter, {}))
            if key != "step"
        ]
        extremes = bounds([tensor for _, tensor in found])
        return len(
            set().union(
                *self._ranks.gather({index for (index, _), pair in zip(found, extremes, strict=True) if any(pair)})
            )
        )

    def end_batch(self) -> None:
        fit, step = self._fit, self._fit.step
        if not self.is_on:
            return
        self._contents.append(step.content)
        epoch, batches_done = fit.place_in_data
        if step.findings.content and (
            pairs := fit.policy.served.observe(epoch, batches_done - 1, step.number, step.findings.content)
        ):
            again, first = (listed(batches) for batches in zip(*pairs, strict=True))
            text = f"batches {again} were served before in this epoch, as batches {first}"
            details = [{"batch": new, "same_as": old} for new, old in pairs]
            self._tell(Incident(Cause.DUPLICATE_DATA, text, details=details), step.number)
        if step.decision.action.abandons_step or step.decision.overflow:
            return
        terms = {key.removeprefix("loss/train/"): value for key, value in self._state.total_loss_dict.items()}
        self._rules.observe(terms, fit.policy.course.rate.current)
        if self._progress:
            self._progress.after_step(fit.gradients.count, self._rules.steps % 10 == 0)
        if self._is_resumed and (levels := self._rules.loss_after_resume()):
            text = f"after the load, the loss is {levels[0]:.4g}, and the run left off at {levels[1]:.4g}"
            self._tell(
                Incident(Cause.BROKEN_RESUME, text, details=[{"part": "loss", "now": levels[0], "before": levels[1]}]),
                step.number,
            )
        if self._rules.is_due:
            for key, incident in self._not_training():
                self._tell(incident, step.number, key)
            looks = {
                Cause.REPLICA_DRIFT: self._replica_drift,
                Cause.DUPLICATE_DATA: self._shared_batches,
                Cause.FLAT_LOSS: self._flat_loss,
                Cause.LABEL_LEAK: self._label_leak,
            }
            for cause, look in looks.items():
                if self._rules.heeds(cause) and (found := look()):
                    self._tell(found, step.number)

    def _not_training(self) -> Iterator[tuple[str, Incident]]:
        if self._progress is None:
            return
        if not self._has_judged_moves and self._rules.steps >= self._rules.window and not self._rules.is_warming_up:
            own, self._has_judged_moves = self._progress.finish(), True
        elif self._rules.steps <= self._rules.window or self._ranks.total(
            self._progress.longest_without >= self._rules.patience
        ):
            own = self._progress.report(movement=False)
        else:
            return
        allows_unused = getattr(self._fit.train_state.wrapper, "find_unused_parameters", False)
        # Only names that some rank doubts are gathered in full.
        doubted = {
            x
            for x, share in own.items()
            if self._rules.fault_of(x, [share], allows_unused) and not self._rules.ignores(x)
        }
        if not (names := sorted(set().union(*self._ranks.gather(doubted)))):
            return
        heard = self._ranks.gather({name: own[name] for name in names if name in own})
        by_reason = defaultdict(list)
        for name in names:
            if reason := self._rules.fault_of(name, [said[name] for said in heard if name in said], allows_unused):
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
            yield f" {reason}", Incident(Cause.NOT_TRAINING, text, details=details)

    def _replica_drift(self) -> Incident | None:
        if not self._has_replicas:
            return None
        own = {
            key: value
            for key, value in checksums(self._fit.train_state.model).items()
            if not self._rules.ignores(key[0])
        }
        by_place = defaultdict(list)
        for (_, place), value in own.items():
            by_place[place].append(value)
        # One number for each piece. The names travel only when those differ.
        digests = [
            x for said in self._ranks.gather([(place, hash(tuple(x))) for place, x in by_place.items()]) for x in said
        ]
        self._has_replicas = len(dict(digests)) < len(digests)
        if len(dict(digests)) == len(set(digests)):
            return None
        copies: dict[tuple[str, tuple[int, ...]], dict[int, int]] = defaultdict(dict)
        heard = self._ranks.gather((self._ranks.hostname, own))
        for rank, (_, values) in enumerate(heard):
            for key, value in values.items():
                copies[key][rank] = value
        drifted = {name: by_rank for (name, _), by_rank in copies.items() if len(set(by_rank.values())) > 1}
        if not drifted:
            return None
        odd = {name: rules.odd_ranks(by_rank) for name, by_rank in drifted.items()}
        details = [
            {"parameter": name, **({"rank": x[0], "host": heard[x[0]][0]} if x else {})} for name, x in odd.items()
        ]
        ranks = sorted({rank for ranks in odd.values() for rank in ranks})
        who = (
            f"{named_ranks(ranks)}, on {heard[ranks[0]][0]}, differs from the majority"
            if ranks
            else "there is no majority to tell which is wrong"
        )
        return Incident(
            Cause.REPLICA_DRIFT,
            f"the ranks' copies of {listed([*map(repr, drifted)])} are not equal; {who}",
            ranks,
            details,
        )

    def _shared_batches(self) -> Incident | None:
        if self._ranks.count == 1 or self._rules.steps == 1:
            return None
        feed, batch, parallel = self._fit.feed, self._fit.step.batch, self._state.tp_config
        sampler, dataset = (getattr(feed.loader, name, None) for name in ("sampler", "dataset"))
        may_share = max(
            parallel.tensor_parallel_degree if parallel else 1,
            getattr(dataset, "replication", None) or 1,
            self._ranks.count // getattr(sampler, "num_replicas", self._ranks.count),
            round(row_count(batch) / (feed.samples_in(batch) or 1)),
        )
        heard = self._ranks.gather((list(self._contents), may_share))
        ranks = rules.sharing_ranks([contents for contents, _ in heard], max(allowed for _, allowed in heard))
        text = f"{named_ranks(ranks)} have read the same data in each of their last {len(self._contents)} batches"
        return Incident(Cause.DUPLICATE_DATA, text, ranks) if ranks else None

    def _flat_loss(self) -> Incident | None:
        if self._rules.steps < self._rules.window:
            return None
        logits = logits_of(self._fit.outputs)
        vocabulary = logits.shape[-1] if logits is not None and logits.ndim == 3 else None
        if flat := self._rules.flat_term(*self._ranks.broadcast((self._fit.repair.trained_terms, vocabulary))):
            term, level, problem = flat
            return Incident(
                Cause.FLAT_LOSS,
                f"loss term {term!r} is {level:.5g}, and {problem}",
                details=[{"term": term, "value": level}],
            )
        return None

    def _label_leak(self) -> Incident | None:
        fit, ignore_index = self._fit, self._fit.policy.options.tokens.ignore_index
        if not self._rules.wants_leak_test() or is_encoder_decoder(fit.train_state.model):
            return None
        self._rules.note_leak_test()
        microbatch = copy_to_host(fit.step.attempt.plan.microbatches[0])
        offset = leak.label_offset(microbatch, ignore_index)
        if self._ranks.total(offset is None) or offset is None:
            return None
        for trial in range(_LEAK_TRIALS):  # by chance, one trial on a small batch can look like a leak
            own, other = (fit.probe.loss([x]) for x in leak.random_text(microbatch, offset, ignore_index, trial))
            if not rules.sees_labels(own, other):
                return None
        text = (
            f"the model can see its labels: on random text, which nothing can predict, its loss is {own:.3g}, "
            f"against {other:.3g} with other random labels"
        )
        return Incident(
            Cause.LABEL_LEAK, text, details=[{"experiment": "random text", "own_labels": own, "other_labels": other}]
        )
