"""One step: count over all ranks, then run the micro-batches in turn or by a pipeline schedule."""
