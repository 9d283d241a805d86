"""To go, once the integrations call `wrap`."""

from collections.abc import Callable
from typing import Any

from torch import nn


class ForwardWrapper:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.__wrapped__: Callable[..., Any] = module.forward

    def install(self) -> None:
        vars(self.module)["forward"] = self
