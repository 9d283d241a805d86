"""What a model is made of, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hyper_parallel.models.analysis.dataflow import Dataflow
from hyper_parallel.models.analysis.sequence_mixers import SequenceMixer, find_mixers
from hyper_parallel.models.structure import find_blocks, find_language_model, find_towers, fp32_parameters, stock_model


@dataclass(frozen=True)
class BlockAnatomy:
    mixers: tuple[SequenceMixer, ...] | None
    """The modules in which tokens meet. `None` if that is not known, since they do not run without weights."""


@dataclass(frozen=True)
class Anatomy:
    """Modules and parameters by their names in the model. The empty name is the model itself."""

    stock: str = ""
    """The transformers model inside any wrappers, such as peft's."""
    language_model: str = ""
    """The innermost transformers model around the blocks."""
    towers: tuple[str, ...] = ()
    """The encoders of images or audio, which text does not pass through."""
    blocks: dict[str, BlockAnatomy] = field(default_factory=dict)
    head: str | None = None
    """From hidden states to logits over the vocabulary."""
    extra_heads: tuple[str, ...] = ()
    """The other layers on top of the language model, such as a reward model's `score`."""
    fp32_parameters: tuple[str, ...] = ()
    """Those that the model's authors want computed in fp32 at any precision."""

    def stock_in(self, model: nn.Module) -> Any:
        return model.get_submodule(self.stock)

    def head_in(self, model: nn.Module) -> Any:
        return None if self.head is None else model.get_submodule(self.head)

    def is_for_media(self, name: str) -> bool:
        """Whether that module or parameter is beside the language model and its heads, as a tower or a projector is."""
        of_text = filter(None, (self.language_model, self.head, *self.extra_heads))
        return self.language_model != self.stock and not any(f"{name}.".startswith(f"{each}.") for each in of_text)

    def fp32_parameters_in(self, model: nn.Module) -> set[nn.Parameter]:
        """Those that it still has: a rank of a pipeline keeps only its own."""
        names = set(self.fp32_parameters)
        return {param for name, param in model.named_parameters() if name in names}


def measure_anatomy(model: nn.Module, flow: Dataflow | None) -> Anatomy:
    """`flow` is of the proxy model of `model`, if that could be traced."""
    names = {module: name for name, module in model.named_modules()}
    stock, language_model, towers = stock_model(model), find_language_model(model), find_towers(model)
    head, uncast = stock.get_output_embeddings(), fp32_parameters(model)
    mixers = find_mixers(flow) if flow else {}
    others = [names[each] for each in _beside_head(stock, head, language_model, *towers.values())]
    return Anatomy(
        stock=names[stock],
        language_model=names[language_model],
        towers=tuple(towers),
        blocks={name: BlockAnatomy(mixers.get(name)) for name in find_blocks(model)},
        head=names.get(head),
        extra_heads=tuple(name for name in others if flow is None or name in flow.calls),  # unlike a tower's projector
        fp32_parameters=tuple(name for name, param in model.named_parameters() if param in uncast),
    )


def _beside_head(stock: Any, head: nn.Module | None, language_model: nn.Module, *towers: nn.Module) -> list[nn.Module]:
    around = [each for each in stock.modules() if isinstance(each, PreTrainedModel) and head in set(each.modules())]
    holder, known = around[-1] if around else stock, {head, language_model, *towers}
    if holder is language_model:
        return []
    return [child for child in holder.children() if known.isdisjoint(child.modules()) and list(child.parameters())]
