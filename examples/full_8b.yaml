# Every weight of an 8B model, sharded over the 8 cards of one host.
#   hyper-parallel estimate examples/full_8b.yaml --devices 8 --device h100
#   hyper-parallel verify examples/full_8b.yaml --shrink --nproc 2
#   hyper-parallel train examples/full_8b.yaml --nproc 8
model:
  path: meta-llama/Llama-3.1-8B-Instruct
data:
  train: chats.jsonl
  eval: 0.02
  seq_len: 8192
train:
  global_batch: 32
  epochs: 2
optimizer:
  lr: 1e-5
  warmup_ratio: 0.03
