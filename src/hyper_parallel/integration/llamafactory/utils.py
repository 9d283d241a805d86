"""The path under which programs for HyperParallel import these names."""

from hyper_parallel.integration.fsdp_plugin import fsdp2_prepare_auto_wrap_policy, get_parameters_from_modules
from hyper_parallel.integration.llamafactory.arguments import HyperParallelArguments
from hyper_parallel.integration.llamafactory.prepare import fsdp2_prepare_model
from hyper_parallel.integration.whole_state import fsdp2_load_full_state_dict

__all__ = [
    "HyperParallelArguments",
    "fsdp2_load_full_state_dict",
    "fsdp2_prepare_auto_wrap_policy",
    "fsdp2_prepare_model",
    "get_parameters_from_modules",
]
