"""What each preset sets. A key that the user writes overrides it."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "unattended": {
        "replay": "retry",
        "spikes": {"action": "clip"},
        "rollback": {"max_rollbacks": 8, "interval": 50, "lr_factor": 0.25, "max_steps_undone": 2000},
        "rows": {"action": "drop"},
    },
}
