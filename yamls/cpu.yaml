# A small guarded run on CPU ranks, with a rehearsed fault. From the folder that `lossguard demo` made,
# which holds ./tokenizer and ./data:
#   composer -n 2 -c llmfoundry train ../yamls/cpu.yaml
callbacks:
  loss_guard: {preset: unattended}
  fault_injector:             # remove this for a real run
    faults:
    - {kind: nan_loss, batch: 5, rank: 1}

run_name: cpu
max_seq_len: 64
max_duration: 20ba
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
