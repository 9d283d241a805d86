"""Running a model's own code on meta tensors, to learn what it allocates and computes."""
