"""The recovery machine alone, with no torch, through random histories of a simulated run."""

import json
import math
import random
from dataclasses import dataclass, replace

import pytest

from composer_lossguard.monitors.signs import Signs
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.recovery.comparison import Comparison
from composer_lossguard.recovery.lr_backoff import LRBackoff
from composer_lossguard.recovery.machine import RecoveryMachine
from composer_lossguard.recovery.states import TRANSITIONS, Blame, RecoveryState, StepResult, Symptom
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.stored_state import StoredState
from composer_lossguard.step.policy import Evidence, StepPolicy
from composer_lossguard.step.restore_points import RestorePoint

DATA_EVENTS = ("harder data", "one hard batch", "no labels", "nan data")
OUTSIDE_EVENTS = ("edited weights", "nan weights")
EVENTS = (*DATA_EVENTS, *OUTSIDE_EVENTS, "bad update", "rate jumps", "probe fails", "restore fails")


@dataclass
class Trained:
    step: int
    hardness: float
    loss: float


class SimulatedRun:
    """The loss is 2, plus how hard the data is, plus the harm in the weights. A rate above 1 adds harm."""

    def __init__(self, options, events, length=120, harm_per_step=0.0):
        self.options, self.events = GuardOptions(**options), events
        self.length, self.harm_per_step = length, harm_per_step
        self.harm = self.hardness = 0.0
        self.lr, self.bad_until, self.bad_cause, self.failing = 0.5, 0, None, set()
        self.trained, self.saved, self.outcomes = [], {}, []
        self.build()
        self.snapshot()

    def build(self):
        self.policy = StepPolicy(self.options)
        self.policy.run_length = self.length
        self.machine = machine = RecoveryMachine(self.policy, Signs())
        machine.begin_fit(self, self.restore)
        owners = {
            "budgets": self.policy.budgets,
            "curves": self.policy.curves,
            "memory": machine.memory,
            "lr": machine.lr,
        }
        self.stored = StoredState("loss_guard", owners)

    def save_and_load(self):
        state, snapshots = json.dumps(self.stored.state_dict()), self.machine.points.snapshots
        self.build()
        self.stored.load_state_dict(json.loads(state))
        self.machine.points.snapshots = snapshots

    def snapshot(self):
        budgets, curves, machine = self.policy.budgets, self.policy.curves, self.machine
        place = budgets.steps, budgets.steps, budgets.steps_taken, curves.age
        point = RestorePoint(*place, curves.trend.level, machine.lr.current, machine.lr.peak, machine.is_settled)
        if machine.points.add_snapshot(point, 2, machine.remedies.furthest_back):
            self.saved[point] = self.harm, curves.state_dict()

    def run(self, reloads_at=()):
        for step in range(self.length):
            if step in reloads_at:
                self.save_and_load()
            if self.step(step) is Action.HALT and not self.options.dry_run:
                break
        return self

    def step(self, step):
        event, size = self.events.get(step, (None, 0))
        self.failing = {event}
        self.hardness += size if event == "harder data" else 0
        self.harm += {"edited weights": size, "bad update": size, "nan weights": math.inf}.get(event, 0)
        self.lr *= 20 if event == "rate jumps" else 1
        if event in ("no labels", "nan data"):
            self.bad_until = step + 10 * size
            self.bad_cause = Cause.EMPTY_BATCH if event == "no labels" else Cause.NONFINITE_LOSS
        hardness = self.hardness + (size if event == "one hard batch" else 0)
        loss = 2 + hardness + self.harm + 0.02 * math.sin(step**2)
        faults = {self.bad_cause} if step < self.bad_until else set()
        faults |= {Cause.NONFINITE_STATE, Cause.NONFINITE_LOSS} if self.harm == math.inf else set()
        evidence = Evidence(frozenset(faults), loss, 1.0, self.lr, has_edited_weights=event in OUTSIDE_EVENTS)
        decision = self.policy.decide(evidence)
        self.policy.commit(evidence, decision)
        if decision.is_sound:
            self.trained.append(Trained(step, hardness, loss))
        if decision.is_taken:
            self.harm += self.harm_per_step + 0.05 * max(0, self.lr * self.machine.lr.factor(self.lr) - 1)
        outcome = self.machine.after_step(StepResult(evidence, decision, self.length - step - 1, True))
        if outcome:
            self.outcomes.append((step, outcome))
        is_quiet = decision.cause is None and not self.machine.symptoms.is_far_up and self.harm < math.inf
        if is_quiet and (step + 1) % self.options.rollback.interval == 0:
            self.snapshot()
        return outcome.action if outcome and outcome.action is not Action.TAKE else decision.action

    def having(self, action):
        return [(step, outcome) for step, outcome in self.outcomes if outcome.action is action]

    @property
    def cuts(self):
        return [outcome for _, outcome in self.outcomes if outcome.lowered_lr_from is not None]

    @property
    def story(self):
        return [
            (step, x.action, x.blame, x.restored and x.restored.step, x.lowered_lr_from) for step, x in self.outcomes
        ]

    def compare(self, before_step, point):
        old = [x for x in self.trained if x.step < before_step][-6:] or self.trained[:1]
        new = [x for x in self.trained if x.step >= before_step and x not in old][-6:]

        def losses(harm):
            return [[2 + x.hardness + harm + 0.01 * math.sin(x.step + harm) for x in part] for part in (old, new)]

        earlier = losses(self.saved[point][0]) if point else ()
        seen = Comparison(2.0, [x.loss for x in old], [x.loss for x in new], *losses(self.harm), *earlier)
        return None if "probe fails" in self.failing else seen

    def gap_before_update(self):
        return 0.0

    def has_learnt_from(self, first_step, last_step):
        return True

    def blame_for_nan(self, points):
        return Blame.DATA, None

    def restore(self, point):
        if "restore fails" in self.failing:
            return False
        self.harm, curves = self.saved[point]
        self.policy.curves.load_state_dict(curves)
        self.trained = [x for x in self.trained if x.step <= point.step]
        return True


def draw(seed, kinds=EVENTS, **options):
    chance = random.Random(seed)
    rollback = {
        "max_rollbacks": chance.choice([0, 1, 3, 8]),
        "interval": chance.choice([5, 20]),
        "lr_factor": chance.choice([0.25, 0.25, 1]),
        "max_steps_undone": chance.choice([None, 10, 40]),
    }
    settings = {
        "rollback": rollback,
        "spikes": {"action": chance.choice(["warn", "skip", "clip", "ignore"]), "window": 16},
        "divergence": chance.choice(["warn", "warn", "raise", "ignore"]),
        "max_consecutive_skips": chance.choice([2, 10]),
        **options,
    }
    steps = chance.sample(range(90), chance.randrange(1, 7))
    return SimulatedRun(settings, {at: (chance.choice(kinds), chance.choice([0.1, 0.5, 3])) for at in steps}, 90)


def seeds(count, parts=4):
    return pytest.mark.parametrize("seeds", [range(part, count, parts) for part in range(parts)], ids=str)


@seeds(1600)
def test_it_stays_within_its_limits_and_cuts_only_for_damage_that_it_has_seen(seeds):
    for seed in seeds:
        run = draw(seed).run()
        limits, rollbacks = run.options.rollback, run.having(Action.ROLLBACK)
        assert run.machine.memory.spent <= limits.max_rollbacks, seed
        assert all(x.steps_undone <= (limits.max_steps_undone or math.inf) for _, x in rollbacks), seed
        assert all(x.blame is Blame.WEIGHTS for x in run.cuts) and (run.cuts or not run.machine.lr.is_cut), seed
        assert limits.lr_factor < 1 or not run.cuts, seed
        assert (run.machine.state is RecoveryState.HALTED) == bool(run.having(Action.HALT)), seed


@seeds(600)
def test_data_never_costs_a_rollback_and_damage_from_outside_never_a_cut(seeds):
    for seed in seeds:
        assert not draw(seed, DATA_EVENTS).run().having(Action.ROLLBACK), seed
        assert not draw(seed, OUTSIDE_EVENTS).run().cuts, seed


@seeds(400)
def test_a_save_and_a_load_change_nothing(seeds):
    for seed in seeds:
        assert draw(seed).run(reloads_at=range(seed % 7, 90, 7)).story == draw(seed).run().story, seed


@seeds(400)
def test_a_dry_run_changes_nothing(seeds):
    for seed in seeds:
        run = draw(seed, action="warn").run()
        assert not run.machine.lr.is_cut and run.machine.memory.rollbacks == 0 and run.policy.budgets.steps == 90, seed


PRESET = {"preset": "unattended", "spikes": {"window": 16}, "rollback": {"interval": 10}}


@pytest.mark.parametrize("harm_per_step", [0.1, 0.5, 5])
def test_damage_that_no_remedy_cures_ends_the_run_with_the_rate_cleared(harm_per_step):
    run = SimulatedRun(PRESET, {}, length=2000, harm_per_step=harm_per_step).run()
    assert run.machine.state is RecoveryState.HALTED and len(run.having(Action.ROLLBACK)) <= 4
    assert run.machine.memory.is_lr_cleared and not run.machine.lr.is_cut


def test_a_rate_that_jumps_is_cut_once():
    run = SimulatedRun(PRESET, {45: ("rate jumps", 0)}, length=400).run()
    assert len(run.cuts) == len(run.having(Action.ROLLBACK)) == 1 and run.harm == 0
    assert run.machine.state is RecoveryState.HEALTHY


def test_mild_damage_is_given_time_to_heal_and_is_then_undone_without_a_cut():
    run = SimulatedRun(PRESET, {45: ("bad update", 0.2)}).run()
    ((step, rollback),) = run.having(Action.ROLLBACK)
    assert step >= 45 + 15 and rollback.restored.step == 40 and not run.cuts


def test_every_state_can_be_reached_and_left():
    assert set(TRANSITIONS.values()) == {state for state, _ in TRANSITIONS} == set(RecoveryState)


def test_a_cut_at_a_trough_or_without_proof_does_not_cap_the_rest_of_the_schedule():
    at_a_trough, in_a_warm_up = LRBackoff(), LRBackoff()
    at_a_trough.cut(0.25, 0.001, RestorePoint(900, 900, age=900, lr=0.001, peak_lr=1.0), run_length=4)
    in_a_warm_up.cut(0.25, None, RestorePoint(0, 0), run_length=4)
    assert at_a_trough.factor(1.0) == in_a_warm_up.factor(1.0) == 0.25


@pytest.mark.parametrize(("spread", "is_worse"), [(0.005, True), (0.2, False)])
def test_damage_of_two_percent_is_seen_where_the_data_allows(spread, is_worse):
    chance = random.Random(0)
    earlier = [chance.uniform(1, 3) for _ in range(12)]
    current = [loss + 0.04 + chance.gauss(0, spread) for loss in earlier]
    seen = Comparison(2.0, earlier[:6], current[6:], current[:6], current[6:], earlier[:6], earlier[6:])
    assert seen.is_worse == is_worse


def test_a_schedule_that_climbs_past_the_cap_decays_and_a_level_one_stays():
    def last_lr(schedule):
        lr = LRBackoff()
        lr.cut(0.25, 1.0, RestorePoint(0, 0), run_length=4)
        for step in range(100):
            lr.advance(schedule(step), steps_left=99 - step)
        return lr.current

    assert last_lr(lambda step: 1 + step) < 0.01 and last_lr(lambda step: 1.0) > 0.24
    assert last_lr(lambda step: min(1.0, (step + 1) / 5)) > 0.23, "a warm-up costs next to nothing"


class NoisyProbes(SimulatedRun):
    """Until step 55 its microbatches disagree so much that small damage is within the standard error."""

    def compare(self, before_step, point):
        seen = super().compare(before_step, point)
        noisy = [loss + 0.6 * (-1) ** at for at, loss in enumerate(seen.current_old)]
        return replace(seen, current_old=noisy) if point and self.trained[-1].step < 55 else seen


def test_damage_that_is_still_within_the_noise_does_not_become_the_baseline():
    run = NoisyProbes({**PRESET, "spikes": "off"}, {45: ("bad update", 0.15)}).run()
    assert not any(outcome.is_new_baseline for _, outcome in run.outcomes) and run.harm == 0


def test_a_run_whose_loss_never_fell_is_cut_deeper_than_one_that_had_learnt():
    def cap(first_harm):
        run = SimulatedRun({**PRESET, "rollback": {"interval": 500}}, {}, length=400)
        run.lr, run.harm = 1.2, first_harm
        run.events = {3: ("bad update", -first_harm)}
        return run.run().machine.lr.cap

    assert cap(0) == pytest.approx(1.2 / 16) and cap(1) == pytest.approx(1.2 / 4)


def test_a_run_that_was_rolled_back_does_not_end_with_worse_weights_than_it_has_to_hand():
    run = SimulatedRun({**PRESET, "spikes": "off"}, {25: ("nan weights", 0), 117: ("bad update", 0.06)}).run()
    step, last = run.having(Action.ROLLBACK)[-1]
    assert (step, last.suspicion.symptom, run.harm) == (119, Symptom.LAST_STEP, 0) and not run.cuts


class UnexplainedRise(SimulatedRun):
    """The loss rises mildly at step 45, which no probe can explain. From `diverges_at` it climbs ever faster."""

    def __init__(self, diverges_at, **rollback):
        climb = {diverges_at + step: ("bad update", 0.002 * step) for step in range(40)}
        options = {**PRESET, "spikes": {"threshold": 1000}, "rollback": {"interval": 10, **rollback}}
        super().__init__(options, {45: ("bad update", 0.15), **climb}, length=600)

    def compare(self, before_step, point):
        return super().compare(before_step, point) if self.harm > 1 else None


@pytest.mark.parametrize("at", [100, 150, 200, 250])
def test_a_divergence_after_a_long_mild_rise_is_tested_at_once_and_undone_with_it(at):
    step, rollback = UnexplainedRise(at).run().having(Action.ROLLBACK)[0]
    assert step < at + 40 and rollback.restored.step == 40


def test_where_the_start_of_a_rise_is_out_of_reach_the_oldest_better_snapshot_serves():
    run = UnexplainedRise(200, max_steps_undone=100).run()
    assert run.having(Action.ROLLBACK)[0][1].restored.step > 45 and not run.having(Action.HALT)


def test_a_cut_that_the_user_lifts_does_not_come_back_when_later_cuts_are_taken_back():
    run = SimulatedRun(PRESET, {}, length=2000, harm_per_step=0.5)
    run.machine.lr.set_cut(0.25)  # for damage long ago
    steps = iter(range(run.length))
    while not run.cuts:
        run.step(next(steps))
    run.machine.remedies.lift_cuts()
    while run.step(next(steps)) is not Action.HALT:
        pass
    assert run.machine.memory.is_lr_cleared and not run.machine.lr.is_cut
