"""Descriptions of tensors that are spread over ranks."""
