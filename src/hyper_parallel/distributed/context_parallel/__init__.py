"""Context parallelism: each rank runs the model on its own tokens, and only attention looks across ranks.

A micro-batch's documents are laid end to end, without their padding, as one *sequence*. A token attends to
an unbroken run of keys that ends with itself. So one number for each token, its *first key*, describes
causality, packing, sliding windows and chunked attention together, and no rank needs a mask of the whole.
"""
