"""What ranks say to each other: collectives on tensors, small decisions, and waiting for slow work."""
