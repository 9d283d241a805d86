"""`save_pretrained` for a sharded model."""

from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import Any

import torch.distributed as dist
from peft import PeftModel
from torch import Tensor, nn

from hyper_parallel.core.patience import on_first_rank_outside_timeout
from hyper_parallel.core.side_group import side_group
from hyper_parallel.errors import RunError
from hyper_parallel.integration.prepare import without_compile
from hyper_parallel.integration.whole_state import gather_to_first_rank
from hyper_parallel.models.structure import stock_model

_WAIT_FOR_OTHERS = timedelta(minutes=5)


def write_on_first_rank(model: nn.Module, write: Callable[[dict[str, Tensor]], object]) -> None:
    """Gather what `save_pretrained` needs of `model`, and give it to `write` there. All ranks wait for that."""
    model = without_compile(model)
    state = gather_to_first_rank(model, _saved_with_adapter(model) if isinstance(model, PeftModel) else lambda *_: True)

    def work() -> None:
        try:
            write(state)
        except OSError as error:
            raise RunError(f"The model could not be written: {error}.") from None

    on_first_rank_outside_timeout(work)


def gather_in_save_pretrained(model: nn.Module) -> None:
    """A script's own `model.save_pretrained` then writes whole tensors, if every rank calls it."""
    if (stock_method := getattr(model, "save_pretrained", None)) is None:
        return
    side_group()  # now, while all ranks are here

    @wraps(stock_method)
    def save_pretrained(*args: Any, **kwargs: Any) -> None:
        if kwargs.get("state_dict") is not None:
            stock_method(*args, **kwargs)
            return
        try:
            dist.monitored_barrier(side_group(), _WAIT_FOR_OTHERS)
        except RuntimeError:
            raise RunError(
                "Only some ranks called save_pretrained, but each holds a part of the weights. "
                "Call it, or trainer.save_model, on every rank."
            ) from None
        write_on_first_rank(model, lambda state: stock_method(*args, **kwargs | {"state_dict": state}))

    vars(model)["save_pretrained"] = save_pretrained


def _saved_with_adapter(model: PeftModel) -> Callable[[str, Tensor], bool]:
    """All that peft may pick from. The base model's matrices, which it never saves, are the bulk."""
    stock = stock_model(model)
    tables = filter(None, (stock.get_input_embeddings(), stock.get_output_embeddings()))
    of_tables = {param for table in tables for param in table.parameters()}

    def is_needed(name: str, tensor: Tensor) -> bool:
        is_adapter = not model.peft_config.keys().isdisjoint(name.split("."))
        return is_adapter or tensor.requires_grad or tensor.ndim < 2 or tensor in of_tables

    return is_needed
