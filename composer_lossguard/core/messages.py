"""Words what the ranks have seen as one short incident."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from composer_lossguard.core.policy import Decision, StepPolicy
from composer_lossguard.core.rank_report import RankReport, collect
from composer_lossguard.core.records import Step
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.utils.text import listed, named_ranks


def _sample(detail: Detail) -> str:
    if "sample" not in detail:
        return ""
    return f" (sample {detail['sample']}" + (f", in {detail['shard_file']})" if "shard_file" in detail else ")")


def _other_ranks_text(ranks: list[int]) -> str:
    return f" (also on {named_ranks(ranks[1:])})" if len(ranks) > 1 else ""


def _origin_text(origin: Detail) -> str:
    if "module" not in origin:
        return ""
    rows = f", row{'s' if len(origin['rows']) > 1 else ''} {listed(origin['rows'])}" if origin.get("rows") else ""
    rows += _sample(origin) if rows else ""
    operation = f" ({origin['operation']})" if "operation" in origin else ""
    fed = ", whose input was already non-finite" if origin.get("nonfinite_input") else ""
    return f"; it began in the {origin['pass']} pass of {origin['module']!r}{operation}{fed}{rows}"


def of_loss(reports: Sequence[RankReport]) -> Incident:
    def with_origin(report: RankReport) -> list[Detail]:
        origin = report.origin if report.origin.get("pass") == "forward" else {}
        return [{**x, **origin} if x["microbatch"] == origin.get("microbatch") else x for x in report.losses]

    ranks, details = collect(reports, with_origin)
    first = details[0]
    where = f"on rank {first['rank']}, microbatch {first['microbatch']}{_other_ranks_text(ranks)}"
    return Incident(
        Cause.NONFINITE_LOSS,
        f"loss term {first['term']!r} is {first['value']} {where}{_origin_text(first)}",
        ranks,
        details,
    )


def _parameters(details: list[Detail]) -> str:
    names = list(dict.fromkeys(repr(detail["parameter"]) for detail in details))
    return ", ".join(names[:3]) + (" and more" if len(names) > 3 else "")


def of_gradients(reports: Sequence[RankReport]) -> Incident:
    holders, details = collect(reports, lambda report: report.gradients)
    first = details[0]
    text = f"the gradient of {_parameters(details)} is {first['value']}" + (
        f", and {first['hint']}," if "hint" in first else ""
    )
    traced, origins = collect(reports, lambda report: [report.origin] if report.origin else [])
    if traced:
        origins = [{**origin, "parameter": first["parameter"], "value": first["value"]} for origin in origins]
        where = f", on rank {traced[0]}, microbatch {origins[0]['microbatch']}{_other_ranks_text(traced)}"
        text = f"the gradient of {first['parameter']!r} is {first['value']}{_origin_text(origins[0])}{where}"
        return Incident(Cause.NONFINITE_GRAD, text, traced, origins)
    # Averaging makes all copies of a gradient alike, so copies that differ went bad where they are.
    in_replica = [report.rank for report in reports if report.bad_gradient_in_replica]
    if len(reports) == 1 or 0 < len(in_replica) < len(reports):
        return Incident(
            Cause.NONFINITE_GRAD, f"{text} on {named_ranks(in_replica or holders)}", in_replica or holders, details
        )
    return Incident(Cause.NONFINITE_GRAD, f"{text} after averaging, which hides the rank where it began", [], details)


def of_tokens(reports: Sequence[RankReport]) -> Incident:
    ranks, details = collect(reports, lambda report: report.tokens)
    first = details[0]
    where = f"{first['key']} on rank {first['rank']}"
    if "id" in first:
        place = f"row {first['row']}{_sample(first)}, position {first['position']}"
        text = f"{where} holds {first['id']} at {place}, outside the range 0 to {first['limit'] - 1}"
    elif "value" in first:
        text = f"{where} is {first['value']}, outside the range 0 to {first['limit'] - 1}"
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
    return Incident(Cause.BAD_TOKEN, text + (f"; {first['hint']}" if "hint" in first else ""), ranks, details)


def of_state(reports: Sequence[RankReport]) -> Incident:
    ranks, details = collect(reports, lambda report: report.state)
    first = details[0]
    more = ", as are other tensors" if len(reports[first["rank"]].state) > 1 else ""
    text = f"the {first['part']} {first['parameter']!r} is {first['value']} on {named_ranks(ranks)}{more}"
    return Incident(Cause.NONFINITE_STATE, text, ranks, details)


def of_invalid_loss(reports: Sequence[RankReport]) -> Incident:
    ranks, details = collect(reports, lambda report: report.errors)
    if ranks:
        where = f"rank {ranks[0]}, microbatch {details[0]['microbatch']}"
        return Incident(
            Cause.INVALID_LOSS, f"on {where}{_other_ranks_text(ranks)}, {details[0]['error']}", ranks, details
        )
    holders = Counter(key for report in reports for key in report.loss_keys)
    key = min(key for key, count in holders.items() if count < len(reports))
    having = [report.rank for report in reports if key in report.loss_keys]
    lacking = [report.rank for report in reports if key not in report.loss_keys]
    term = key.removeprefix("loss/train/")
    odd = min(lacking, having, key=len)
    text = f"loss term {term!r} is returned on {named_ranks(having)} but not on {named_ranks(lacking)}"
    return Incident(
        Cause.INVALID_LOSS, text, odd, [{"rank": rank, "host": reports[rank].hostname, "term": term} for rank in odd]
    )


def of_scale_collapse(reports: Sequence[RankReport], minimum: float) -> Incident:
    if any(report.losses for report in reports):
        fault, blame = of_loss(reports), "the forward pass is at fault"
    else:
        fault, blame = of_gradients(reports), "the loss is finite, so the backward pass is at fault"
    scale = f"the fp16 loss scale is {reports[0].loss_scale:g} and cannot stay above min_loss_scale ({minimum:g})"
    return Incident(Cause.SCALE_COLLAPSE, f"{scale}; {blame}: {fault.text}", fault.ranks, fault.details)


def of_rows(reports: Sequence[RankReport]) -> Incident:
    ranks, details = collect(reports, lambda report: report.rows)
    first = details[0]
    more = f", and so are more on {named_ranks(ranks)}" if details[1:] else ""
    text = f"row {first['row']} on rank {first['rank']}{_sample(first)} is bad{more}: {first['problem']}"
    return Incident(
        Cause.BAD_ROW,
        text + _origin_text(first) + (f", near {first['text']!r}" if "text" in first else ""),
        ranks,
        details,
    )


def of_transient(first_run: Incident, earlier_by_host: dict[str, int]) -> Incident:
    text = f"{first_run.text}, but a second run of the step was clean, which points at hardware"
    for hostname in [*dict.fromkeys(x["host"] for x in first_run.details if x["rank"] in first_run.ranks)][:3]:
        if earlier := earlier_by_host.get(hostname):
            text += f"; this is transient fault number {earlier + 1} on host {hostname}"
    return replace(first_run, cause=Cause.TRANSIENT, text=text)


def of_spike(decision: Decision) -> Incident:
    loss, norm = decision.loss_spike, decision.norm_spike
    parts, details = [], []
    for signal, subject, spike in (("loss", "the loss", loss), ("grad_norm", "the gradient norm", norm)):
        if spike:
            parts.append(f"{subject} is {spike.value:.4g} where {spike.expected:.4g} was expected")
            details.append({"signal": signal, "value": spike.value, "expected": spike.expected, "score": spike.score})
    if loss and loss.new_level is not None:
        parts.append(f"it has stayed so high that spikes are now measured from {loss.new_level:.4g}")
    return Incident(Cause.SPIKE, ", and ".join(parts), details=details)


def with_spiking_rows(
    spike: Incident, ranks: Sequence[int], own_losses: Sequence[tuple[str, float]], rows: Sequence[Detail]
) -> Incident:
    """`own_losses` holds each rank's hostname and loss, and `rows` those with the highest loss."""
    text = spike.text + (f", mostly on {named_ranks(ranks)}" if 0 < len(ranks) < len(own_losses) else "")
    if rows:
        top = rows[0]
        text += f"; row {top['row']} on rank {top['rank']}{_sample(top)} has the highest loss, {top['loss']:.4g}"
        text += f": {top['text'][:80]!r}" if "text" in top else ""
    by_rank = [{"rank": rank, "host": own_losses[rank][0], "value": own_losses[rank][1]} for rank in ranks]
    return replace(spike, text=text, ranks=list(ranks), details=[*spike.details, *rows, *by_rank])


def incidents_of(step: Step, policy: StepPolicy) -> list[Incident]:
    """The one that decided the step comes last."""
    decision, found = step.decision, step.findings.incidents
    incidents = [found[cause].decided(step.number, action) for cause, action in decision.lesser_faults]
    if share := policy.budgets.lasting_drop_share():
        text = f"{share:.0%} of all rows are being dropped"
        advice = "Run `lossguard check`, since so many usually means data that was made with another tokenizer."
        incidents.append(Incident(Cause.BAD_ROW, text, batch=step.number, is_urgent=True, advice=advice))
    if decision.cause is None:
        return incidents
    if decision.cause is Cause.SPIKE:
        incident = of_spike(decision)
    elif decision.cause is Cause.SCALE_COLLAPSE:
        incident = of_scale_collapse(step.findings.reports, policy.options.min_loss_scale)
    else:
        incident = found[decision.cause]
    return [*incidents, replace(incident.decided(step.number, decision.action, decision.reason), would=decision.would)]
