# A small MoE with no balancing loss, on CPU ranks. From the folder that `lossguard demo` made,
# which holds ./tokenizer and ./data:
#   composer -n 2 -c llmfoundry train ../yamls/cpu_moe.yaml
callbacks:
  loss_guard: {}
  moe_balancer: {}
  moe_monitor: {interval: 2ba}
  hf_checkpointer: {save_folder: cpu_moe, save_interval: 1dur, precision: float32}

run_name: cpu_moe
max_seq_len: 64
max_duration: 40ba
global_train_batch_size: 8
device_train_microbatch_size: 2
precision: fp32
model:
  name: mpt_causal_lm
  d_model: 32
  n_heads: 2
  n_layers: 2
  max_seq_len: ${max_seq_len}
  vocab_size: 512
  attn_config: {attn_impl: torch}
  loss_fn: torch_crossentropy
  no_bias: true
  ffn_config:
    ffn_type: torch_dmoe
    mlp_type: glu
    ffn_hidden_size: 32
    moe_num_experts: 8
    moe_top_k: 2
    moe_jitter_eps: null
    moe_normalize_expert_weights: 1
    uniform_expert_assignment: false
tokenizer: {name: ./tokenizer}
train_loader:
  name: finetuning
  dataset: {hf_name: ./data, split: train, max_seq_len: '${max_seq_len}', decoder_only_format: true, shuffle: true}
  drop_last: true
  num_workers: 0
  persistent_workers: false
  prefetch_factor: null
optimizer: {name: decoupled_adamw, lr: 3.0e-3, weight_decay: 0.0}
scheduler: {name: constant_with_warmup, t_warmup: 0ba}
python_log_level: warning
