# A tiny LLaVA learns to name the colour and the digit in a picture. From the repository's root:
#   python examples/read_digits.py draw runs/digits
#   python examples/read_digits.py score runs/digits runs/digits/untrained
#   hyper-parallel train examples/read_digits.yaml --nproc 2
#   python examples/read_digits.py score runs/digits runs/digits/run/model
model:
  path: runs/digits/untrained
  freeze: []  # the tower learns too, since it starts from nothing
data:
  train: runs/digits/train.jsonl
  eval: runs/digits/held-out.jsonl
  seq_len: 128
train:
  epochs: 2
  global_batch: 2
  eval_every: 50
optimizer:
  lr: 1e-3
  warmup_steps: 10
output:
  dir: runs/digits/run
