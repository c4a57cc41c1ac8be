# A small MPT on 2 CPU ranks. The unguarded run is this file without `loss_guard`.
callbacks:
  loss_guard:
    replay: diagnose
    spikes: {action: skip}
  fault_injector:
    faults:
    - {kind: nan_loss, batch: 20, rank: 1, module: model.transformer.blocks.1.ffn}
    - {kind: nan_grad, batch: 35, rank: 0, module: model.transformer.blocks.0.attn.out_proj}
    - {kind: spike, batch: 60, rank: 1, magnitude: 5}
    - {kind: bad_token, batch: 85, rank: 0}

run_name: guarded
seed: 17
max_seq_len: 64
max_duration: 100ba
global_train_batch_size: 16
device_train_microbatch_size: 4
precision: fp32
model:
  name: mpt_causal_lm
  d_model: 64
  n_heads: 2
  n_layers: 2
  max_seq_len: ${max_seq_len}
  vocab_size: 512
  attn_config: {attn_impl: torch}
  loss_fn: torch_crossentropy
tokenizer: {name: ./tokenizer}
train_loader:
  name: finetuning
  dataset:
    hf_name: ./data
    split: train
    max_seq_len: ${max_seq_len}
    decoder_only_format: true
    shuffle: true
  drop_last: true
  num_workers: 0
  persistent_workers: false
  prefetch_factor: null
optimizer: {name: decoupled_adamw, lr: 4.0e-3, weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 5ba, alpha_f: 0.3}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
save_folder: '{run_name}/checkpoints'
save_interval: 25ba
save_num_checkpoints_to_keep: 1
save_weights_only: true
python_log_level: warning
log_config: false
