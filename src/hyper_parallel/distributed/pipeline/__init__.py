"""Pipeline parallelism: consecutive blocks are a *stage*, and a rank holds only its stages' parameters.

Every stage runs the model's own forward from the top, so embedding scales, masks and rotary tables stay right. The
blocks before it are stand-ins, of which the last returns what the previous stage sent, and the forward ends after
its own last block. Parameters of other stages are *blanks*: NaN in the right shape, with no memory.
"""
