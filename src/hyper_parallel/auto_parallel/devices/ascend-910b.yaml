memory_gib: 64
bf16_tflops: 280
type: npu
mem_bw_gb_s: 1600
intra_node_gb_s: 196
inter_node_gb_s: 25
host_link_gb_s: 32
sources:
  https://ai.gitee.com/docs/compute/clusters_gpu/ascend_gpu:
    [memory_gib, bf16_tflops]
notes: >-
  Low confidence: a cloud provider page, no vendor sheet found; other pages give 256 to 320 fp16 TFLOP/s and 400 to
  1600 GB/s memory bandwidth (313 and 1600 for 910B3). All bandwidths here are assumed.
