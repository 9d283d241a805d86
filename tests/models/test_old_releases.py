"""What older releases of transformers get wrong is refused, or mended."""

from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from hyper_parallel import forward_backward
from hyper_parallel.config import ModelConfig
from hyper_parallel.errors import ModelError
from hyper_parallel.models import old_releases
from hyper_parallel.models.building.build import build_on_meta
from hyper_parallel.models.building.shrink import default_config, shrink_config
from tests.support.models import document, micro_batch, tiny_config
from tests.support.ranks import on_ranks
from tests.support.steps import parallel_copy


def with_release(release):
    return mock.patch.object(old_releases.transformers, "__version__", release)


@pytest.mark.parametrize("model_type", ["nemotron_h", "zamba2"])
@on_ranks(1)
def test_a_scan_that_sees_later_tokens_is_refused_before_the_first_step(model_type):
    model = parallel_copy(AutoModelForCausalLM.from_config(shrink_config(default_config(model_type))))
    batch = micro_batch([[document(9, 2, seed=0)]])
    with with_release("5.14.1"), pytest.raises(ModelError, match=r"see later ones.*transformers>=5\.15"):
        forward_backward(model, [batch])
    with with_release("5.15.0.dev0"):
        assert forward_backward(model, [batch]).isfinite()


@pytest.mark.parametrize("width", [0, 8])
def test_gemma_4_takes_images_only_without_layer_embeddings(width):
    with torch.device("meta"):
        config = transformers.Gemma4Config(text_config={"hidden_size_per_layer_input": width, "num_hidden_layers": 6})
        stock = AutoModelForImageTextToText.from_config(config)
    with with_release("5.26.0"):
        old_releases.refuse_images_beside_layer_embeddings(stock)
    with with_release("5.25.1"):
        if width:
            with pytest.raises(ModelError, match=r"transformers>=5\.26"):
                old_releases.refuse_images_beside_layer_embeddings(stock)
        else:
            old_releases.refuse_images_beside_layer_embeddings(stock)


@pytest.mark.parametrize(("stored", "asked"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_a_reward_model_has_the_type_that_is_asked_for_throughout(stored, asked):
    model = build_on_meta(tiny_config("llama", dtype=stored), ModelConfig(path="tiny"), asked, needs={"values"})
    assert {param.dtype for param in model.parameters()} == {asked}
