# A MegaBlocks MoE with the load-balancing loss off, which crashes without the guard. It needs GPUs and the
# `megablocks` extra. From the folder that `lossguard demo` made, which holds ./tokenizer and ./data:
#   composer -c llmfoundry train ../yamls/megablocks_weight0.yaml
callbacks:
  loss_guard:
    preset: unattended
    loss: {router_zloss: model}   # llm-foundry itself never applies moe_zloss_weight
  moe_balancer: {}                # keeps the experts evenly loaded, with no loss term
  moe_monitor: {interval: 10ba}

run_name: megablocks
max_seq_len: 64
max_duration: 100ba
global_train_batch_size: 16
device_train_microbatch_size: 2
precision: amp_bf16
model:
  name: mpt_causal_lm
  d_model: 128
  n_heads: 2
  n_layers: 2
  max_seq_len: ${max_seq_len}
  vocab_size: 512
  attn_config: {attn_impl: torch}
  loss_fn: torch_crossentropy
  ffn_config:
    # mb_dmoe's kernel takes only bf16 weights. It needs 2 or more GPUs and fsdp_config.mixed_precision: PURE,
    # because without FSDP, which llm-foundry drops on one GPU, the experts stay float32.
    ffn_type: mb_moe
    moe_capacity_factor: 2
    mlp_impl: grouped
    moe_world_size: 1
    moe_num_experts: 4
    moe_top_k: 2
    moe_loss_weight: 0.0
    moe_zloss_weight: 0.001
tokenizer: {name: ./tokenizer}
train_loader:
  name: finetuning
  dataset: {hf_name: ./data, split: train, max_seq_len: '${max_seq_len}', decoder_only_format: true, shuffle: true}
  drop_last: true
  num_workers: 0
  persistent_workers: false
  prefetch_factor: null
optimizer: {name: decoupled_adamw, lr: 1.0e-3, weight_decay: 0.0}
scheduler: {name: constant_with_warmup, t_warmup: 0ba}
