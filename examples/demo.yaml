# What `make demo` runs: about three minutes on two CPU cores.
model:
  path: HuggingFaceTB/SmolLM2-135M
data:
  train: runs/python-reference.jsonl  # written by examples/python_reference.py
  eval: 0.05
  seq_len: 256
train:
  steps: 20
  global_batch: 2
optimizer:
  lr: 1e-4
  warmup_steps: 3
output:
  dir: runs/demo
  resume: never
