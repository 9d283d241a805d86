"""A modeling file as text, and the model that its classes build."""

import copy
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from hyper_parallel.errors import ModelError
from hyper_parallel.models.structure import find_blocks


class UntransformableError(ModelError):
    def __init__(self, architecture: str, construct: str) -> None:
        super().__init__(
            f"The code of {architecture} cannot be generated, because {construct}. Train it without model.generated."
        )


@dataclass(frozen=True)
class ModelingFile:
    module: ModuleType
    text: str

    @classmethod
    def of(cls, stock: Any) -> Self:
        """The file that defines the model's blocks. A model with several parts may have others too."""
        blocks = find_blocks(stock).values()
        around = [each for each in stock.modules() if isinstance(each, PreTrainedModel)]
        decoder = next(each for each in reversed(around) if set(blocks) <= set(each.modules())) if blocks else stock
        module = sys.modules[type(decoder).__module__]
        try:
            return cls(module, inspect.getsource(module))
        except (OSError, TypeError):
            raise UntransformableError(type(stock).__name__, f"{module.__name__} has no source file") from None

    @classmethod
    def imported(cls, text: str, path: Path | None = None) -> Self:
        """Runs exactly `text`, and leaves no bytecode beside it. Debuggers find it at `path`, if it has one."""
        name = "hyper_parallel_generated_" + hashlib.sha256(f"{path}\n{text}".encode()).hexdigest()[:12]
        if name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = filename = _filename_of(path.resolve()) if path else f"/not/stored/{name}.py"
            if path is None:  # transformers reads a model's source
                linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
            try:
                with working_directory_importable():
                    exec(compile(text, filename, "exec", dont_inherit=True), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return cls(sys.modules[name], text)

    @property
    def name(self) -> str:
        return Path(self.module.__file__ or "").name

    def defines(self, cls: type) -> bool:
        return cls.__module__ == self.module.__name__

    def build_like(self, stock: Any, original: "ModelingFile") -> Any:
        """`stock` once more on the meta device, with this file's classes in place of those of the `original`."""

        def rebuilt(model: Any, config: Any) -> Any:
            cls = type(model)
            return (getattr(self.module, cls.__name__) if original.defines(cls) else cls)(config)

        def swap(_parent: nn.Module, _name: str, part: nn.Module | None) -> Any:
            """For the parts that a model builds through `AutoModel`."""
            is_original = isinstance(part, PreTrainedModel) and original.defines(type(part))
            return rebuilt(part, getattr(part, "config", None)) if is_original else None

        with torch.device("meta"), _default_dtype(stock.config.dtype), register_module_module_registration_hook(swap):
            model = rebuilt(stock, copy.deepcopy(stock.config))
        model.name_or_path = stock.name_or_path
        tensors, expected = model.state_dict(keep_vars=True), stock.state_dict(keep_vars=True)
        for name in {**expected, **tensors}:
            found, wanted = (list(each[name].shape) if name in each else "missing" for each in (tensors, expected))
            if found != wanted:
                raise ModelError(
                    f"{name} is {found} in the generated model, and {wanted} in the stock one. Edited and replaced "
                    "classes must keep the stock parameters, so that weights and checkpoints fit."
                )
            tensors[name].data = tensors[name].data.to(expected[name].dtype)
        # A model's files may change which parameters are tied, and loading thaws those that a class froze.
        twins: dict[nn.Parameter, nn.Parameter] = {}
        for name, param in stock.named_parameters(remove_duplicate=False):
            holder, _, slot = name.rpartition(".")
            twin = twins.setdefault(param, nn.Parameter(torch.empty_like(param), param.requires_grad))
            model.get_submodule(holder).register_parameter(slot, twin)
        return model.train()


@contextmanager
def working_directory_importable() -> Iterator[None]:
    """For a user's own classes. `python -m` has it so already, and an installed command does not."""
    folder = str(Path.cwd())
    sys.path.append(folder)
    try:
        yield
    finally:
        sys.path.reverse()
        sys.path.remove(folder)
        sys.path.reverse()


def _filename_of(path: Path) -> str:
    """transformers takes a file in `models/NAME/` for one of its own, and prints errors about NAME."""
    return f"{path.parent}/././{path.name}" if path.parent.parent.name == "models" else str(path)


@contextmanager
def _default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
