"""Small models and their data."""

import torch
import transformers
from composer import ComposerModel
from composer.models import HuggingFaceModel
from composer.utils import dist
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanSquaredError

VOCABULARY = 64


class Net(ComposerModel):
    """A regression model. `shape_loss(mse, model, batch)` turns its loss into whatever a test needs."""

    def __init__(self, shape_loss=None, batch_norm=False, dropout=0.0):
        super().__init__()
        middle = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(4, 8), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 8))
        self.head = nn.Linear(8, 1)
        self.body._fsdp_wrap = self.head._fsdp_wrap = True
        self.shape_loss = shape_loss
        self.autocast = False

    def forward(self, batch):
        with torch.autocast("cpu", torch.float16, enabled=self.autocast):
            return self.head(self.body(batch["x"])).float()

    def loss(self, outputs, batch):
        mse = (outputs - batch["y"]).square().mean()
        return self.shape_loss(mse, self, batch) if self.shape_loss else mse


class CheckpointedNet(Net):
    """A Net whose body is under activation checkpointing."""

    def __init__(self, reentrant, **options):
        super().__init__(**options)
        self.reentrant = reentrant

    def forward(self, batch):
        # Reentrant checkpointing needs an input with a gradient.
        x = batch["x"].clone().requires_grad_()
        return self.head(checkpoint(self.body, x, use_reentrant=self.reentrant))


class NetWithMetrics(Net):
    """A Net with an evaluation metric. A subclass can replace `outputs` to change what `eval_forward` returns."""

    outputs = staticmethod(lambda predictions, batch: predictions)

    def get_metrics(self, is_train=False):
        return {} if is_train else {"mse": MeanSquaredError()}

    def eval_forward(self, batch, outputs=None):
        self.predictions = self(batch)
        return self.outputs(self.predictions, batch)

    def update_metric(self, batch, outputs, metric):
        metric.update(self.predictions, batch["y"])


def batch_generator(index, rank):
    """Return a random generator that is seeded for one batch of one rank, or of this rank if `rank` is None."""
    if rank is None:
        rank = dist.get_global_rank()
    return torch.Generator().manual_seed(1000 * index + rank)


def regression_batch(index, rows=8, rank=None):
    """Return a batch for Net. Its column `index` holds the batch's number."""
    generator = batch_generator(index, rank)
    x = torch.randn(rows, 4, generator=generator)
    y = x.sum(1, keepdim=True) / 2 + 0.3 * torch.randn(rows, 1, generator=generator)
    return {"x": x, "y": y, "index": torch.full((rows,), index)}


def token_batch(index, rows=4, length=8, rank=None):
    """Return a batch for a language model, in which each row counts up from a random token."""
    starts = torch.randint(VOCABULARY - 3, (rows, 1), generator=batch_generator(index, rank))
    ids = 3 + (starts + torch.arange(length)) % (VOCABULARY - 3)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def edit_batches(make_batch, at, edit, rank=None):
    """Return a `make_batch` that also calls `edit` on the batches numbered `at`, on one rank or on all."""

    def make(index):
        batch = make_batch(index)
        if index in at and rank in (None, dist.get_global_rank()):
            edit(batch)
        return batch

    return make


def nan_in_row(row):
    """Return an edit that fills one row of a regression batch with NaN."""
    return lambda batch: batch["x"][row].fill_(torch.nan)


def is_at(batch, index, rank=None):
    """Return whether this is the regression batch with that number, on that rank or on any."""
    return int(batch["index"][0]) == index and rank in (None, dist.get_global_rank())


def tokenizer(size=VOCABULARY):
    """Return a tokenizer with three special tokens, in which the word `wN` has the id N."""
    words = ["<eos>", "<pad>", "<unk>", *(f"w{index}" for index in range(3, size))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<eos>",
        pad_token="<pad>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )


SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def as_composer_model(model, **kwargs):
    """Wrap a Hugging Face model for Composer, with the tests' tokenizer."""
    model._fsdp_wrap = True
    return HuggingFaceModel(model, tokenizer(), **kwargs)


def llama(**kwargs):
    return as_composer_model(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, use_cache=False)), **kwargs
    )


def mixtral(**config):
    settings = {**SMALL, "num_key_value_heads": 2, "num_local_experts": 4, "use_cache": False, **config}
    return as_composer_model(transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings)))


def qwen_moe(**config):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    settings = {**SMALL, "num_key_value_heads": 2, "shared_expert_intermediate_size": 8, **experts, **config}
    return as_composer_model(transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(**settings)))


def mpt(**config):
    from llmfoundry.models.mpt import ComposerMPTCausalLM

    settings = {"d_model": 16, "n_heads": 2, "n_layers": 2, "max_seq_len": 16, "vocab_size": VOCABULARY}
    on_cpu = {"attn_config": {"attn_impl": "torch"}, "loss_fn": "torch_crossentropy"}
    return ComposerMPTCausalLM(tokenizer=tokenizer(), **{**settings, **on_cpu, **config})
