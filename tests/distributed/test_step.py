"""`parallelize` and `forward_backward` in the situations where other libraries go wrong."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

from hyper_parallel import HSDPModule, Strategy, forward_backward, parallelize, plan_of
from hyper_parallel.config import MemoryConfig
from hyper_parallel.distributed import Plan, ShardingPlanner
from hyper_parallel.errors import ConfigError, DataError, ModelError
from tests.support.logs import warnings_heard
from tests.support.models import (
    VOCABULARY,
    document,
    micro_batch,
    perturbed,
    stock_losses,
    tiny_config,
    tiny_model,
    uneven_rows,
)
from tests.support.parity import assert_near, assert_same_gradients, whole
from tests.support.ranks import on_ranks
from tests.support.steps import assert_matches, assert_step_matches, own_micro_batches, parallel_copy

every_level = pytest.mark.parametrize("zero", [1, 2, 3])
both_transports = pytest.mark.parametrize("transport", ["process_group", "peer_memory"])
both_losses = pytest.mark.parametrize("loss", ["chunked", "full"])


@every_level
@on_ranks(2)
def test_every_labelled_token_of_a_step_weighs_the_same(zero):
    def rows(step):
        return [[document(41, labelled, seed=step + labelled)] for labelled in (1, 3, 17, 40)]

    stock, metrics = tiny_model("llama"), {}
    model = parallel_copy(stock, zero=zero)
    assert_matches(model, stock, rows, size=1)
    forward_backward(model, own_micro_batches(model, rows(0)), metrics)
    assert metrics == {"tokens": 164, "labelled_tokens": 61}


@both_losses
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@on_ranks(3)
def test_ranks_with_no_label_or_no_row(family, loss):
    stock = tiny_model(family)
    model = parallel_copy(stock, MemoryConfig(loss=loss))
    assert_matches(model, stock, lambda step: [[document(9, 0, step)], [document(8, 5, step + 9)]])


@on_ranks(2)
def test_a_step_with_no_label_at_all_warns_and_adds_no_gradient():
    model = parallel_copy(tiny_model("llama"))
    with warnings_heard() as heard:
        loss = forward_backward(model, [micro_batch([[document(9, 0, seed=1)]])])
    assert heard == ["None of this step's 18 tokens has a label, so it has no gradient."][dist.get_rank() :]
    assert loss == 0
    assert all(param.grad is None for param in model.parameters())


@both_transports
@every_level
@on_ranks(2)
def test_evaluation_between_steps(zero, transport):
    stock = tiny_model("llama")
    model = parallel_copy(stock, zero=zero, transport=transport)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            loss = forward_backward(model, own_micro_batches(model, uneven_rows(), size=1))
            assert_near(loss, stock_losses(stock, uneven_rows())[0])
        assert all(param.grad is None for param in model.parameters())
        assert_matches(model, stock, steps=1)


@both_losses
@on_ranks(2)
def test_left_padding_is_masked(loss):
    stock = tiny_model("llama")
    model = parallel_copy(stock, MemoryConfig(loss=loss))
    batch = {key: value.flip(1) for key, value in micro_batch([[document(9, 9, 0)], [document(5, 5, 1)]]).items()}
    batch["labels"][1, 4] = -100
    del batch["position_ids"]
    expected = stock(**batch).loss
    expected.backward()
    assert_near(forward_backward(model, [batch]), expected)
    assert_same_gradients(model, stock)


IMAGE_TOKEN = VOCABULARY - 1


def tiny_vision_model():
    vision = CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = LlavaConfig(vision_config=vision, text_config=tiny_config("llama"), image_token_id=IMAGE_TOKEN)
    return perturbed(lambda: LlavaForConditionalGeneration(config))


def with_images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.cat([torch.full((1, 4 * count), IMAGE_TOKEN), torch.randint(3, 60, (1, 7), generator=generator)], 1)
    labels = ids.clone()
    labels[:, :-6] = -100
    images = {"pixel_values": torch.randn(count, 3, 8, 8, generator=generator)} if count else {}
    return {"input_ids": ids, "labels": labels, **images}


def one_tower_call_for_each_image(model):
    at_once = model.model.get_image_features

    def one_by_one(pixel_values, **keywords):
        first, *others = (at_once(pixel_values=image[None], **keywords) for image in pixel_values)
        first.pooler_output = [features for output in (first, *others) for features in output.pooler_output]
        return first

    model.model.get_image_features = one_by_one
    return model


@both_transports
@on_ranks(2)
def test_ranks_may_call_the_vision_tower_unequally(transport):
    stock, model = (one_tower_call_for_each_image(tiny_vision_model()) for _ in range(2))
    parallelize(model, Strategy(transport=transport))
    assert plan_of(model).blocks == ("model.language_model.layers.0", "model.language_model.layers.1")
    for step, calls in enumerate([(1, 0), (2, 1), (0, 0)]):
        batches = [with_images(count, seed=10 * step + rank) for rank, count in enumerate(calls)]
        expected = sum(stock(**batch).loss for batch in batches) / 2
        expected.backward()
        assert_near(forward_backward(model, [batches[dist.get_rank()]]), expected)
        assert_same_gradients(model, stock)
        model.zero_grad()
        stock.zero_grad()


def with_lora(stock, **fields):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        options = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        return get_peft_model(stock, LoraConfig(**options | fields))


@both_transports
@every_level
@on_ranks(2)
def test_fp32_adapters_beside_a_frozen_bf16_base(zero, transport):
    stock = with_lora(tiny_model("llama").bfloat16())
    model = parallel_copy(stock, MemoryConfig(loss="full"), zero=zero, transport=transport)
    base = {name: param.clone() for name, param in stock.named_parameters() if not param.requires_grad}
    # The same shapes as the stock run, since bf16 rounds differently in others.
    assert_matches(model, stock, lambda step: [[document(9, 8, seed=2 * step + rank)] for rank in range(2)], steps=1)
    for name, param in model.named_parameters():
        assert param.dtype == (torch.bfloat16 if name in base else torch.float32)
        assert name not in base or torch.equal(whole(param), base[name])


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"use_dora": True},
    ],
    ids=str,
)
@on_ranks(3)
def test_lora(fields):
    stock = with_lora(tiny_model("qwen3"), **fields)
    assert_matches(parallel_copy(stock), stock)


@pytest.mark.parametrize("reentrant", [False, True])
@every_level
@on_ranks(2)
def test_the_models_own_checkpointing(zero, reentrant):
    stock = tiny_model("llama")
    model = parallel_copy(stock, zero=zero, transport="process_group")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches(model, stock)


@pytest.mark.one_case_in(3)
@both_transports
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("synced_gpus", [None, True])
@on_ranks(2)
def test_generate_ends_at_different_lengths_and_training_goes_on(synced_gpus, lora, transport):
    stock = with_lora(tiny_model("llama")) if lora else tiny_model("llama")
    model = parallel_copy(stock, transport=transport)
    length = (2, 9)[dist.get_rank()]
    prompt = torch.tensor([[5, 9 + dist.get_rank(), 7]])
    options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False, "pad_token_id": 0}
    for _ in range(2):
        tokens = model.generate(input_ids=prompt, synced_gpus=synced_gpus, **options)
        assert tokens.tolist() == stock.generate(input_ids=prompt, **options).tolist()
        assert_matches(model, stock, steps=1)


@on_ranks(4)
def test_ranks_with_different_seeds_get_the_weights_of_the_first():
    def build(seed):
        torch.manual_seed(seed)
        stock = AutoModelForCausalLM.from_config(tiny_config("llama"))
        return get_peft_model(stock, LoraConfig(target_modules="all-linear", init_lora_weights=False))

    assert_step_matches(parallelize(build(dist.get_rank()), Strategy(dp_replicate=2)), build(0), uneven_rows())


@on_ranks(2)
def test_a_parallel_model_is_still_its_class_to_transformers():
    stock = tiny_model("mixtral")
    model = parallel_copy(stock)
    assert isinstance(model, HSDPModule)
    assert str(type(model)) == str(type(stock))
    ids = torch.tensor([[5, 6, 7]])
    output, expected = (each(input_ids=ids, output_hidden_states=True) for each in (model, stock))
    assert_near(output.aux_loss, expected.aux_loss)
    assert_near(torch.stack(output.hidden_states), torch.stack(expected.hidden_states))


def test_a_plan_needs_no_weights_or_ranks_and_survives_json():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config("llama"))
    plan = ShardingPlanner(Strategy(dp_replicate=4), world_size=1024).plan(model)
    assert not dist.is_initialized()
    assert (plan.strategy.dp_shard, plan.blocks) == (256, ("model.layers.0", "model.layers.1"))
    assert Plan.model_validate_json(plan.model_dump_json()) == plan


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (Strategy(dp_shard=3), "dp_shard=3 .* needs 3 ranks, but there are 2"),
        (Strategy(dp_replicate=3), "needs a multiple of 3 ranks"),
    ],
)
@on_ranks(2)
def test_a_strategy_that_cannot_work_is_refused(strategy, message):
    with pytest.raises(ConfigError, match=message):
        parallelize(tiny_model("llama"), strategy)


@on_ranks(2)
def test_misuse_is_refused():
    stock = tiny_model("llama")
    with pytest.raises(ConfigError, match="Call parallelize"):
        forward_backward(stock, [])
    with pytest.raises(ModelError, match="Use fully_shard"):
        parallelize(torch.nn.Linear(1, 1))
    with pytest.raises(ConfigError, match=r"model\.overrides\.layerdrop=0"):
        parallelize(tiny_model("opt", layerdrop=0.1))
    model = parallelize(copy.deepcopy(stock))
    with pytest.raises(ConfigError, match="parallel already"):
        parallelize(model)
    ids = torch.tensor([[5, 6]])
    for batch, message in [
        ({"input_ids": ids}, "labels or shift_labels"),
        ({"input_ids": ids, "labels": ids[:, 1:]}, r"labels has shape \[1, 1\]"),
        ({"input_ids": ids, "labels": ids + 61}, "label 67 is outside the 67 tokens"),
    ]:
        with pytest.raises(DataError, match=message):
            forward_backward(model, [batch])
