"""The guard's state in a checkpoint: named sections, each with one owner and a version of its own."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from composer_lossguard.errors import SetupError

FORMAT = 2
Sections = dict[str, dict[str, Any]]


class Owner(Protocol):
    @property
    def VERSION(self) -> int: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


# (section, version) -> the section's state at the next version. A new field with a default needs no entry.
MIGRATIONS: dict[tuple[str, int], Callable[[dict[str, Any]], dict[str, Any]]] = {}


def _guard_format_1(state: dict[str, Any]) -> Sections:
    counters = dict(state["counters"])
    records = {
        key: counters.pop(key) for key in ("incidents", "recent_incidents", "saved_batches", "transients_by_host")
    }
    rollbacks = counters.pop("rollbacks")
    # It marked a rollback whose jump would be put down to the data if it came again. Experiments tell that now.
    logbook = {"rollbacks": rollbacks, "spent": rollbacks, "probation_until": counters.pop("divergence_rollback_at")}
    return {
        "budgets": counters,
        "curves": {**state["curves"], "age": counters["steps_taken"]},
        "logbook": {**logbook, "rise_began": counters["steps"]},
        "records": {**records, "is_from_first_release": True},
    }


def _monitor_format_1(state: dict[str, Any]) -> Sections:
    return {"routers": {"streaks": state["streaks"]}, "records": {"is_from_first_release": True}}


_FROM_FORMAT_1 = {"loss_guard": _guard_format_1, "moe_monitor": _monitor_format_1}


class StoredState:
    def __init__(self, callback: str, owners: Mapping[str, Owner]) -> None:
        self._callback, self._owners = callback, owners
        self.was_loaded = False

    def state_dict(self) -> dict[str, Any]:
        sections = {name: {"version": owner.VERSION, **owner.state_dict()} for name, owner in self._owners.items()}
        return {"version": FORMAT, "sections": sections}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._require("state", state.get("version"), FORMAT)
        sections = _FROM_FORMAT_1[self._callback](state) if state["version"] == 1 else state["sections"]
        for name, stored in sections.items():
            fields = dict(stored)
            version, owner = fields.pop("version", 1), self._owners.get(name)
            self._require(f"section {name!r}", version, owner.VERSION if owner else 0)
            assert owner is not None
            for step in range(version, owner.VERSION):
                fields = MIGRATIONS[name, step](fields)
            owner.load_state_dict(fields)
        self.was_loaded = True

    def _require(self, what: str, version: Any, newest: int) -> None:
        if version not in range(1, newest + 1):
            raise SetupError(
                f"the checkpoint holds {self._callback} {what} of version {version!r}, which this release cannot "
                "read. Upgrade composer-lossguard"
            )
