"""Patterns in the incidents of a run, such as a rank or a module that keeps failing, and the advice that follows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from composer_lossguard.cli.report.entries import BURST_GAP, KNOWN_CAUSES, NONFINITE, Entry, grouped, whole
from composer_lossguard.cli.report.folder import RunFolder
from composer_lossguard.cli.report.samples import stretches
from composer_lossguard.reporting.advice import advise
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.utils.text import counted, listed

# It takes this many incidents, and this share of them, to call something a pattern.
_ENOUGH, _NEARLY_ALL = 3, 0.9
_STRETCHES_TOLD = 5


def advice_for(run: RunFolder, likeliest: str | None) -> list[str]:
    """What follows from the likeliest cause, then from patterns, then from the other causes."""
    causes = dict.fromkeys([likeliest, *(cause for cause, _ in run.counts["cause"].most_common())])
    by_cause = [f"{x}: {' '.join(_on_cause(KNOWN_CAUSES[x], run))}" for x in causes if x in KNOWN_CAUSES]
    return [*by_cause[:1], *_on_nonfinite_steps(run), *_on_bad_ids(run.entries), *by_cause[1:]]


def _dominant(subjects: Iterable[Sequence[object]]) -> tuple[object, str] | None:
    """The one subject that nearly all incidents name alone, and how many of them do."""
    located = [subject for subject in subjects if subject]
    for subject, count in Counter(subject[0] for subject in located if len(subject) == 1).most_common(1):
        if count >= _ENOUGH and count >= _NEARLY_ALL * len(located):
            return subject, f"{count} of {len(located)}"
    return None


def _on_cause(cause: Cause, run: RunFolder) -> list[str]:
    own = [entry for entry in reversed(run.entries) if entry.cause == cause]
    if cause is Cause.SPIKE and (about_data := list(_on_spiking_data(run))):
        return about_data
    if (cause.traits.is_health or cause is Cause.ROUTER_COLLAPSE) and any(entry.advice for entry in own):
        return list(dict.fromkeys(entry.advice for entry in own if entry.advice))
    signs = [entry for entry in reversed(run.entries) if entry.cause == "instability" and cause is Cause.DIVERGENCE]
    return advise(cause, run.facts, [detail for entry in own + signs for detail in entry.details][:100])


def _on_spiking_data(run: RunFolder) -> Iterator[str]:
    """Give the batches and the shards of the longest stretches of spikes whose data is known."""
    known = [x for x in stretches(run.entries) if x.is_noise or x.shards or x.noise]
    known.sort(key=lambda stretch: stretch.last - stretch.first, reverse=True)
    for stretch in known[:_STRETCHES_TOLD]:
        batches = f"batches {stretch.first} to {stretch.last}"
        if stretch.first == stretch.last:
            batches = f"batch {stretch.first}"
        shards = f", which is known to touch {', '.join(stretch.shards)}" if stretch.shards else ""
        yield f"Look at the data of {batches}{shards}."
    if known[_STRETCHES_TOLD:]:
        yield f"The log holds {len(known) - _STRETCHES_TOLD} more such stretches."
    if count := sum(len(stretch.noise) for stretch in known):
        yield (
            f"{counted(count, 'sample')} did no better than a uniform guess, and `lossguard report RUN --quarantine "
            "bad.txt` lists those alone. Not every row could be judged, so there may be more."
        )


def _on_nonfinite_steps(run: RunFolder) -> Iterator[str]:
    steps = [entry for entry in run.entries if entry.cause in NONFINITE]
    began = "non-finite steps with a known origin began on"
    if whole(run.about.get("nodes")) != 1 and (host := _dominant(entry.hosts for entry in steps)):
        yield f"{host[1]} {began} host {host[0]}. Take it out of the job, and run hardware diagnostics."
    if whole(run.about.get("ranks")) != 1 and (rank := _dominant(entry.ranks for entry in steps)):
        hint = " To tell which, set replay: diagnose." if run.facts.option("replay") in (None, "never") else ""
        yield f"{rank[1]} {began} rank {rank[0]}. Check that device and its share of the data.{hint}"
    transients = Counter(name for entry in steps if entry.cause == "transient" for name in entry.hosts)
    for name, count in transients.most_common(3):
        if count > 1:
            yield f"Host {name} had {count} faults that did not repeat on the same input. Run diagnostics on it."
    if module := _dominant(entry.values("module") for entry in steps):
        yield f"{module[1]} replayed steps began in the module {module[0]}. Check its numerics, or run it in float32."
    longest = max(grouped(steps, BURST_GAP), key=lambda burst: len(burst.entries), default=None)
    if longest and len(longest.entries) >= _ENOUGH:
        yield (
            f"A burst of {len(longest.entries)} incidents began at batch {longest.first}. Look at the update just "
            "before it, and at what changes there in the data or the schedule."
        )


def _on_bad_ids(entries: list[Entry]) -> Iterator[str]:
    own = [entry for entry in entries if entry.cause == "bad_token"]
    ids, hints = (Counter(value for entry in own for value in entry.values(key)) for key in ("id", "hint"))
    if ids:
        likely = f" Likely cause: {hints.most_common(1)[0][0]}." if hints else ""
        yield f"Token ids outside the vocabulary: {listed([id_ for id_, _ in ids.most_common()])}.{likely}"
