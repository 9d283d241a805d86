"""What a run minimises: one short file for each formula."""

from hyper_parallel.objectives.base import Objective, Outputs
from hyper_parallel.objectives.by_name import objective_for
from hyper_parallel.objectives.cross_entropy import CrossEntropy
from hyper_parallel.objectives.distill import Distill
from hyper_parallel.objectives.preferences.dpo import DPO
from hyper_parallel.objectives.preferences.ipo import IPO
from hyper_parallel.objectives.preferences.kto import KTO
from hyper_parallel.objectives.preferences.orpo import ORPO
from hyper_parallel.objectives.preferences.reward import Reward
from hyper_parallel.objectives.preferences.simpo import SimPO

__all__ = [
    "DPO",
    "IPO",
    "KTO",
    "ORPO",
    "CrossEntropy",
    "Distill",
    "Objective",
    "Outputs",
    "Reward",
    "SimPO",
    "objective_for",
]
