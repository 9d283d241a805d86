"""What a parameter is for, as far as splitting it goes."""

from enum import StrEnum, auto


class ParamRole(StrEnum):
    COLUMN = auto()
    """Split by the features that it produces."""
    ROW = auto()
    """Split by the features that it consumes."""
    FUSED = auto()
    """Several column layers in one tensor, each split on its own."""
    EMBEDDING = auto()
    HEAD = auto()
    EXPERT = auto()
    ROUTER = auto()
    NORM = auto()
    BIAS = auto()
    REPLICATED = auto()
