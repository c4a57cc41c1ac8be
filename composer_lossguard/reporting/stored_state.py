"""The guard's state in a checkpoint: named sections, each with one owner. Older formats are migrated."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Protocol

from composer_lossguard.errors import SetupError

FORMAT = 4
Sections = dict[str, dict[str, Any]]


class Stateful(Protocol):
    """What a checkpoint can hold."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Stored:
    """A dataclass of plain values with one owner. A field that a checkpoint lacks keeps its default."""

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # In place, because others hold on to the object.
        vars(self).update(vars(type(self)(**copy.deepcopy(state))))


def _guard_format_1(state: dict[str, Any]) -> Sections:
    counters = dict(state["counters"])
    records = {
        key: counters.pop(key) for key in ("incidents", "recent_incidents", "saved_batches", "transients_by_host")
    }
    rollbacks = counters.pop("rollbacks")
    del counters["divergence_rollback_at"]  # it said whether a jump was the data's, which probes tell now
    logbook = {"rollbacks": rollbacks, "spent": rollbacks}
    return {
        "budgets": counters,
        "curves": {**state["curves"], "age": counters["steps_taken"]},
        "logbook": {**logbook, "rise_began": counters["steps"]},
        "records": {**records, "is_from_first_release": True},
    }


def _monitor_format_1(state: dict[str, Any]) -> Sections:
    return {"routers": {"streaks": state["streaks"]}, "records": {"is_from_first_release": True}}


def _guard_format_2(sections: Sections) -> Sections:
    """Recovery became a state machine, and each monitor got a section of its own."""
    budgets = {_RENAMED.get(key, key): x for key, x in sections["budgets"].items() if key != "noise_streak"}
    curves, log, rate = dict(sections["curves"]), sections["logbook"], sections.get("rate", {})
    health, signs = sections.get("health", {}), curves.pop("signs", {})
    if (trend := curves.get("trend")) and trend["start"] is not None:
        curves["trend"] = {**trend, "has_fallen": trend["best"] < 0.95 * trend["start"]}
    age_lag = budgets["steps_taken"] - curves["age"]
    checkpoints = [
        {_RENAMED.get(key, key): x for key, x in point.items()}
        | {"age": max(0, point["steps_taken"] - age_lag), "peak_lr": point["rate"]}
        for point in sections.get("fallbacks", {}).get("checkpoints", [])
    ]
    kept = ("rollbacks", "spent", "undone_steps", "calm_steps", "restored_step", "is_diverged")
    return {
        "budgets": budgets,
        "curves": curves,
        "signs": {_RENAMED.get(key, key): x for key, x in signs.items()},
        "recovery": {key: log[key] for key in kept if key in log}
        | {"calm_at": log["rise_began"], "rolled_back_at": log.get("taken_at_rollback") or None},
        "lr": {key: rate[key] for key in ("cap", "scale", "warm_up", "warm_up_left") if key in rate}
        | {"peak": rate.get("highest", 0.0), "current": [0.0, *rate.get("recent", [])][-1]},
        "restore_points": {"checkpoints": checkpoints},
        "monitors": {"reported": health.get("said", [])},
        "broken_resume": {"optimized": health.get("optimized")},
        "label_leak": {"tested_at": health.get("leak_tested_at", math.inf)},
        "duplicate_data": sections.get("served", {}),
        "records": {**sections["records"], "recent_rollbacks": log.get("tried", [])},
    }


def _guard_format_3(sections: Sections) -> Sections:
    """Drop the recovery state machine's position. A run that was under suspicion gathers its evidence anew."""
    obsolete = {"state", "pending", "next_test_at", "baseline_at", "calm_lr", "lr_jumped_at"}
    obsolete |= {"edited_at", "harmless_edits", "restored_step", "futile_cuts"}
    recovery = {key: value for key, value in sections["recovery"].items() if key not in obsolete}
    if sections["recovery"].get("state") == "odd_data":
        recovery["harder_since"] = sections["recovery"]["pending"]["began"]
    return {**sections, "recovery": recovery}


_RENAMED = {
    "tallied_rows": "recent_rows",
    "tallied_drops": "recent_drops",
    "has_said_share": "has_reported_drops",
    "rate": "lr",
    "said": "reported",
}
_FROM_FORMAT_1 = {"loss_guard": _guard_format_1, "moe_monitor": _monitor_format_1}
_FROM_FORMAT_2 = {"loss_guard": _guard_format_2}
_FROM_FORMAT_3 = {"loss_guard": _guard_format_3}


class StoredState:
    """One callback's state. A field that is new to a section needs a default, and any other change a new FORMAT."""

    def __init__(self, callback: str, owners: Mapping[str, Stateful]) -> None:
        self._callback, self._owners = callback, owners
        self._initial = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"version": FORMAT, "sections": {name: owner.state_dict() for name, owner in self._owners.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version = state.get("version", 0)
        if version not in range(1, FORMAT + 1):
            raise SetupError(
                f"the checkpoint holds {self._callback} state of version {version!r}, which this release cannot "
                "read. Upgrade composer-lossguard"
            )
        sections = _FROM_FORMAT_1[self._callback](state) if version == 1 else state["sections"]
        if version < 3:
            sections = {name: {k: x for k, x in part.items() if k != "version"} for name, part in sections.items()}
            sections = _FROM_FORMAT_2.get(self._callback, dict)(sections)
        if version < 4:
            sections = _FROM_FORMAT_3.get(self._callback, dict)(sections)
        for name, fields in sections.items():
            self._owners[name].load_state_dict(fields)

    def forget(self) -> None:
        """Go back to the state of a new run."""
        self.load_state_dict(self._initial)
