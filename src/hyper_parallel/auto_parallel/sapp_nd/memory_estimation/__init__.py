"""How much memory each rank holds at each moment of a step."""

from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.formulas import Formulas, LayerShape
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.state import model_state_bytes
from hyper_parallel.auto_parallel.sapp_nd.terms import MemType, Term

__all__ = ["Formulas", "LayerShape", "MemType", "Term", "model_state_bytes"]
