"""Making a plan: in one process, with no device or weights. Only this part of `distributed` measures a model."""
