"""The ways of storing shards and moving them between ranks."""
