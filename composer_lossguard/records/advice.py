"""What to try next, for each cause. Halts and the report both quote it."""

ADVICE = {
    "nonfinite_loss": (
        "The forward pass is at fault. Look at the data of these batches, lower the learning rate, "
        "and use amp_bf16 rather than amp_fp16 if you can."
    ),
    "nonfinite_grad": (
        "The backward pass is at fault. Look for sqrt, log, norm or a division at 0, "
        "and for torch.where over a branch that is not finite."
    ),
    "empty_batch": (
        "Every label in these batches is ignored. Check that truncation does not cut off the responses, "
        "and filter out examples that have none."
    ),
    "bad_token": (
        "Check that the data was made with this model's tokenizer, and that the embedding covers every added "
        "token. If the model maps these values itself, set tokens.vocab_size or tokens.action: ignore."
    ),
    "transient": (
        "The same input gave another result, which points at hardware. Run diagnostics on the host, and set "
        "replay: retry to keep such steps."
    ),
    "spike": (
        "Look at the data around these batches. If spikes recur, lower the learning rate, lengthen the warm-up, "
        "or set spikes.action: skip and rollback.max_rollbacks."
    ),
    "scale_collapse": "Check the token ids, lower the learning rate, or train in bf16 (precision: amp_bf16).",
    "nonfinite_state": (
        "Resume from the last good checkpoint, with a lower learning rate or gradient clipping. "
        "With rollback.max_rollbacks above 0 the run recovers from this by itself."
    ),
    "nonfinite_eval": "Check this evaluator's data and metric. If training is healthy, the weights are not to blame.",
    "router_collapse": "Raise the load-balancing weight, add loss.router_zloss, or lower the learning rate.",
    "invalid_loss": "Make the model's loss() return the same terms on every rank, with a total that has a gradient.",
}


def what_to_try(cause: str, was_replayed: bool) -> str:
    needs_replay = cause in ("nonfinite_loss", "nonfinite_grad") and not was_replayed
    return ADVICE[cause] + (" Set replay: diagnose to learn the module where it begins." if needs_replay else "")
