memory_gib: 24
bf16_tflops: 165.15
mem_bw_gb_s: 1008
intra_node_gb_s: 32
host_link_gb_s: 32
host_memory_gib: 48
devices_per_node: 2
sources:
  https://waredb.com/processor/nvidia-geforce-rtx-4090:
    [memory_gib, bf16_tflops, mem_bw_gb_s]
notes: >-
  No product was measured. Both links are taken as PCIe 4.0 x16, and the host as a workstation with two cards.
