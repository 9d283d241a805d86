# Qwen3-VL-8B on chats with images, over the 8 cards of one host. Its tower is trained too, at a lower rate.
#   hyper-parallel estimate examples/qwen3_vl_8b.yaml estimate.images=6 --devices 8 --device h100
#   hyper-parallel verify examples/qwen3_vl_8b.yaml --shrink --nproc 2
#   hyper-parallel train examples/qwen3_vl_8b.yaml --nproc 8
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  towers: true
  freeze: []
data:
  train: chats_with_images.jsonl
  eval: 0.02
  seq_len: 8192
  image_pixels: 1048576
train:
  global_batch: 32
  epochs: 2
optimizer:
  lr: 1e-5
  tower_lr: 2e-6
  warmup_ratio: 0.03
