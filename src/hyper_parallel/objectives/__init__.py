"""What a run minimises: one short file for each formula."""

from hyper_parallel.objectives.base import Objective, Outputs
from hyper_parallel.objectives.by_name import objective_for
from hyper_parallel.objectives.cross_entropy import CrossEntropy

__all__ = ["CrossEntropy", "Objective", "Outputs", "objective_for"]
