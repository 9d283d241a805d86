# SmolLM2-135M with the loss in own_loss.py. From the repository's root:
#   python examples/python_reference.py runs/python-reference.jsonl
#   hyper-parallel train examples/own_loss.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M
objective:
  name: examples.own_loss:ConfidencePenalty  # package.module:Class, installed or in the working folder
data:
  train: runs/python-reference.jsonl
  seq_len: 256
train:
  steps: 20
  global_batch: 2
optimizer:
  lr: 1e-4
output:
  dir: runs/own-loss
