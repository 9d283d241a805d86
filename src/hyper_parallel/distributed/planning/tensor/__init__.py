"""Finding what tensor and sequence parallelism can split."""
