# DPO on all weights of a 70B model, on four hosts. The reference is the starting model.
#   hyper-parallel estimate examples/dpo_70b.yaml --devices 32 --device h100
#   hyper-parallel verify examples/dpo_70b.yaml --shrink --nproc 4
#   srun --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 --mem 0 hyper-parallel train examples/dpo_70b.yaml
model:
  path: meta-llama/Llama-3.1-70B-Instruct
objective:
  name: dpo
  beta: 0.1
data:
  train: pairs.jsonl
  eval: 0.01
  seq_len: 4096
train:
  global_batch: 32
  eval_every: 100
optimizer:
  lr: 5e-7
  warmup_steps: 20
output:
  save_every: 100
