"""The objective that a config names."""

from hyper_parallel.config import ObjectiveConfig
from hyper_parallel.config.classes import instance_named
from hyper_parallel.config.objective import FORMULA_KEYS
from hyper_parallel.objectives.base import Objective, check_declarations
from hyper_parallel.objectives.cross_entropy import CrossEntropy
from hyper_parallel.objectives.distill import Distill
from hyper_parallel.objectives.preferences.dpo import DPO
from hyper_parallel.objectives.preferences.ipo import IPO
from hyper_parallel.objectives.preferences.kto import KTO
from hyper_parallel.objectives.preferences.orpo import ORPO
from hyper_parallel.objectives.preferences.reward import Reward
from hyper_parallel.objectives.preferences.simpo import SimPO

_CLASSES = {"sft": CrossEntropy} | {each.name: each for each in (DPO, IPO, SimPO, ORPO, KTO, Reward, Distill)}


def objective_for(config: ObjectiveConfig) -> Objective:
    if config.is_built_in:
        return _CLASSES[config.name](**{key: getattr(config, key) for key in FORMULA_KEYS[config.name]})
    objective: Objective = instance_named(config.name, Objective, "objective.name")
    check_declarations(objective)
    return objective
