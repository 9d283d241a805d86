"""The objective that a config names."""

from hyper_parallel.config import ObjectiveConfig
from hyper_parallel.config.classes import instance_named
from hyper_parallel.objectives.base import Objective, check_declarations
from hyper_parallel.objectives.cross_entropy import CrossEntropy


def objective_for(config: ObjectiveConfig) -> Objective:
    if config.name == "sft":
        return CrossEntropy()
    objective: Objective = instance_named(config.name, Objective, "objective.name")
    check_declarations(objective)
    return objective
