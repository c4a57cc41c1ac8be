"""Patterns in the incidents of a run, such as a rank or a module that keeps failing, and the advice that follows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from composer_lossguard.checks.outcome.entries import KNOWN_CAUSES, NONFINITE_CAUSES, Entry, as_int
from composer_lossguard.checks.outcome.episodes import BURST_GAP, group_into_episodes
from composer_lossguard.checks.outcome.folder import RunFolder
from composer_lossguard.cli.report.samples import Stretch, spiking_stretches
from composer_lossguard.reporting.advice import advise, check_numerics
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.utils.text import counted, listed

# It takes this many incidents, and this share of them, to call something a pattern.
_MIN_INCIDENTS = 3
_MIN_SHARE = 0.9

_STRETCHES_SHOWN = 5
_HOSTS_SHOWN = 3
_MAX_DETAILS = 100


def advice_for(run: RunFolder, likeliest_cause: str | None) -> list[str]:
    """Return the report's advice: first on the likeliest cause, then on patterns, then on the other causes."""
    causes = [cause for cause, _ in run.counts["cause"].most_common() if cause != likeliest_cause]
    if likeliest_cause is not None:
        causes.insert(0, likeliest_cause)

    on_causes = []
    for cause in causes:
        if cause in KNOWN_CAUSES:
            sentences = _advice_on_cause(KNOWN_CAUSES[cause], run)
            on_causes.append(f"{cause}: {' '.join(sentences)}")

    nonfinite_steps = [entry for entry in run.entries if entry.cause in NONFINITE_CAUSES]
    return [
        *on_causes[:1],
        *_advice_on_origins(nonfinite_steps, run),
        *_advice_on_longest_burst(nonfinite_steps),
        *_advice_on_bad_ids(run.entries),
        *on_causes[1:],
    ]


def _advice_on_cause(cause: Cause, run: RunFolder) -> list[str]:
    """Return the sentences of advice on one cause. What the incidents say comes before general advice."""
    if cause is Cause.SPIKE:
        on_data = list(_advice_on_spiking_data(run))
        if on_data:
            return on_data

    newest_first = run.entries[::-1]
    incidents = [entry for entry in newest_first if entry.cause == cause]
    if cause.traits.is_health or cause is Cause.ROUTER_COLLAPSE:
        recorded = [entry.advice for entry in incidents if entry.advice]
        if recorded:
            return list(dict.fromkeys(recorded))

    if cause is Cause.DIVERGENCE:
        # A stability metric that ran away tells why the run diverged.
        incidents += [entry for entry in newest_first if entry.cause == "instability"]
    details = []
    for entry in incidents:
        details += entry.details
    return advise(cause, run.facts, details[:_MAX_DETAILS])


def _advice_on_spiking_data(run: RunFolder) -> Iterator[str]:
    """Give the batches and the shards of the longest stretches of spikes whose data is known."""
    stretches = [stretch for stretch in spiking_stretches(run.entries) if stretch.points_at_data]
    stretches.sort(key=lambda stretch: stretch.last - stretch.first, reverse=True)
    for stretch in stretches[:_STRETCHES_SHOWN]:
        yield f"Look at the data of {_describe_stretch(stretch)}."
    if len(stretches) > _STRETCHES_SHOWN:
        yield f"The log holds {len(stretches) - _STRETCHES_SHOWN} more such stretches."

    noisy_samples = sum(len(stretch.noisy_samples) for stretch in stretches)
    if noisy_samples:
        yield (
            f"{counted(noisy_samples, 'sample')} did no better than a uniform guess, and `lossguard report RUN "
            "--quarantine bad.txt` lists those alone. Not every row could be judged, so there may be more."
        )


def _describe_stretch(stretch: Stretch) -> str:
    """Name the stretch's batches, and its shards if any are known."""
    if stretch.first == stretch.last:
        text = f"batch {stretch.first}"
    else:
        text = f"batches {stretch.first} to {stretch.last}"
    if stretch.shards:
        text += f", which is known to touch {', '.join(stretch.shards)}"
    return text


@dataclass(frozen=True)
class _Origin:
    """A host, a rank or a module at which most non-finite steps began."""

    name: object
    share: str
    """How many of the steps with a known origin began there, such as `9 of 10`."""


def _common_origin(origins_by_step: Iterable[Sequence[object]]) -> _Origin | None:
    """Return the origin at which nearly all the steps began, or None.

    A step that names no origin is left out. One that names several counts in the total, and for none of them.
    """
    known = list(filter(None, origins_by_step))
    counts = Counter(origins[0] for origins in known if len(origins) == 1)
    if not counts:
        return None
    name, count = counts.most_common(1)[0]
    if count < _MIN_INCIDENTS or count < _MIN_SHARE * len(known):
        return None
    return _Origin(name, f"{count} of {len(known)}")


def _advice_on_origins(steps: list[Entry], run: RunFolder) -> Iterator[str]:
    """Name the host, the rank and the module at which these non-finite steps keep beginning."""
    is_one_node = as_int(run.about.get("nodes")) == 1
    host = _common_origin(entry.hosts for entry in steps)
    if host and not is_one_node:
        yield (
            f"{host.share} non-finite steps with a known origin began on host {host.name}. "
            "Check its hardware and its share of the data."
        )

    is_one_rank = as_int(run.about.get("ranks")) == 1
    rank = _common_origin(entry.ranks for entry in steps)
    if rank and not is_one_rank:
        advice = (
            f"{rank.share} non-finite steps with a known origin began on rank {rank.name}. "
            "Check that device and its share of the data."
        )
        if run.facts.option("replay") in (None, "never"):
            advice += " To tell which, set replay: diagnose."
        yield advice

    transients_by_host: Counter[str] = Counter()
    for entry in steps:
        if entry.cause == "transient":
            transients_by_host.update(entry.hosts)
    for name, count in transients_by_host.most_common(_HOSTS_SHOWN):
        if count > 1:
            yield f"Host {name} had {count} faults that did not repeat on the same input. Run diagnostics on it."

    module = _common_origin(entry.values("module") for entry in steps)
    if module:
        advice = check_numerics("that module", run.facts)
        yield f"{module.share} replayed steps began in the module {module.name}. {advice}"


def _advice_on_longest_burst(steps: list[Entry]) -> Iterator[str]:
    """Say where the longest burst of these non-finite steps began, if it is long enough to be a pattern."""
    bursts = group_into_episodes(steps, BURST_GAP)
    longest = max(bursts, key=lambda burst: len(burst.entries), default=None)
    if longest and len(longest.entries) >= _MIN_INCIDENTS:
        yield (
            f"A burst of {len(longest.entries)} incidents began at batch {longest.first}. Look at the update just "
            "before it, and at what changes there in the data or the schedule."
        )


def _advice_on_bad_ids(entries: list[Entry]) -> Iterator[str]:
    """List the ids and labels that were out of range, with their likeliest cause."""
    ids: Counter[str] = Counter()
    hints: Counter[str] = Counter()
    for entry in entries:
        if entry.cause == "bad_token":
            ids.update(entry.values("id"))
            hints.update(entry.values("hint"))
    if not ids:
        return

    most_frequent_first = [token_id for token_id, _ in ids.most_common()]
    advice = f"Ids or labels out of range: {listed(most_frequent_first)}."
    if hints:
        hint, _ = hints.most_common(1)[0]
        advice += f" Likely cause: {hint}."
    yield advice
