# LoRA on an 8B chat model, on one 40 GB card.
#   hyper-parallel estimate examples/lora_one_gpu.yaml --devices 1 --device a100-40gb
#   hyper-parallel verify examples/lora_one_gpu.yaml --shrink --nproc 1
#   hyper-parallel train examples/lora_one_gpu.yaml --nproc 1
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  lora: {r: 16, alpha: 32}
data:
  train: chats.jsonl
  eval: 0.02
  seq_len: 4096
train:
  global_batch: 8
optimizer:
  lr: 2e-4
  warmup_ratio: 0.03
