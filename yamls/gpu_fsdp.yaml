# MPT-125M pre-training on GPUs with FSDP, set up to run unattended. It needs flash-attn (llm-foundry's `gpu`
# extra), and reads a dataset in MDS format:
#   composer -c llmfoundry train gpu_fsdp.yaml variables.data_local=PATH
callbacks:
  loss_guard: {preset: unattended}
  speed_monitor: {window_size: 10}

variables:
  data_local: ./my-dataset
run_name: mpt-125m
max_seq_len: 2048
max_duration: 4800ba
global_train_batch_size: 256
device_train_microbatch_size: auto
precision: amp_bf16
model:
  name: mpt_causal_lm
  init_device: meta
  d_model: 768
  n_heads: 12
  n_layers: 12
  max_seq_len: ${max_seq_len}
  vocab_size: 50368
  attn_config: {attn_impl: flash}
tokenizer:
  name: EleutherAI/gpt-neox-20b
  kwargs: {model_max_length: '${max_seq_len}'}
train_loader:
  name: text
  dataset: {local: '${variables.data_local}', split: train, shuffle: true, max_seq_len: '${max_seq_len}'}
  drop_last: true
  num_workers: 8
optimizer: {name: decoupled_adamw, lr: 6.0e-4, betas: [0.9, 0.95], weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 100ba, alpha_f: 0.1}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
fsdp_config:
  sharding_strategy: FULL_SHARD
  mixed_precision: PURE
  state_dict_type: sharded
save_folder: '{run_name}/checkpoints'
save_interval: 500ba
save_num_checkpoints_to_keep: 2
autoresume: true
