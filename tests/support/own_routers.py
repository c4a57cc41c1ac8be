"""MoE layers as researchers write them, with no name that a table could know, and a small model around them."""

import torch
from composer import ComposerModel
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.models import VOCABULARY

WIDTH = 16


class Switchboard(nn.Module):
    """`route(layer, x)` returns each token's weights and chosen experts. The gate is `scorer`, or else `matrix`."""

    def __init__(self, route, gate="linear", experts=8):
        super().__init__()
        self.route = route
        self.workers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(experts))
        if gate == "linear":
            self.scorer = nn.Linear(WIDTH, experts)
        else:
            self.matrix = nn.Parameter(torch.empty((experts, WIDTH) if gate == "rows" else (WIDTH, experts)))
        self.store = nn.Module()
        self.store.register_buffer("lean", torch.zeros(experts))
        self.store.frozen_lean = nn.Parameter(torch.zeros(1, experts), requires_grad=False)
        self.store.reset_parameters = self.reset_lean
        self._fsdp_wrap = True
        self.reset_parameters()
        self.reset_lean()

    def reset_parameters(self):
        if hasattr(self, "matrix"):
            nn.init.normal_(self.matrix, std=0.2)

    def reset_lean(self):
        for lean in (self.store.lean, self.store.frozen_lean):
            nn.init.uniform_(lean, 0, 0.5)

    def forward(self, hidden):
        x = hidden.flatten(0, -2)
        weights, chosen = self.route(self, x)
        output = torch.zeros_like(x)
        for expert, worker in enumerate(self.workers):
            tokens, slots = torch.where(chosen == expert)
            output = output.index_add(0, tokens, (weights[tokens, slots, None] * worker(x[tokens])).to(x.dtype))
        return output.view_as(hidden)


class Body(nn.Module):
    """Its tokens have much in common, as a real model's do."""

    def __init__(self, layers, reentrant):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(layers)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.reentrant = reentrant

    def forward(self, ids):
        hidden = self.table(ids) / 2 + 1
        for layer in self.layers:
            if self.reentrant is None:
                hidden = hidden + layer(hidden) / 8
            else:
                hidden = hidden + checkpoint(layer, hidden, use_reentrant=self.reentrant) / 8
        return self.head(hidden)


class OwnModel(ComposerModel):
    """A language model of such layers. `reentrant` names a kind of activation checkpointing."""

    def __init__(self, *layers, reentrant=None):
        super().__init__()
        self.body = Body(layers, reentrant)
        self.body._fsdp_wrap = True

    def forward(self, batch):
        return self.body(batch["input_ids"])

    def loss(self, logits, batch):
        return functional.cross_entropy(logits.float().mT, batch["labels"])


def softmax(layer, x):
    return layer.scorer(x).softmax(-1).topk(2)


def bare_rows(layer, x):
    return torch.sigmoid(x.float() @ layer.matrix.float().T).topk(k=2, dim=1)


def bare_columns(layer, x):
    logits, chosen = torch.topk(x @ layer.matrix / 0.5, 2)
    return logits.softmax(-1), chosen


def einsum(layer, x):
    return torch.einsum("td,de->te", x, layer.matrix).softmax(-1).topk(2)


def top_1_by_max(layer, x):
    return layer.scorer(x).softmax(-1).max(-1, keepdim=True)


def top_1_by_argmax(layer, x):
    scores = layer.scorer(x).softmax(-1)
    return scores.max(-1).values[:, None], scores.argmax(-1).unsqueeze(-1)


def by_sorting(layer, x):
    scores, order = layer.scorer(x).softmax(-1).sort(descending=True)
    return scores[:, :2], order[:, :2]


def noisy_with_a_runner_up(layer, x):
    logits = layer.scorer(x)
    top, chosen = (logits + 0.1 * torch.randn_like(logits)).topk(3, dim=1)
    return top[:, :2].softmax(-1), chosen[:, :2]


def with_a_statistic(layer, x):
    scores = layer.scorer(x).softmax(-1)
    layer.favourites = functional.one_hot(scores.argmax(-1), scores.shape[-1])
    return scores.topk(2)


def _with_lean(layer, x, lean):
    scores = layer.scorer(x).sigmoid()
    chosen = (scores + lean).topk(2).indices
    return scores.gather(-1, chosen), chosen


def bias_in_a_buffer(layer, x):
    return _with_lean(layer, x, layer.store.lean)


def bias_in_a_parameter(layer, x):
    return _with_lean(layer, x, layer.store.frozen_lean.squeeze())


def bias_that_is_not_saved(layer, x):
    return _with_lean(layer, x, torch.tensor([0.2, 0.2, 0, 0, 0, 0, 0, 0]))


def bias_before_the_softmax(layer, x):
    return (layer.scorer(x) + layer.store.lean + layer.store.frozen_lean).softmax(-1).topk(2)


def bias_in_the_weights_too(layer, x):
    return (layer.scorer(x).sigmoid() + layer.store.lean).topk(2)


def bias_that_is_bound_anew(layer, x):
    layer.store.lean = layer.store.lean + 0
    return bias_in_a_buffer(layer, x)


def by_slicing_a_sort_twice(layer, x):
    scores = layer.scorer(x).clamp(-9, 9).softmax(-1)
    order = scores.argsort(-1, descending=True)
    return scores.gather(-1, order[:, :2]), order[:, :2]


def by_hash(layer, x):
    chosen = (x[:, :1].abs() * 1000).long() % 8
    return layer.scorer(x).softmax(-1).gather(-1, chosen), chosen


def by_hash_beside_an_idle_top_k(layer, x):
    layer.best_scores = layer.scorer(x).detach().topk(2).values
    return by_hash(layer, x)


def by_lowest_score(layer, x):
    return (-layer.scorer(x)).softmax(-1).topk(2)


def by_cosine(layer, x):
    return (functional.normalize(x) @ functional.normalize(layer.matrix).T).softmax(-1).topk(2)


def soft_mixture(layer, x):
    return layer.scorer(x).softmax(-1), torch.arange(8).expand(len(x), 8)


def in_two_rounds(layer, x):
    scores = layer.scorer(x).softmax(-1)
    chosen = torch.empty(len(x), 2, dtype=torch.long)
    chosen[:, 0] = scores.argmax(-1)
    chosen[:, 1] = scores.scatter(-1, chosen[:, :1].clone(), 0).argmax(-1)
    return scores.gather(-1, chosen), chosen


def in_two_rounds_with_a_mask(layer, x):
    scores = layer.scorer(x).softmax(-1)
    first = scores.argmax(-1)
    second = (scores * (1 - functional.one_hot(first, 8).float())).argmax(-1)
    chosen = torch.stack([first + 0, second + 0], -1)
    return scores.gather(-1, chosen), chosen


def by_drawing_beside_a_statistic(layer, x):
    scores = layer.scorer(x).softmax(-1)
    layer.favourites = functional.one_hot(scores.argmax(-1), 8)
    chosen = scores.multinomial(2)
    return scores.gather(-1, chosen), chosen


def with_dropped_tokens_marked(layer, x):
    weights, chosen = softmax(layer, x)
    chosen = chosen.clone()
    chosen[::2] = -1
    return weights, chosen


def in_rounds_that_overwrite_the_logits(layer, x):
    logits = layer.scorer(x)
    scores = logits.softmax(-1)
    first = logits.argmax(-1, keepdim=True)
    chosen = torch.cat([first, logits.scatter_(1, first, -torch.inf).argmax(-1, keepdim=True)], -1)
    return scores.gather(-1, chosen), chosen
