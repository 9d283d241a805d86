"""A sharded model's whole tensors, for a trainer that does its own saving."""

from collections.abc import Callable

from peft import PeftModel
from torch import Tensor, nn

from hyper_parallel.checkpoint.pretrained import is_saved_with_adapter
from hyper_parallel.core.patience import on_first_rank_outside_timeout
from hyper_parallel.core.torch_private import without_compile
from hyper_parallel.errors import RunError
from hyper_parallel.integration.whole_state import gather_to_first_rank


def write_on_first_rank(model: nn.Module, write: Callable[[dict[str, Tensor]], object]) -> None:
    """Gather what `save_pretrained` needs of `model`, and give it to `write` there. All ranks wait for that."""
    model = without_compile(model)
    state = gather_to_first_rank(
        model, is_saved_with_adapter(model) if isinstance(model, PeftModel) else lambda *_: True
    )

    def work() -> None:
        try:
            write(state)
        except OSError as error:
            raise RunError(f"The model could not be written: {error}.") from None

    on_first_rank_outside_timeout(work)
