import threading
from collections import Counter

import pytest
import torch
from torch.distributed.tensor import Replicate

from hyper_parallel import Strategy, forward_backward, parallelize, plan_of
from hyper_parallel.codegen.planner_overlay import CodegenShardingPlanner, use_codegen_planner_overlay
from hyper_parallel.core.modules import joined
from hyper_parallel.distributed import Plan, ShardingPlanner
from hyper_parallel.distributed.apply import planning_only
from hyper_parallel.errors import ConfigError
from tests.distributed.test_planner import COLUMN, ROW, MegatronMLP, MixesFeatures, on_meta, shrunk, with_mlp
from tests.distributed.test_step import with_lora
from tests.support.models import tiny_model

WHOLE = dict.fromkeys(("tp", "cp", "ep"), Replicate())


def listed(plan):
    return Counter(joined(owner, name) for owner, spec in plan.modules.items() for name in spec.params)


def leftovers(plan):
    return {owner: spec for owner, spec in plan.modules.items() if not spec.is_boundary}


@pytest.mark.parametrize(
    ("family", "strategy"),
    [("llama", {"tp": 2}), ("gpt2", {}), ("gpt_oss", {"tp": 2, "sp": True, "ep": 2}), ("qwen2_moe", {"ep": 2})],
)
def test_every_parameter_is_listed_once_and_no_decision_changes(family, strategy):
    model = on_meta(family)
    usual, audit = (kind(Strategy(**strategy)).plan(model) for kind in (ShardingPlanner, CodegenShardingPlanner))
    assert listed(audit) == Counter(name for name, _ in model.named_parameters())
    assert audit.model_copy(update={"modules": usual.modules}) == usual
    assert audit.modules.keys() - leftovers(audit).keys() == usual.modules.keys()
    assert Plan.from_json(audit.to_json()) == audit
    for owner, spec in leftovers(audit).items():
        assert spec.params == {name: WHOLE for name, _ in model.get_submodule(owner).named_parameters(recurse=False)}
        assert (spec.in_src, spec.in_dst, spec.out_src, spec.out_dst) == (None,) * 4


def test_a_tied_bias_is_listed_by_the_layer_that_splits_it():
    counts = listed(CodegenShardingPlanner(Strategy(tp=2)).plan(on_meta(shrunk("bert"))))
    assert (counts["cls.predictions.decoder.bias"], counts["cls.predictions.bias"]) == (1, 0)


def test_frozen_and_declared_parameters_get_no_entry():
    model = on_meta("gpt2")
    model.transformer.wpe.weight.requires_grad_(False)
    overrides = {"*.ln_1": {"params": {"weight": WHOLE}}, "transformer.ln_f": {"params": {"bias": WHOLE}}}
    audit = CodegenShardingPlanner(Strategy(tp=2), plan_overrides=overrides, derive=False).plan(model)
    assert set(listed(audit).values()) == {1}
    assert "transformer.h.1.ln_2" in leftovers(audit)
    assert not {"transformer.wpe", "transformer.h.1.ln_1", "transformer.ln_f"} & leftovers(audit).keys()

    adapted = with_lora(tiny_model("gpt2"))
    audit = CodegenShardingPlanner(Strategy(tp=2)).plan(adapted)
    assert all(listed(audit)[name] == 1 for name, param in adapted.named_parameters() if param.requires_grad)
    assert not leftovers(audit)


def test_a_split_leftover_is_an_error():
    layers = {f"*.{name}_proj": {"params": {"weight": ROW if name == "o" else COLUMN}} for name in "qkvo"}
    with pytest.raises(ConfigError, match=r"self_attn\.sinks has the split role column"):
        CodegenShardingPlanner(Strategy(tp=2), plan_overrides=layers, derive=False).plan(on_meta("gpt_oss"))


@pytest.mark.parametrize(("mlp", "is_split"), [(MegatronMLP, True), (MixesFeatures, False)])
def test_linear_fc_layers_belong_to_their_mlp(mlp, is_split):
    modules = CodegenShardingPlanner(Strategy(tp=2)).plan(with_mlp(mlp)).modules
    assert not any("linear_fc" in name for name in modules)
    assert {"linear_fc1.weight", "linear_fc2.weight"} <= modules["model.layers.0.mlp"].params.keys()
    assert modules["model.layers.0.mlp"].is_boundary == is_split


def test_the_overlay_only_attaches_the_audit_plan():
    model = on_meta("gpt2")
    before = [(name, type(module), list(module.parameters(recurse=False))) for name, module in model.named_modules()]
    with use_codegen_planner_overlay():
        assert parallelize(model, Strategy(tp=2), world_size=64) is model
    assert plan_of(model) == CodegenShardingPlanner(Strategy(tp=2), 64).plan(model)
    assert plan_of(model).strategy.dp_shard == 32
    assert before == [(name, type(m), list(m.parameters(recurse=False))) for name, m in model.named_modules()]
    with pytest.raises(ConfigError, match="a plan that was not applied"):
        forward_backward(model, [{"input_ids": torch.ones(1, 2), "labels": torch.ones(1, 2)}])
    with pytest.raises(ConfigError, match="world_size=64, but there are 1 ranks"):
        parallelize(model, Strategy(tp=2), world_size=64)


def test_the_overlay_nests_ends_after_an_exception_and_stays_in_its_thread():
    seen = []
    with use_codegen_planner_overlay():
        with pytest.raises(KeyError), use_codegen_planner_overlay():
            raise KeyError
        seen.append(planning_only.get())
        thread = threading.Thread(target=lambda: seen.append(planning_only.get()))
        thread.start()
        thread.join()
    assert [*seen, planning_only.get()] == [CodegenShardingPlanner, None, None]
