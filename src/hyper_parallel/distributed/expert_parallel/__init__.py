"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to theirs and back.

The model's own router and its own sum with the shared experts run as they are. Only the module that holds the
stacked experts is taken over, through transformers' interface for those.
"""
