"""What each rank tells the others after a bad verdict, and how that becomes one short account."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from composer_lossguard.base.text import listed, named_ranks
from composer_lossguard.policy.spikes import Spike
from composer_lossguard.records.incidents import MAX_DETAILS, Account

Detail = dict[str, Any]


@dataclass
class RankReport:
    """Its lists are cut to MAX_DETAILS, so that gathering from many ranks stays cheap."""

    rank: int
    host: str
    losses: list[Detail] = field(default_factory=list)
    gradients: list[Detail] = field(default_factory=list)
    bad_gradient_in_replica: bool = False
    gradient_square: float = 0.0
    tokens: list[Detail] = field(default_factory=list)
    token_count: int = 0
    state: list[Detail] = field(default_factory=list)
    errors: list[Detail] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)
    loss_keys: list[str] = field(default_factory=list)
    loss_scale: float | None = None
    origin: Detail = field(default_factory=dict)
    """Where a traced replay first saw a non-finite value."""

    def __post_init__(self) -> None:
        for details in (self.losses, self.gradients, self.tokens, self.state, self.errors):
            del details[MAX_DETAILS:]


def collect(
    reports: Sequence[RankReport], pick: Callable[[RankReport], list[Detail]]
) -> tuple[list[int], list[Detail]]:
    """The ranks that have something to say, and their details, taking from each in turn."""
    speakers = [report for report in reports if pick(report)]
    details = [
        {"rank": report.rank, "host": report.host, **pick(report)[turn]}
        for turn in range(MAX_DETAILS)
        for report in speakers[:MAX_DETAILS]
        if turn < len(pick(report))
    ]
    return [report.rank for report in speakers], details[:MAX_DETAILS]


def _elsewhere(ranks: list[int]) -> str:
    return f" (also on {named_ranks(ranks[1:])})" if len(ranks) > 1 else ""


def _began(origin: Detail) -> str:
    if "module" not in origin:
        return ""
    rows = f", row{'s' if len(origin['rows']) > 1 else ''} {listed(origin['rows'])}" if origin.get("rows") else ""
    operation = f" ({origin['operation']})" if "operation" in origin else ""
    fed = ", whose input was already non-finite" if origin.get("nonfinite_input") else ""
    return f"; it began in the {origin['pass']} pass of {origin['module']!r}{operation}{fed}{rows}"


def of_loss(reports: Sequence[RankReport]) -> Account:
    def with_origin(report: RankReport) -> list[Detail]:
        origin = report.origin if report.origin.get("pass") == "forward" else {}
        return [{**x, **origin} if x["microbatch"] == origin.get("microbatch") else x for x in report.losses]

    ranks, details = collect(reports, with_origin)
    first = details[0]
    where = f"on rank {first['rank']}, microbatch {first['microbatch']}{_elsewhere(ranks)}"
    return Account(f"loss term {first['term']!r} is {first['value']} {where}{_began(first)}", ranks, details)


def _parameters(details: list[Detail]) -> str:
    names = list(dict.fromkeys(repr(detail["parameter"]) for detail in details))
    return ", ".join(names[:3]) + (" and more" if len(names) > 3 else "")


def of_gradients(reports: Sequence[RankReport]) -> Account:
    holders, details = collect(reports, lambda report: report.gradients)
    first = details[0]
    text = f"the gradient of {_parameters(details)} is {first['value']}"
    traced, origins = collect(reports, lambda report: [report.origin] if report.origin else [])
    if traced:
        origins = [{**origin, "parameter": first["parameter"], "value": first["value"]} for origin in origins]
        where = f", on rank {traced[0]}, microbatch {origins[0]['microbatch']}{_elsewhere(traced)}"
        text = f"the gradient of {first['parameter']!r} is {first['value']}{_began(origins[0])}{where}"
        return Account(text, traced, origins)
    # Averaging makes all copies of a gradient alike, so copies that differ went bad where they are.
    in_replica = [report.rank for report in reports if report.bad_gradient_in_replica]
    if len(reports) == 1 or 0 < len(in_replica) < len(reports):
        return Account(f"{text} on {named_ranks(in_replica or holders)}", in_replica or holders, details)
    return Account(f"{text} after averaging, which hides the rank where it began", [], details)


def of_tokens(reports: Sequence[RankReport]) -> Account:
    ranks, details = collect(reports, lambda report: report.tokens)
    first = details[0]
    where = f"{first['key']} on rank {first['rank']}"
    if "id" in first:
        place = f"row {first['row']}, position {first['position']}"
        text = f"{where} holds {first['id']} at {place}, outside the range 0 to {first['limit'] - 1}"
    elif "length" in first:
        text = f"{where} is {first['length']} tokens long, and the model takes at most {first['limit']}"
    elif "dtype" in first:
        text = f"{where} is of type {first['dtype']}, which cannot index"
    else:
        text = f"{where} holds ids outside the vocabulary"
    if (count := sum(report.token_count for report in reports)) > 1:
        text += f" ({count} bad values on {named_ranks(ranks)})"
    if "text" in first:
        text += f", near {first['text']!r}"
    return Account(text + (f"; {first['hint']}" if "hint" in first else ""), ranks, details)


def of_state(reports: Sequence[RankReport]) -> Account:
    ranks, details = collect(reports, lambda report: report.state)
    first = details[0]
    more = ", as are other tensors" if len(reports[first["rank"]].state) > 1 else ""
    text = f"the {first['part']} {first['parameter']!r} is {first['value']} on {named_ranks(ranks)}{more}"
    return Account(text, ranks, details)


def of_invalid_loss(reports: Sequence[RankReport]) -> Account:
    ranks, details = collect(reports, lambda report: report.errors)
    if ranks:
        where = f"rank {ranks[0]}, microbatch {details[0]['microbatch']}"
        return Account(f"on {where}{_elsewhere(ranks)}, {details[0]['error']}", ranks, details)
    holders = Counter(key for report in reports for key in report.loss_keys)
    key = min(key for key, count in holders.items() if count < len(reports))
    having = [report.rank for report in reports if key in report.loss_keys]
    lacking = [report.rank for report in reports if key not in report.loss_keys]
    term = key.removeprefix("loss/train/")
    odd = min(lacking, having, key=len)
    text = f"loss term {term!r} is returned on {named_ranks(having)} but not on {named_ranks(lacking)}"
    return Account(text, odd, [{"rank": rank, "host": reports[rank].host, "term": term} for rank in odd])


def of_scale_collapse(reports: Sequence[RankReport], minimum: float) -> Account:
    if any(report.losses for report in reports):
        fault, blame = of_loss(reports), "the forward pass is at fault"
    else:
        fault, blame = of_gradients(reports), "the loss is finite, so the backward pass is at fault"
    scale = f"the fp16 loss scale is {reports[0].loss_scale:g} and cannot stay above min_loss_scale ({minimum:g})"
    return Account(f"{scale}; {blame}: {fault.text}", fault.ranks, fault.details)


def of_transient(first_run: Account, earlier_by_host: dict[str, int]) -> Account:
    text = f"{first_run.text}, but a second run of the step was clean, which points at hardware"
    for host in blamed_hosts(first_run)[:3]:
        if earlier := earlier_by_host.get(host):
            text += f"; this is transient fault number {earlier + 1} on host {host}"
    return Account(text, first_run.ranks, first_run.details)


def blamed_hosts(account: Account) -> list[str]:
    return list(dict.fromkeys(detail["host"] for detail in account.details if detail["rank"] in account.ranks))


def of_spike(loss: Spike | None, norm: Spike | None, own_losses: Sequence[tuple[str, float]]) -> Account:
    """`own_losses` holds each rank's host and loss."""
    parts, ranks, details = [], [], []
    if norm:
        parts.append(f"the gradient norm is {norm.value:.4g} where {norm.expected:.4g} was expected")
        details.append({"signal": "grad_norm", "value": norm.value, "expected": norm.expected, "score": norm.score})
    if loss:
        ranks = [rank for rank, (_, own) in enumerate(own_losses) if own > (loss.expected + loss.value) / 2]
        where = f" on {named_ranks(ranks)}" if 0 < len(ranks) < len(own_losses) else ""
        height = f"{loss.score:.3g} times the noise{where}"
        parts.insert(0, f"the loss is {loss.value:.4g} where {loss.expected:.4g} was expected, a rise of {height}")
        details.insert(0, {"signal": "loss", "value": loss.value, "expected": loss.expected, "score": loss.score})
        details += [{"rank": rank, "host": own_losses[rank][0], "value": own_losses[rank][1]} for rank in ranks]
    return Account(", and ".join(parts), ranks, details)
