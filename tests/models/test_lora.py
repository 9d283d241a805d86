import pytest
import torch

from hyper_parallel.config.model import LoraSettings
from hyper_parallel.models.building.lora import add_adapters
from tests.support.models import tiny_model


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_adapters_have_the_type_of_their_layers(family, device):
    model = add_adapters(tiny_model(family).to(device, torch.bfloat16), LoraSettings(r=2))
    assert {param.dtype for param in model.parameters() if param.requires_grad} == {torch.bfloat16}
