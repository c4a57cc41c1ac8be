"""Healthy runs of many kinds. Each entry gives the arguments of `train`, built anew each time."""

from functools import partial

import peft
import torch
import transformers
from composer import ComposerModel, algorithms
from composer.metrics import LanguageCrossEntropy
from composer.models import ComposerClassifier, HuggingFaceModel
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support.models import (
    SMALL,
    VOCABULARY,
    Net,
    as_composer_model,
    batch_generator,
    llama,
    mixtral,
    mpt,
    regression_batch,
    tokenizer,
)

ONE_LAYER = {**SMALL, "num_hidden_layers": 1}


def text_batch(index, rows=4, length=8, rank=None):
    """Return a batch in which each token mostly follows from the one before. It can be learnt, but not perfectly."""
    generator = batch_generator(index, rank)
    ids = torch.randint(3, 19, (rows, length), generator=generator)
    follows = torch.rand(rows, length, generator=generator) < 0.7
    for position in range(1, length):
        successors = 3 + (5 * ids[:, position - 1]) % 16
        ids[:, position] = torch.where(follows[:, position], successors, ids[:, position])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def text_batches_with(edit):
    """Return a function that makes a text batch, and then has `edit(batch, index)` change it in place."""

    def make(index):
        batch = text_batch(index)
        edit(batch, index)
        return batch

    return make


class CustomLossModel(ComposerModel):
    """A model made of the named `parts`, whose loss is `compute(model, batch)`."""

    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, batch):
        return self.compute(self, batch)

    def loss(self, outputs, batch):
        return outputs


def hf_llama(**config):
    """Return a Llama with one layer, not wrapped for Composer."""
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**ONE_LAYER, "use_cache": False, **config}))


def gpt2(**options):
    config = transformers.GPT2Config(
        VOCABULARY, n_positions=8, n_embd=16, n_layer=1, n_head=2, attn_implementation="eager"
    )
    return as_composer_model(transformers.GPT2LMHeadModel(config), **options)


def bert(head, **config):
    settings = transformers.BertConfig(**ONE_LAYER, max_position_embeddings=8, **config)
    return as_composer_model(getattr(transformers, f"BertFor{head}")(settings))


def t5():
    config = transformers.T5Config(VOCABULARY, 16, 8, 32, 1, num_heads=2, decoder_start_token_id=0)
    return as_composer_model(transformers.T5ForConditionalGeneration(config))


def llava():
    vision = transformers.CLIPVisionConfig(8, 8, 8, 1, 2, image_size=4, patch_size=4)
    config = transformers.LlavaConfig(
        vision, hf_llama().config, image_token_index=VOCABULARY - 1, vision_feature_layer=-1
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.vision_tower.requires_grad_(False)
    return HuggingFaceModel(model)


def _add_image(batch, index):
    batch["input_ids"][:, 0] = VOCABULARY - 1
    batch["pixel_values"] = torch.randn(4, 3, 4, 4, generator=torch.Generator().manual_seed(index))


def _mask_every_third_token(batch, index):
    is_target = torch.arange(8) % 3 == index % 3
    batch["input_ids"].masked_fill_(is_target, 2)
    batch["labels"].masked_fill_(~is_target, -100)


def _use_class_labels(batch, index):
    batch["labels"] = batch["labels"][:, 0] % 2


def _use_float_labels(batch, index):
    batch["labels"] = batch["labels"][:, 0] / 19


def _add_placeholder_from_batch_3(batch, index):
    batch["input_ids"][0, 2] = -200 if index >= 3 else 5


def _ignore_last_label_with_minus_1(batch, index):
    batch["labels"][:, -1] = -1


def _unlabel_every_third_batch(batch, index):
    if index % 3 == 1:
        batch["labels"].fill_(-100)


def _unlabel_prefix(batch, index):
    batch["labels"][:, :4] = -100


def lora():
    return HuggingFaceModel(hf_llama(), tokenizer(), peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=2))


def own_placeholder():
    """Return a model that replaces negative ids itself, as multimodal models do with the -200 of an image."""

    def compute(model, batch):
        ids = batch["input_ids"]
        if (ids < 0).any():
            ids = ids.clamp(min=0)
        return model.lm(ids, labels=batch["labels"]).loss

    return CustomLossModel(compute, lm=hf_llama())


def own_ignore_index():
    """Return a model whose loss ignores the label -1, and not -100."""

    def compute(model, batch):
        logits = model.head(model.table(batch["input_ids"][:, :-1]))
        return functional.cross_entropy(logits.mT, batch["labels"][:, 1:], ignore_index=-1)

    return CustomLossModel(compute, table=nn.Embedding(VOCABULARY, 8), head=nn.Linear(8, VOCABULARY))


def distillation():
    """Return a student with its teacher, which has the smaller tables and runs first.

    The teacher is not frozen, only left out of the optimizer.
    """

    def compute(model, batch):
        with torch.no_grad():
            target = model.teacher(batch["input_ids"][:, :4] % 8).pooler_output
        output = model.student(batch["input_ids"], labels=batch["labels"])
        return output.loss + (output.logits[:, 0, :16] - target).square().mean()

    teacher = transformers.BertModel(
        transformers.BertConfig(**{**ONE_LAYER, "vocab_size": 8}, max_position_embeddings=4)
    )
    return CustomLossModel(compute, student=hf_llama(), teacher=teacher)


def prefix_lm():
    """Return a model in which every position may attend to the first four."""

    def compute(model, batch):
        is_visible = torch.ones(8, 8).tril()
        is_visible[:, :4] = 1
        additive_mask = is_visible.log().expand(len(batch["labels"]), 1, 8, 8)
        return model.lm(batch["input_ids"], additive_mask, labels=batch["labels"]).loss

    return CustomLossModel(compute, lm=hf_llama())


def torch_transformer():
    def compute(model, batch):
        hidden = model.layer(model.table(batch["input_ids"]), nn.Transformer.generate_square_subsequent_mask(8))
        return functional.cross_entropy(model.head(hidden)[:, :-1].mT, batch["labels"][:, 1:])

    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return CustomLossModel(compute, table=nn.Embedding(VOCABULARY, 8), layer=layer, head=nn.Linear(8, VOCABULARY))


class LateMask(Net):
    """Builds its mask in a forward pass, and a larger one later. It also counts its passes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.zeros(0))
        self.register_buffer("lowest", torch.zeros(0))
        self.passes = 0

    def forward(self, batch):
        self.passes += 1
        if self.passes in (1, 9):
            self.mask = torch.full((self.passes + 1,), -torch.inf)
            self.lowest = torch.full((self.passes,), torch.inf)
        return super().forward(batch) * (1 + 1 / self.passes)


class Complex(Net):
    """A Net with a complex weight."""

    def __init__(self):
        super().__init__()
        self.rotation = nn.Parameter(torch.randn(4, dtype=torch.cfloat))

    def forward(self, batch):
        return super().forward({"x": (batch["x"] * self.rotation).real})


def selectively_checkpointed(model, layer, saved):
    """Checkpoint one layer of the model, so that all but the results of the operators `saved` are recomputed."""
    contexts = partial(create_selective_checkpoint_contexts, saved)
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=contexts)
    return model


def transformer_that_saves_matmuls():
    model = torch_transformer()
    aten = torch.ops.aten
    return selectively_checkpointed(model, model.layer, [aten.mm.default, aten.addmm.default, aten.bmm.default])


def convnet():
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2)
    return ComposerClassifier(nn.Sequential(*layers), num_classes=2)


def images(index):
    x = torch.randn(8, 1, 4, 4, generator=torch.Generator().manual_seed(index))
    return x, (x.mean((1, 2, 3)) > 0).long()


def _student_optimizer(parameters):
    """Return an optimizer for the first twelve parameters, which are the student's."""
    return torch.optim.AdamW([*parameters][:12], lr=3e-3)


def _slow_warmup(state, ssr=1.0):
    return int(state.timestamp.batch) / 1e5


def _entry(model, data=text_batch, make_algorithms=list, **more):
    """Return a function that makes the arguments of `train`. Algorithms hold state, so each call builds new ones."""
    optimizer = partial(torch.optim.AdamW, lr=3e-3)
    return lambda: {"model": model, "data": data, "algorithms": make_algorithms(), "optimizer": optimizer, **more}


ZOO = {
    "llama": _entry(partial(llama, use_logits=True, metrics=[LanguageCrossEntropy()])),
    "llama, warming up from 0": _entry(lambda: as_composer_model(hf_llama()), schedulers=_slow_warmup),
    "gpt2 with dropout": _entry(gpt2),
    "mpt": _entry(partial(mpt, n_layers=1)),
    "t5": _entry(t5),
    "masked lm": _entry(partial(bert, "MaskedLM"), text_batches_with(_mask_every_third_token)),
    "classifier": _entry(partial(bert, "SequenceClassification"), text_batches_with(_use_class_labels)),
    "regressor": _entry(partial(bert, "SequenceClassification", num_labels=1), text_batches_with(_use_float_labels)),
    "llava": _entry(llava, text_batches_with(_add_image)),
    "mixtral": _entry(partial(mixtral, num_hidden_layers=1, num_local_experts=8, output_router_logits=True)),
    "lora": _entry(lora),
    "alibi past the position table": _entry(gpt2, partial(text_batch, length=12), lambda: [algorithms.Alibi(12, 1.0)]),
    "ema and clipping": _entry(
        Net, regression_batch, lambda: [algorithms.EMA("5ba"), algorithms.GradientClipping("norm", 1.0)]
    ),
    "complex weights": _entry(Complex, regression_batch),
    "sam": _entry(Net, regression_batch, lambda: [algorithms.SAM()]),
    "mixup and label smoothing": _entry(convnet, images, lambda: [algorithms.MixUp(), algorithms.LabelSmoothing()]),
    "own placeholder id": _entry(own_placeholder, text_batches_with(_add_placeholder_from_batch_3)),
    "own ignore index": _entry(own_ignore_index, text_batches_with(_ignore_last_label_with_minus_1)),
    "distillation with unlabelled batches": _entry(
        distillation,
        text_batches_with(_unlabel_every_third_batch),
        optimizer=_student_optimizer,
    ),
    "prefix lm": _entry(prefix_lm, text_batches_with(_unlabel_prefix)),
    "torch's transformer": _entry(torch_transformer),
    "selective checkpointing": _entry(transformer_that_saves_matmuls),
    "masks built late": _entry(
        LateMask, regression_batch, save_folder="checkpoints", save_interval="6ba", save_overwrite=True
    ),
}
