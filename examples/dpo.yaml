# DPO on SmolLM2-135M-Instruct, on two CPU cores. From the repository's root:
#   python examples/docstring_pairs.py runs/docstring-pairs
#   hyper-parallel train examples/dpo.yaml --nproc 2
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  name: dpo
  beta: 0.1
data:
  train: runs/docstring-pairs/train.jsonl
  eval: runs/docstring-pairs/held-out.jsonl
  seq_len: 384
train:
  steps: 20
  global_batch: 2
  eval_every: 10
optimizer:
  lr: 1e-5
  warmup_steps: 2
output:
  dir: runs/dpo
