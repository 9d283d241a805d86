# QLoRA on a 70B chat model, on one 80 GB card.
#   hyper-parallel estimate examples/qlora_70b.yaml --devices 1 --device h100
#   hyper-parallel verify examples/qlora_70b.yaml --shrink --nproc 1
#   hyper-parallel train examples/qlora_70b.yaml --nproc 1
model:
  path: meta-llama/Llama-3.1-70B-Instruct
  quantize: nf4
  lora: {r: 16, alpha: 32}
data:
  train: chats.jsonl
  eval: 0.02
  seq_len: 4096
train:
  global_batch: 8
optimizer:
  lr: 1e-4
  warmup_ratio: 0.03
