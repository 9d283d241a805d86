"""The calls with which LlamaFactory's own trainer saves. Every rank makes them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer import SCHEDULER_NAME

from hyper_parallel.integration.checkpoints import Folder, save_checkpoint
from hyper_parallel.integration.whole_state import write_on_first_rank


def save_hsdp_checkpoint(
    model: nn.Module, optimizer: Any, lr_scheduler: Any, output_dir: Folder, should_save_scheduler: bool = True
) -> None:
    """Weights and optimizer state, which any number of ranks can load."""
    if should_save_scheduler and lr_scheduler is not None:  # first, since all ranks wait for the rest
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        torch.save(lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
    save_checkpoint(model, optimizer, output_dir)


def export_to_hf_format(model: Any, tokenizer: Any, save_dir: Folder) -> None:
    """A folder that stock transformers or peft loads."""

    def write(state: dict[str, Tensor]) -> None:
        model.save_pretrained(str(save_dir), state_dict=state)
        if tokenizer is not None:
            tokenizer.save_pretrained(str(save_dir))

    write_on_first_rank(model, write)
