"""Builds the ranks and the reporter of a Trainer, for `loss_guard` and `moe_monitor`."""

from functools import partial
from pathlib import Path
from typing import Any

from composer import Logger, State
from composer.utils import format_name_with_dist

from composer_lossguard.hosts.composer import device_of, out_of_memory_handshake
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.savers import find_savers
from composer_lossguard.hosts.stores import find_stores
from composer_lossguard.reporting.reporter import IncidentCounts, IncidentReporter, Outlets
from composer_lossguard.utils.text import say


def ranks_of(state: State) -> Ranks:
    return Ranks(device_of(state), partial(out_of_memory_handshake, state))


def open_reporter(
    state: State, logger: Logger, ranks: Ranks, folder: str, counts: IncidentCounts, **more: Any
) -> IncidentReporter:
    name = format_name_with_dist(folder, str(state.run_name))
    path, outlets = Path(name).expanduser().absolute(), Outlets(logger.log_metrics, **more)
    if ranks.rank == 0:
        try:
            outlets.stores = find_stores(state, logger, find_savers(state, logger), path, name.strip("/"))
        except Exception as error:  # it would stop rank 0 alone
            say(f"the log stays on this node, because a place to copy it to failed: {error}")
    return IncidentReporter(path, str(state.run_name), int(state.timestamp.batch), ranks, counts, outlets)
