# QLoRA on an 8B chat model, on one 24 GB card.
#   hyper-parallel estimate examples/qlora_8b.yaml --devices 1 --device rtx-4090
#   hyper-parallel verify examples/qlora_8b.yaml --shrink --nproc 1
#   hyper-parallel train examples/qlora_8b.yaml --nproc 1
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  quantize: nf4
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
