"""Keeps the microbatch that a fault began in, beside the log."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import save

from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.options.sections import SavedBatchOptions
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.utils.tensors import local_values, tensors_in


def save_bad_microbatch(
    incident: Incident,
    batch: int,
    microbatches: Sequence[Any],
    limits: SavedBatchOptions,
    ranks: Ranks,
    reporter: IncidentReporter,
) -> None:
    """Send the first offending microbatch to rank 0, which writes it, and name the file in the details."""
    detail = next((detail for detail in incident.details if "microbatch" in detail), None)
    if detail is None or reporter.counts.saved_batches >= limits.max_count:
        return
    content = None
    if detail["rank"] == ranks.rank:
        with reporter.only_warning("serialise the offending microbatch"):
            content = _serialise(microbatches[detail["microbatch"]], detail.get("rows", []), limits.max_megabytes * 1e6)
    content = ranks.broadcast(content, detail["rank"])
    if content is None:
        detail["not_saved"] = "the microbatch holds no tensor, or exceeds saved_batches.max_megabytes"
        return
    detail["file"] = f"batch{batch}-rank{detail['rank']}-microbatch{detail['microbatch']}.safetensors"
    if ranks.rank == 0:
        with reporter.only_warning(f"save the offending microbatch in {reporter.path}"):
            reporter.path.mkdir(parents=True, exist_ok=True)
            (reporter.path / detail["file"]).write_bytes(content)
    reporter.counts.saved_batches += 1


def _serialise(microbatch: Any, rows: list[int], max_bytes: float) -> bytes | None:
    tensors = {name or "batch": local_values(tensor) for name, tensor in tensors_in(microbatch)}
    metadata = {}
    if rows and sum(tensor.nbytes for tensor in tensors.values()) > max_bytes:
        tensors = {name: x[rows] if x.ndim and len(x) > max(rows) else x for name, x in tensors.items()}
        metadata["rows"] = json.dumps(rows)
    if not tensors or sum(tensor.nbytes for tensor in tensors.values()) > max_bytes:
        return None
    own = {name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return save(own, metadata or None)
