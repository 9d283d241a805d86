import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from hyper_parallel import MixedPrecisionPolicy, Strategy, clip_grad_norm_, forward_backward, parallelize, plan_of
from hyper_parallel.config import MemoryConfig
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.distributed import Plan, ShardingPlanner
from hyper_parallel.distributed.expert_parallel.exchange import Exchange
from hyper_parallel.errors import ConfigError
from tests.support.models import document, perturbed, tiny_model, uneven_rows
from tests.support.parity import assert_near
from tests.support.ranks import on_ranks
from tests.support.steps import assert_matches, assert_step_matches, own_micro_batches, parallel_copy

FIELDS = {"mixtral": {"num_local_experts": 4}, "qwen3_moe": {"output_router_logits": True, "moe_intermediate_size": 16}}


def moe(family, **fields):
    return tiny_model(family, **FIELDS.get(family, {}) | fields)


@pytest.mark.one_case_in(2)
@on_ranks(2)
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_families_match(family):
    stock = moe(family)
    model = parallel_copy(stock, ep=2)
    assert_matches(model, stock)
    assert [len(local_of(p)) for name, p in model.named_parameters() if name.endswith("experts.down_proj")][-1] == 2


@on_ranks(4)
@pytest.mark.parametrize(
    "strategy",
    [
        {"ep": 4},
        {"ep": 2},
        {"ep": 2, "zero": 1, "transport": "process_group"},
        {"ep": 2, "dp_replicate": 2},
        {"ep": 2, "tp": 2},
        {"ep": 2, "tp": 2, "sp": True},
        {"ep": 4, "cp": 2},
        {"cp": 4, "cp_mode": "ring"},
    ],
    ids=str,
)
@pytest.mark.one_case_in(4)
def test_expert_router_and_dense_gradients_match_with_the_balance_loss_on(strategy):
    stock = moe("qwen2_moe")
    assert_matches(parallel_copy(stock, **strategy), stock, steps=2)


@on_ranks(4)
def test_shared_experts_that_run_last_match_under_tensor_parallelism():
    stock = moe("deepseek_v3", moe_intermediate_size=16)
    assert_matches(parallel_copy(stock, ep=2, tp=2, sp=True), stock, steps=1)


@on_ranks(2)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_widths_that_suit_no_grouped_kernel_match(family):
    stock = moe(family, intermediate_size=7, experts_implementation="eager")
    assert_matches(parallel_copy(stock, ep=2), stock, steps=1)


@on_ranks(4)
def test_one_expert_a_rank_is_sharded_evenly():
    stock = moe("mixtral", num_local_experts=2, num_experts_per_tok=1)
    model = parallel_copy(stock, ep=2)
    assert local_of(model.model.layers[0].mlp.experts.down_proj).shape == (1, 12, 40)
    assert_matches(model, stock, steps=1)


@on_ranks(2)
@pytest.mark.parametrize("ep", [1, 2])
def test_a_rank_whose_experts_get_no_token_takes_part(ep):
    stock = moe("deepseek_v3")
    stock.model.layers[1].mlp.gate.e_score_correction_bias[2:] = -100
    model = parallel_copy(stock, ep=ep)
    assert_matches(model, stock, steps=2)
    metrics = {}
    forward_backward(model, own_micro_batches(model, uneven_rows()), metrics)
    assert ep == 1 or (metrics["expert_imbalance"], metrics["ep_imbalance"]) == (2, 2)


@on_ranks(2)
def test_imbalance_counts_the_real_choices_and_no_filler():
    stock, rows, metrics, choices = moe("qwen3_moe"), [[document(11, 5, seed=0)]], {}, []
    model = parallel_copy(stock, ep=2)
    forward_backward(model, own_micro_batches(model, rows), metrics)  # the second rank has no row
    stock.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, args: choices.append(args[1]))
    stock(input_ids=torch.tensor([rows[0][0]["input_ids"]]))
    loads = choices[0].flatten().bincount(minlength=4).float()
    assert_near(metrics["expert_imbalance"], loads.max() / loads.mean())
    assert_near(metrics["ep_imbalance"], loads.view(2, 2).sum(1).max() / (loads.sum() / 2))


@on_ranks(2)
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3"])
@pytest.mark.parametrize("recompute", ["full", ("mlp",)], ids=str)
def test_the_balance_loss_and_shared_experts_count_once_under_recomputation(family, recompute):
    stock = moe(family)
    assert_matches(parallel_copy(stock, MemoryConfig(recompute=recompute), ep=2), stock, steps=1)


@on_ranks(2)
def test_the_balance_loss_is_of_whole_rows_whatever_type_the_outputs_have():
    stock = moe("qwen2_moe")
    model = parallelize(
        copy.deepcopy(stock), Strategy(cp=2), mp_policy=MixedPrecisionPolicy(output_dtype=torch.float64)
    )
    assert_matches(model, stock, steps=1)


@on_ranks(2)
@pytest.mark.parametrize(("family", "shared"), [("qwen2_moe", "shared_expert"), ("deepseek_v3", "shared_experts")])
def test_shared_experts_run_once_while_the_tokens_travel_both_ways(family, shared):
    model, events = parallel_copy(moe(family, num_hidden_layers=1, first_k_dense_replace=0), ep=2), []
    forward_backward(model, own_micro_batches(model, uneven_rows()[:2]))  # past the probe

    def note(_module, _args, output):
        events.append("shared")
        output.register_hook(lambda _: events.append("shared"))

    model.model.layers[0].mlp.get_submodule(shared).down_proj.register_forward_hook(note)
    send, wait = Exchange.send, Exchange.wait
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Exchange, "send", lambda *args, **kwargs: events.append("send") or send(*args, **kwargs))
        patch.setattr(Exchange, "wait", lambda self: events.append("wait") or wait(self))
        forward_backward(model, own_micro_batches(model, uneven_rows()[:2]))
    assert " ".join(events) == "send shared wait send wait send wait send shared wait"


@on_ranks(2)
@pytest.mark.parametrize("inner", [16, 7], ids=["grouped kernel", "loop"])
def test_the_host_reads_from_the_device_once_a_layer(inner):
    model, reads = parallel_copy(moe("qwen3_moe", moe_intermediate_size=inner), ep=2), []
    forward_backward(model, own_micro_batches(model, uneven_rows()[:2]))

    class Reads(torch.overrides.TorchFunctionMode):
        """On the CPU, what has been through `cpu` is told from the rest by its address."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, result = getattr(function, "__name__", ""), function(*args, **kwargs or {})
            if name == "cpu" or (args and any(args[0] is each for each in on_host)):
                on_host.append(result)
            if name in ("cpu", "tolist", "item", "__bool__", "__int__", "nonzero", "bincount", "unique"):
                reads.extend([] if any(args[0] is each for each in on_host[:-1]) else [name])
            return result

    on_host, experts = [], model.model.layers[1].mlp.experts
    forward = experts.forward

    def watched(*args):
        with Reads():
            return forward(*args)

    experts.forward = watched
    forward_backward(model, own_micro_batches(model, uneven_rows()[:2]))
    assert reads == ["cpu"]


@on_ranks(4)
@pytest.mark.parametrize("strategy", [{"ep": 2}, {"tp": 2}, {"pp": 2}], ids=str)
def test_the_largest_gradient_is_found_across_meshes(strategy):
    stock = moe("qwen3_moe", tie_word_embeddings=True)
    model = parallel_copy(stock, **strategy)
    assert_step_matches(model, stock, uneven_rows())
    for order in (2, torch.inf):
        expected = torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.01, order)
        assert_near(clip_grad_norm_(model.parameters(), 0.01, order), expected, f"norm {order}")


@pytest.mark.one_case_in(2)
@on_ranks(2, 4)
def test_adapters_on_experts_are_split_with_them():
    config = LoraConfig(r=3, target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    stock = perturbed(lambda: get_peft_model(moe("qwen3_moe"), config))
    assert_matches(parallel_copy(stock, ep=2), stock, steps=2)


@on_ranks(2)
def test_ranks_may_generate_for_unequal_lengths():
    stock = moe("mixtral", output_router_logits=False).eval()
    model, options = parallel_copy(stock, ep=2), {"max_new_tokens": 2 + 4 * dist.get_rank(), "do_sample": False}
    prompt = torch.tensor([[5, 6, 7 + dist.get_rank()]])
    assert model.generate(prompt, **options).equal(stock.generate(prompt, **options))


@on_ranks(1)
@pytest.mark.parametrize(("is_on", "words"), [(True, "is on, with weight 0.5"), (False, "is off; model.overrides")])
def test_the_run_says_whether_the_balance_loss_is_on(is_on, words):
    model = parallel_copy(moe("mixtral", output_router_logits=is_on))
    with mock.patch("hyper_parallel.models.language_model.logger") as logger:
        forward_backward(model, own_micro_batches(model, uneven_rows()))
    template, state = logger.info.call_args.args
    assert words in template % state


@on_ranks(2)
def test_a_plan_with_experts_survives_json():
    stock = moe("deepseek_v3")
    plan = plan_of(parallel_copy(copy.deepcopy(stock), ep=2))
    assert Plan.from_json(plan.to_json()) == plan
    planned = plan.model_dump(mode="json")["parameters"]["model.layers.1.mlp.experts.down_proj"]
    assert (planned["role"], planned["placements"]["ep"]) == ("expert", "Shard(0)")


@pytest.mark.parametrize(
    ("family", "ranks", "settings", "message"),
    [
        ("llama", 2, {"ep": 2}, "it has no experts"),
        ("qwen3_moe", 3, {"ep": 3}, "its 4 experts cannot be dealt out evenly. Use ep=1, 2 or 4"),
        ("qwen3_moe", 6, {"ep": 4}, "ep=4 does not divide the 6 ranks .* ep=1, 2, 3 or 6"),
        (
            "qwen3_moe",
            2,
            {"ep": 2, "plan_overrides": {"*.experts": {"params": {"down_proj": {"ep": "Replicate"}}}}},
            "makes it Shard",
        ),
        (
            "qwen3_moe",
            2,
            {"plan_overrides": {"*.experts": {"params": {"down_proj": {"ep": "Shard(0)"}}}}},
            "makes it Replicate",
        ),
    ],
)
def test_what_cannot_work_is_refused(family, ranks, settings, message):
    with pytest.raises(ConfigError, match=message):
        ShardingPlanner(Strategy(**settings), ranks).plan(moe(family))
