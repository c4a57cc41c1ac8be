"""Stands in for the compiled grouped GEMM: one matrix product per expert, as strict about types as the kernel."""

import torch

backend = None


class ops:
    @staticmethod
    def gmm(tokens, weights, batch_sizes, trans_b=False):
        if not tokens.dtype == weights.dtype == torch.bfloat16:
            raise RuntimeError(f"the grouped GEMM takes only bfloat16, not {tokens.dtype} and {weights.dtype}")
        groups = tokens.tensor_split(batch_sizes.cumsum(0)[:-1].tolist())
        matrices = weights.mT if trans_b else weights
        return torch.cat([group.mm(matrix) for group, matrix in zip(groups, matrices, strict=True)])
