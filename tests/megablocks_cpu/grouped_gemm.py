"""Stands in for the compiled grouped GEMM: one matrix product per expert."""

import torch

backend = None


class ops:
    @staticmethod
    def gmm(tokens, weights, batch_sizes, trans_b=False):
        groups = tokens.tensor_split(batch_sizes.cumsum(0)[:-1].tolist())
        matrices = weights.mT if trans_b else weights
        return torch.cat([group.mm(matrix) for group, matrix in zip(groups, matrices, strict=True)])
