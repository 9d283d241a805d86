# LoRA on gpt-oss-120b, experts included, on one host. The experts stay in mxfp4, as they are published.
#   hyper-parallel estimate examples/gpt_oss_120b.yaml --devices 8 --device h100
#   hyper-parallel verify examples/gpt_oss_120b.yaml --shrink --nproc 2 parallel.ep=2
#   hyper-parallel train examples/gpt_oss_120b.yaml --nproc 8
model:
  path: openai/gpt-oss-120b
  lora:
    r: 8
    alpha: 16
    target_parameters: [experts.gate_up_proj, experts.down_proj]
data:
  train: chats.jsonl
  eval: 0.02
  seq_len: 4096
parallel:
  ep: 8
train:
  global_batch: 32
optimizer:
  lr: 2e-4
  warmup_ratio: 0.03
