type: cpu
memory_gib: 16
bf16_tflops: 0.009
measured_matmul_tflops: 0.009
fp32_tflops: 0.055
mem_bw_gb_s: 12
intra_node_gb_s: 1.2
inter_node_gb_s: 1.2
host_link_gb_s: 6
devices_per_node: 64
dispatch_us: 6
latency_us: 200
notes: >-
  One core of an AMD EPYC with AVX2, over gloo, as measured for this project. The memory is nominal.
  `--device local` measures the machine at hand.
