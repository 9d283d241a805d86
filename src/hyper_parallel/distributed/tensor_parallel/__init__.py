"""Tensor and sequence parallelism (Shoeybi et al., 2019; Korthikanti et al., 2022).

A *region* is a stretch of the forward in which each rank computes on its own features. It starts with
column-parallel layers, split by their outputs, and ends with one row-parallel layer, split by its inputs, whose results
are all-reduced. `column` and `row` are short for those.
Outside regions all ranks compute the same, or with sequence parallelism each on its own tokens.
"""
