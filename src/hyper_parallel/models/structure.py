"""Finding the parts of a stock model, from its structure and never from its name."""

import re
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hyper_parallel.core.modules import enclosing
from hyper_parallel.errors import DataError, ModelError
from hyper_parallel.models.transformers_private import block_class_names, must_stay_fp32

_TOWERS = "_hyper_parallel_in_towers"


def stock_model(model: nn.Module) -> Any:
    """The transformers model inside any wrappers, such as peft's."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise ModelError(f"{type(model).__name__} is not a transformers model. Use fully_shard for other modules.")


def is_composite(config: Any) -> bool:
    """Whether it has more parts than a language model's."""
    return config.get_text_config(decoder=True) is not config


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The text decoder's repeated blocks, by name and in order.

    Those of a vision or audio tower are not among them: ranks may call a tower unequally.
    """
    stock = stock_model(model)
    embedding = stock.get_input_embeddings()
    around_embedding = [m for m in stock.modules() if isinstance(m, PreTrainedModel) and embedding in set(m.modules())]
    for decoder in reversed(around_embedding or [stock]):
        if blocks := _blocks_in(decoder, block_class_names(stock) | block_class_names(decoder)):
            return {name: module for name, module in model.named_modules() if module in blocks}
    return {}


def find_language_model(model: nn.Module) -> Any:
    """The innermost transformers model around the blocks."""
    stock, blocks = stock_model(model), set(find_blocks(model).values())
    around = [each for each in stock.modules() if isinstance(each, PreTrainedModel) and blocks & set(each.modules())]
    return around[-1] if around else stock


def find_towers(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost transformers models in it that text does not pass through, by name."""
    embedding = stock_model(model).get_input_embeddings()
    towers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if (
            isinstance(module, PreTrainedModel)
            and embedding not in set(module.modules())
            and not enclosing(name, towers)
        ):
            towers[name] = module
    return towers


def outside_towers(model: nn.Module) -> list[nn.Module]:
    """Its modules, but for those of the towers, which keep their own attention and positions in every forward."""
    if _TOWERS not in vars(model):
        config, towers = stock_model(model).config, find_towers(model)
        blocks = set(find_blocks(model).values())
        is_wrapper = is_composite(config)
        vars(model)[_TOWERS] = {
            each
            for tower in towers.values()
            if is_wrapper and blocks.isdisjoint(tower.modules())
            for each in tower.modules()
        }
    return [each for each in model.modules() if each not in vars(model)[_TOWERS]]


class LeftOut(nn.Module):
    """In place of a part that takes no memory. The export copies its weights from the model's files."""

    def __init__(self, name: str, part: nn.Module) -> None:
        super().__init__()
        vars(self).update(left_out=name, part=part.to("meta"))

    def forward(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise DataError(
            f"The model's {self.left_out} is not loaded. Give it only tokens, or for images set model.towers=true."
        )

    def __getattr__(self, name: str) -> Any:
        if "part" not in vars(self) or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.part, name)


def left_out(model: nn.Module) -> dict[str, nn.Module]:
    """The parts that it has `LeftOut`, by name."""
    return {name: module.part for name, module in model.named_modules() if isinstance(module, LeftOut)}


def value_head(model: nn.Module) -> nn.Module | None:
    """A reward model's `score`: the only layer on top of the language model, if that gives one number."""
    stock = stock_model(model)
    if stock.get_output_embeddings() is not None or stock.base_model is stock:
        return None
    others = (child for child in stock.children() if child is not stock.base_model)
    sizes = {child: {each.out_features for each in child.modules() if isinstance(each, nn.Linear)} for child in others}
    heads = [child for child in sizes if sizes[child]]
    return heads[0] if len(heads) == 1 and 1 in sizes[heads[0]] else None


def vocabulary_tables(stock: Any) -> dict[str, nn.Module]:
    """The modules that have a row for each token, by name. Gemma 4 has a third, for the inputs of its layers."""
    size, ends = (
        stock.config.get_text_config(decoder=True).vocab_size,
        (stock.get_input_embeddings(), stock.get_output_embeddings()),
    )
    return {
        name: module
        for name, module in stock.named_modules()
        if module in ends or (isinstance(module, nn.Embedding) and module.num_embeddings == size)
    }


def configs_of(model: nn.Module, with_towers: bool = True) -> list[Any]:
    found = (vars(module).get("config") for module in (model.modules() if with_towers else outside_towers(model)))
    return list({id(config): config for config in found if hasattr(config, "sub_configs")}.values())


def fp32_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those that the model's authors want computed in fp32 at any precision."""
    stock = stock_model(model)
    return {param for name, param in stock.named_parameters() if must_stay_fp32(stock, name)}


def norms_and_biases(model: nn.Module) -> set[str]:
    """The names of the parameters that weight decay skips."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name, param in module.named_parameters(recurse=False)
        if param.ndim < 2 or name.endswith("bias") or (is_norm(module) and name == "weight")
    }


def embedding_tables(model: nn.Module) -> set[str]:
    """The names of the parameters whose moments 8-bit AdamW keeps in 32 bits, as in transformers' Trainer."""
    tables = {param for module in model.modules() if isinstance(module, nn.Embedding) for param in module.parameters()}
    return {name for name, param in model.named_parameters() if param in tables}


def hidden_matrices(model: nn.Module) -> set[str]:
    """The names of the blocks' weight matrices and stacks of them: all but tables, convolutions, norms and biases."""
    names = {
        f"{prefix}.{name}"
        for block_name, block in find_blocks(model).items()
        for prefix, module in block.named_modules(prefix=block_name)
        if not isinstance(module, nn.Embedding | nn.Conv1d | nn.Conv2d)
        for name, param in module.named_parameters(recurse=False)
        if param.ndim in (2, 3) and min(param.shape[-2:]) > 1
    }
    return names - norms_and_biases(model)


def ordinary_tokens(config: Any) -> np.ndarray:
    """The ids that a model treats as plain text, unlike those of padding or an image."""
    text = config.get_text_config(decoder=True)
    fields = [item for part in (config, text) for item in vars(part).items()]
    special = [value for name, value in fields if re.search("token_(id|index)$", name) and isinstance(value, int)]
    special += [each for name, ids in fields if name.endswith("token_ids") and isinstance(ids, list) for each in ids]
    return np.setdiff1d(np.arange(text.vocab_size), special)


def random_tokens(stock: Any, length: int) -> Tensor:
    """One row of ordinary tokens, on the host and always the same."""
    return torch.from_numpy(np.random.default_rng(0).choice(ordinary_tokens(stock.config), (1, length)))


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def _blocks_in(decoder: nn.Module, class_names: set[str]) -> set[nn.Module]:
    lists = [[member for member in each if _size(member)] for each in _outermost_lists(decoder)]
    declared = {
        member
        for members in lists
        for member in members
        if isinstance(member, GradientCheckpointingLayer) or type(member).__name__ in class_names
    }
    largest = max(lists, key=lambda members: sum(map(_size, members)), default=[])
    return declared or {member for member in largest if type(member).forward is not nn.Module.forward}


def _outermost_lists(module: nn.Module) -> list[nn.ModuleList]:
    if isinstance(module, nn.ModuleList):
        return [module]
    return [each for child in module.children() for each in _outermost_lists(child)]


def _size(module: nn.Module | None) -> int:
    return 0 if module is None else sum(param.numel() for param in module.parameters())
