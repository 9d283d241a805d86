"""The sharding engine.

The words used here:

shard       What a rank keeps of a parameter. The *sharded* parameter, a `DTensor`, wraps it; optimizers see that.
unsharded   The whole parameter in its compute type, a plain tensor. Forward and backward see that.
bucket      Parameters that travel in one transfer.
flat shard  One rank's shards of a bucket, end to end: `flat`. Those of all ranks, stacked, are `by_rank`.
unit        The parameters of one `fully_shard` call, gathered, resharded and reduced together.
scheduler   Orders the operations on all units under one root module, identically on every rank.
pass        One forward or backward of the root. Shards may change only between passes.
transport   Owns the shards' storage, and moves them.
"""
