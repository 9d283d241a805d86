"""Calling a parallel model, and `generate`, against the stock model."""

from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig

from hyper_parallel import plan_of
from hyper_parallel.errors import ConfigError, DataError
from hyper_parallel.models.building.shrink import default_config, shrink_config, without_dropout
from tests.support.logs import warnings_heard
from tests.support.models import perturbed, tiny_model
from tests.support.parity import assert_near
from tests.support.ranks import on_ranks
from tests.support.steps import assert_matches, parallel_copy

SEARCHES = [{"do_sample": False}, {"do_sample": False, "num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}]


def deep(family, **fields):
    return tiny_model(family, **{"n_layer" if family in ("gpt2", "bloom") else "num_hidden_layers": 4} | fields)


def shrunk(model_type):
    return perturbed(
        lambda: AutoModelForCausalLM.from_config(without_dropout(shrink_config(default_config(model_type))))
    )


def prompts(seed=0, device="cpu"):
    """Padded on the left, and of another length for each seed."""
    ids = torch.randint(3, 60, (2, 5 + seed), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    ids[0, :2] = mask[0, :2] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def assert_generates_alike(model, stock, searches=SEARCHES):
    """Each data rank has its own prompts and length. The first rank with those prompts decides what is sampled."""
    plan, rank = plan_of(model), dist.get_rank()
    data_rank = plan.data_rank(rank)
    first = min(each for each in range(plan.world_size) if plan.data_rank(each) == data_rank)
    length = 4 - 2 * (data_rank % 2)
    options = {"min_new_tokens": length, "max_new_tokens": length, "pad_token_id": 0}
    for search in searches:
        both = []
        for each, seed in ((model, rank), (stock, first)):
            torch.manual_seed(seed)
            inputs = prompts(data_rank, stock.device) | options | search
            both.append(each.eval().generate(**inputs, return_dict_in_generate=True, output_logits=True))
            each.train()
        assert both[0].sequences.tolist() == both[1].sequences.tolist(), search
        assert_near(torch.stack(both[0].logits), torch.stack(both[1].logits), f"logits of {search}")


def assert_answers_alike(model, stock):
    inputs = prompts(plan_of(model).data_rank(dist.get_rank()), stock.device)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    with torch.no_grad():
        actual, expected = model(**inputs), stock(**inputs)
    assert (type(actual), list(actual)) == (type(expected), list(expected))
    assert_near(actual.loss, expected.loss, "loss")
    assert_near(actual.logits, expected.logits, "logits")


def cache_in(output):
    return next(each for each in output.values() if isinstance(each, DynamicCache))


@on_ranks(2, 3)
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zbv"])
@pytest.mark.one_case_in(4)
def test_every_placement_of_stages_gives_the_stock_output_and_tokens(schedule):
    stock = deep("gemma2", num_hidden_layers=6)  # with sliding windows and tied embeddings
    model = parallel_copy(stock, pp=dist.get_world_size(), pp_schedule=schedule)
    assert_answers_alike(model, stock)
    assert_generates_alike(model, stock)


@on_ranks(2)
@pytest.mark.parametrize(
    ("schedule", "layers"), [("1f1b", (0, 4)), ("1f1b", (4, 0)), ("interleaved", (0, 1, 3, 0)), ("zbv", (0, 2, 2, 0))]
)
@pytest.mark.one_case_in(2)
def test_the_first_and_the_last_stage_may_have_no_blocks(schedule, layers):
    stock = deep("qwen3")
    assert_generates_alike(parallel_copy(stock, pp=2, pp_schedule=schedule, pp_layers=layers), stock, SEARCHES[:1])


@on_ranks(4)
@pytest.mark.parametrize(
    "strategy",
    [
        {"pp": 2},
        {"pp": 2, "pp_schedule": "zbv", "transport": "process_group"},
        {"pp": 2, "pp_schedule": "interleaved", "pp_regather": True, "transport": "process_group"},
        {"pp": 2, "dp_replicate": 2},
        {"pp": 2, "tp": 2, "sp": True, "pp_schedule": "zbv"},
        {"pp": 2, "cp": 2},
        {"pp": 2, "ep": 2, "pp_schedule": "interleaved"},
        {"tp": 2, "sp": True, "transport": "process_group"},
        {"cp": 2, "transport": "process_group"},
        {"ep": 2, "transport": "process_group"},
        {"ep": 2, "tp": 2},
        {"dp_replicate": 2, "transport": "process_group"},
    ],
    ids=str,
)
@pytest.mark.one_case_in(12)
def test_ranks_finish_at_different_times_and_training_goes_on(strategy):
    stock = deep("qwen3_moe", tie_word_embeddings=True)
    model = parallel_copy(stock, **strategy)
    assert_generates_alike(model, stock)
    assert_matches(model, stock, steps=1)
    assert_generates_alike(model, stock, SEARCHES[:1])  # with the new weights
    assert_answers_alike(model, stock)


@pytest.mark.cuda(cards=2)
@on_ranks(2, device="cuda")
def test_a_pipeline_generates_over_nccl():
    stock = deep("gemma2").cuda()
    model = parallel_copy(stock, pp=2, pp_schedule="zbv")
    assert_answers_alike(model, stock)
    assert_generates_alike(model, stock, SEARCHES[2:])


@on_ranks(4)
@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
@pytest.mark.one_case_in(2)
def test_adapters_generate_under_a_pipeline(task_type):
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type=task_type)
    stock = perturbed(lambda: get_peft_model(deep("llama"), config))
    model = parallel_copy(stock, pp=2, pp_schedule="zbv", transport="process_group")
    assert_generates_alike(model, stock, SEARCHES[2:])
    assert_matches(model, stock, steps=1)
    with model.disable_adapter(), stock.disable_adapter():
        assert_answers_alike(model, stock)


@on_ranks(2)
@pytest.mark.parametrize("family", ["gpt2", "bloom", "opt", "mamba", "deepseek_v3", "qwen3_next", "lfm2", "falcon_h1"])
@pytest.mark.one_case_in(4)
def test_other_kinds_of_cache_give_the_stock_tokens(family):
    stock = shrunk(family) if family in ("qwen3_next", "lfm2", "falcon_h1") else deep(family)
    with warnings_heard() as heard:
        assert_generates_alike(parallel_copy(stock, pp=2), stock, SEARCHES[:2])
    assert not any("without a cache" in each for each in heard)


@on_ranks(2)
@pytest.mark.parametrize("given", [False, True], ids=["made by the model", "given"])
def test_a_rank_keeps_the_keys_of_its_own_blocks_alone(given):
    stock, ids = deep("llama").eval(), prompts()["input_ids"]
    model = parallel_copy(stock, pp=2, pp_schedule="zbv")
    cache = cache_in(model(ids[:, :3], past_key_values=DynamicCache() if given else None))
    assert_near(model(ids[:, 3:], past_key_values=cache).logits, stock(ids).logits[:, 3:])
    own = [(0, 3), (1, 2)][dist.get_rank()]
    assert [layer.keys.shape for layer in cache.layers] == [
        (2, 2, 5, 6) if i in own else (2, 1, 5, 1) for i in range(4)
    ]


@on_ranks(2)
def test_a_state_that_cannot_be_divided_is_done_without():
    stock = shrunk("rwkv")  # in training mode, since it rescales its weights in the other
    model, options = parallel_copy(stock, pp=2), {"max_new_tokens": 3, "do_sample": False}
    ids = prompts()["input_ids"][1:]
    with warnings_heard() as heard:
        assert model.generate(ids, **options).equal(stock.generate(ids, **options))
    assert ["runs without a cache" in each for each in heard] == [True] * (dist.get_rank() == 0)
    with pytest.raises(ConfigError, match=r"cannot divide the state of RwkvForCausalLM.*use_cache=False"):
        model(ids)


@on_ranks(2)
def test_the_loss_has_the_balance_loss_of_all_stages():
    stock = deep("qwen3_moe", output_router_logits=True)  # its first block has no router
    assert_answers_alike(parallel_copy(stock, pp=2, pp_schedule="interleaved"), stock)


@on_ranks(2)
def test_stages_sample_alike_while_dropout_is_on():
    model = parallel_copy(deep("gpt2", resid_pdrop=0.5), pp=2, pp_layers=(1, 3))
    both = [None, None]
    dist.all_gather_object(both, model.generate(**prompts(), max_new_tokens=5, do_sample=True, pad_token_id=0).tolist())
    assert both[0] == both[1]


@on_ranks(2)
@pytest.mark.parametrize("same_seed", [True, False])
def test_generators_that_agreed_still_do_and_others_stay_apart(same_seed):
    model = parallel_copy(deep("llama"), pp=2).eval()
    torch.manual_seed(0 if same_seed else dist.get_rank())
    first, second = (model.generate(**prompts(), max_new_tokens=5, do_sample=True, pad_token_id=0) for _ in range(2))
    assert not first.equal(second)
    both = [None, None]
    dist.all_gather_object(both, torch.rand(()).item())
    assert (both[0] == both[1]) == same_seed


@on_ranks(2)
@pytest.mark.parametrize("axis", ["pp", "tp"])
def test_ranks_stop_together_at_max_time_though_their_clocks_differ(axis):
    stock, ids = deep("llama").eval(), prompts()["input_ids"][1:]
    model, options = parallel_copy(stock, **{axis: 2}), {"min_new_tokens": 8, "max_new_tokens": 8}
    expected = stock.generate(ids, **options)[:, : ids.size(1) + 3]
    clock = SimpleNamespace(time=count(step=1 + dist.get_rank()).__next__)  # rank 1's passes 5 at its third token
    with mock.patch("transformers.generation.stopping_criteria.time", clock):
        assert model.generate(ids, max_time=5, **options).equal(expected)
        assert model.generate(ids, GenerationConfig(max_time=5, **options)).equal(expected)
        model.generation_config.max_time = 5
        assert model.generate(ids, **options).equal(expected)


@on_ranks(2)
def test_what_a_pipeline_cannot_give_is_refused_on_every_rank():
    stock, ids = deep("llama"), prompts()["input_ids"]
    model = parallel_copy(stock, pp=2)
    loss, logits = model(ids, labels=ids, return_dict=False, use_cache=False)
    assert_near(logits, stock(ids).logits)
    with pytest.raises(ConfigError, match="gives no gradients"):
        loss.backward()
    for name in ("output_hidden_states", "output_attentions"):
        with pytest.raises(ConfigError, match=f"{name} needs all blocks"):
            model(ids, **{name: True})
    with pytest.raises(DataError, match="only token ids, and was given inputs_embeds"):
        model(inputs_embeds=torch.zeros(1, 3, 24))
    with pytest.raises(ConfigError, match="cannot divide a StaticCache"):
        model.generate(ids, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(ConfigError, match="Call the whole model"):
        model.model(ids)
    assert_matches(model, stock, steps=1)
