"""Running a vision-language model's own forward up to its language model, to see what that is given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from hyper_parallel.core.modules import enclosing, joined, standing_in
from hyper_parallel.errors import ModelError
from hyper_parallel.models.analysis.anatomy import Anatomy
from hyper_parallel.models.mixers.attention import attention_functions
from hyper_parallel.models.structure import is_composite, outside_towers, vocabulary_tables

DecoderInputs = dict[str, Any]


class Wrapper:
    """What stands around the language model. Make it before any module is replaced by a stand-in."""

    def __init__(self, model: nn.Module, anatomy: Anatomy) -> None:
        self.model, self.anatomy, self.stock = model, anatomy, anatomy.stock_in(model)
        self.decoder = model.get_submodule(anatomy.language_model)
        self.blocks = {name: model.get_submodule(name) for name in anatomy.blocks}
        self.embedding = self.stock.get_input_embeddings()
        tables = {joined(anatomy.stock, name): each for name, each in vocabulary_tables(self.stock).items()}
        self.tables = {
            name: each for name, each in tables.items() if name != anatomy.head and not enclosing(name, tables)
        }
        self.keeps_to_span = False
        """Whether an image has been seen to leave the tokens around it as they are."""
        outside_towers(model)  # settled now, while a pipeline's rank still has all blocks to tell the towers from
        self._around_decoder = [each for each in self.stock.modules() if self.decoder in each.children()]
        self._for_media = [each for name, each in model.named_modules() if anatomy.is_for_media(name)]

    @classmethod
    def of(cls, model: nn.Module, anatomy: Anatomy) -> Self | None:
        config = anatomy.stock_in(model).config
        is_wrapper = is_composite(config) and anatomy.language_model != anatomy.stock
        return cls(model, anatomy) if is_wrapper else None

    @property
    def trains_towers(self) -> bool:
        """Or their projectors."""
        return any(param.requires_grad for each in self._for_media for param in each.parameters(recurse=False))

    def trained_tower_blocks(self) -> list[nn.Module]:
        towers = [self.model.get_submodule(name) for name in self.anatomy.towers]
        trained = (tower for tower in towers if any(param.requires_grad for param in tower.parameters()))
        return [each for tower in trained for each in tower.modules() if isinstance(each, GradientCheckpointingLayer)]

    def refusal(self, cause: str) -> ModelError:
        return ModelError(
            f"{type(self.stock).__name__} cannot be trained on images here, because {cause}. "
            "Train it on text, or through transformers' Trainer."
        )

    @contextmanager
    def until_decoder(
        self, lookups: Mapping[str, Callable[[Tensor], Tensor]], make_mask: Callable[..., Any]
    ) -> Iterator[Callable[[Mapping[str, Any]], DecoderInputs]]:
        """Gives a function from the model's inputs to its language model's. No hook around either runs.

        Args:
            lookups: In place of these `tables`.
            make_mask: In place of transformers' function that makes a mask.
        """

        def run(inputs: Mapping[str, Any]) -> DecoderInputs:
            try:
                type(self.stock).forward(self.stock, **inputs, use_cache=False)
            except _Reached as reached:
                given = {name: each for name, each in reached.args[0].items() if each is not None}
                if "inputs_embeds" in given and given["inputs_embeds"].shape[:2] != inputs["input_ids"].shape:
                    raise self.refusal("it adds tokens of its own to those of its processor") from None
                return given
            raise self.refusal("its forward does not call its language model")

        with (
            _forgetting(self._around_decoder),
            attention_functions(self.model, "until_decoder", _reach, make_mask),
            standing_in(self.model, {**lookups, self.anatomy.language_model: _reach}),
        ):
            yield run


@contextmanager
def _forgetting(modules: Sequence[nn.Module]) -> Iterator[None]:
    """A model may keep its last positions for `generate`, and use them on the next text."""
    before = [dict(vars(each)) for each in modules]
    try:
        yield
    finally:
        for module, state in zip(modules, before, strict=True):
            vars(module).update(state)


class _Reached(BaseException):
    """Not an `Exception`, so that no model takes it for a failure."""


def _reach(*_args: Any, **kwargs: Any) -> NoReturn:
    raise _Reached(kwargs)
