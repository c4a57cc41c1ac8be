"""The rules that refuse a set-up, free of torch. A run applies them at its start, and `lossguard check` to a YAML."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from composer_lossguard.errors import SetupError
from composer_lossguard.options.sections import GuardOptions, LossOptions

ROUTER_RULE = (
    "A router must multiply each token with a gate's weight, and take the experts with the highest scores. "
    "docs/moe.md has the details"
)


@dataclass(frozen=True)
class Setup:
    """What is known of a run before its first step. No rule refuses on a fact that is left at its default."""

    callbacks: Sequence[str] = ()
    """By their names in YAML."""
    guard: GuardOptions | None = None
    loss: LossOptions | None = None
    """The options of the loss repair, from `loss_guard` or `loss_sanitizer`."""
    has_swa: bool = False
    is_xla: bool = False
    is_compiled: bool = False
    has_routers: bool | None = None
    has_spare_experts: bool | None = None
    """Whether any router has more experts than it chooses for a token."""
    is_megablocks_loss_off: bool = False
    vocabulary: int | None = None


def require_allowed(setup: Setup) -> None:
    """Raise SetupError for the first rule that the set-up breaks."""
    for problem in refusals(setup):
        raise SetupError(problem)


def refusals(setup: Setup) -> Iterator[str]:
    """Yield the problem and its remedy for each rule that the set-up breaks."""
    if setup.callbacks.count("loss_guard") + setup.callbacks.count("loss_sanitizer") > 1:
        yield (
            "list either loss_guard or loss_sanitizer, once. loss_guard repairs the loss too, "
            "and takes loss_sanitizer's options under `loss:`"
        )
    if setup.guard is not None:
        yield from _guard_refusals(setup, setup.guard)
    yield from _moe_refusals(setup)


def _guard_refusals(setup: Setup, options: GuardOptions) -> Iterator[str]:
    if "nan_monitor" in setup.callbacks:
        yield (
            "nan_monitor would abort one rank before loss_guard could skip on all. Remove nan_monitor; "
            "loss_guard with action: raise stops every rank on a NaN"
        )
    if setup.is_xla:
        yield "loss_guard does not support XLA devices"
    if options.rollback.max_rollbacks and setup.has_swa:
        yield "a rollback cannot rewind SWA's average. Use EMA, or set rollback.max_rollbacks: 0"
    problem = unknown_token_problem(options.tokens.unk_token_id, setup.vocabulary)
    if problem:
        yield problem


def unknown_token_problem(unk_token_id: int | None, vocabulary: int | None) -> str | None:
    """Return what is wrong with `tokens.unk_token_id`, if anything."""
    if unk_token_id is None or not vocabulary or unk_token_id < vocabulary:
        return None
    return f"tokens.unk_token_id is {unk_token_id}, but the embedding has only {vocabulary} rows"


def _moe_refusals(setup: Setup) -> Iterator[str]:
    if setup.callbacks.count("moe_balancer") > 1:
        yield "list moe_balancer once"
    if "moe_balancer" in setup.callbacks and setup.has_spare_experts is False:
        yield f"moe_balancer found no router that chooses among experts in this model. {ROUTER_RULE}"
    if "moe_monitor" in setup.callbacks and setup.has_routers and setup.is_compiled:
        yield "moe_monitor cannot see routers inside torch.compile. Remove one of the two"
    if setup.loss is not None and setup.loss.router_zloss != 0 and setup.has_routers is False:
        yield f"loss.router_zloss is set, but the model has no MoE router. {ROUTER_RULE}"
    if "mbmoe_tok_per_expert" in setup.callbacks and setup.is_megablocks_loss_off:
        yield (
            "mbmoe_tok_per_expert cannot work at moe_loss_weight: 0, where MegaBlocks keeps no routing counts. "
            "Replace it with moe_monitor"
        )
