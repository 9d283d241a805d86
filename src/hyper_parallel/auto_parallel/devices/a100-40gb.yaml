memory_gib: 40
bf16_tflops: 312
mem_bw_gb_s: 1555
intra_node_gb_s: 300
host_link_gb_s: 32
inter_node_gb_s: 25
measured_matmul_tflops: 271.2
sources:
  https://glennklockwood.com/garden/processors/A100:
    [memory_gib, bf16_tflops, mem_bw_gb_s, intra_node_gb_s, host_link_gb_s]
notes: >-
  SXM4. The link between nodes and the measured product are the 80 GB card's.
