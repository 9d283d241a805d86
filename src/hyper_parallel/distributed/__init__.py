"""Planning how a stock model is spread over ranks, applying the plan, and running a step on it."""

from hyper_parallel.distributed.apply import parallelize, plan_of
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.distributed.planning.planner import ShardingPlanner
from hyper_parallel.distributed.step.api import forward_backward, token_logprobs

__all__ = ["Plan", "ShardingPlanner", "forward_backward", "parallelize", "plan_of", "token_logprobs"]
