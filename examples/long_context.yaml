# Rows of 128k tokens, each split over the 8 cards of one host.
#   hyper-parallel estimate examples/long_context.yaml --devices 8 --device h100
#   hyper-parallel verify examples/long_context.yaml --shrink --nproc 4 parallel.cp=4
#   hyper-parallel train examples/long_context.yaml --nproc 8
model:
  path: meta-llama/Llama-3.1-8B
data:
  train: books/
  seq_len: 131072
parallel:
  cp: 8
train:
  global_batch: 4
optimizer:
  lr: 1e-5
  warmup_steps: 20
