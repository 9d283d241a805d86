"""Training from a run config: launching ranks, the loop, and what a run reports."""
