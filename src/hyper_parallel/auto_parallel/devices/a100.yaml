memory_gib: 80
bf16_tflops: 312
mem_bw_gb_s: 2039
intra_node_gb_s: 300
inter_node_gb_s: 25
host_link_gb_s: 32
measured_matmul_tflops: 271.2
sources:
  https://github.com/ai-dynamo/aiconfigurator/blob/095f58a51c4ca8e61b66ec108d86f223f8d559ce/aic-core/src/aiconfigurator_core/systems/a100_sxm.yaml:
    [memory_gib, bf16_tflops, mem_bw_gb_s, intra_node_gb_s, inter_node_gb_s, host_link_gb_s]
  https://github.com/stas00/ml-engineering/blob/744d01e18b79512572f64a6bbd8b5f4a725203a7/compute/accelerator/README.md:
    [measured_matmul_tflops]
notes: >-
  SXM4; one 200 Gb/s adapter per GPU.
