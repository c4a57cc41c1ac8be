"""Stands in for MegaBlocks' CUDA extension: its index operations, in torch."""

import torch


def sort(keys, end_bit, sorted_keys, order):
    order.copy_(keys.argsort(stable=True))
    sorted_keys.copy_(keys[order.long()])


def histogram(values, bins):
    return (values[..., None] == torch.arange(bins)).sum(-2, dtype=torch.int32)


def inclusive_cumsum(values, dim, out):
    torch.cumsum(values, dim, dtype=out.dtype, out=out)


def exclusive_cumsum(values, dim, out):
    inclusive_cumsum(values, dim, out)
    out.sub_(values)


def replicate_forward(values, bins, out):
    out.copy_(values.repeat_interleave(bins.diff(prepend=bins.new_zeros(1)), dim=1))
