"""Expert parallelism for LlamaFactory's own trainer."""

from hyper_parallel.integration.llamafactory.prepare import plan_ahead as ep_prepare_model

__all__ = ["ep_prepare_model"]
