"""Training with a generated file equals the stock model in one process."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from hyper_parallel.codegen.bundle import Findings, check, generate
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError
from hyper_parallel.verify.trial import verify
from tests.distributed.test_compile import ROWS, graphs_compiled_by
from tests.distributed.test_planner import shrunk
from tests.support.logs import warnings_heard
from tests.support.models import FAMILIES, document, tiny_model, uneven_rows
from tests.support.parity import assert_near, assert_same_weights
from tests.support.published import load, publish
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.runs import metrics_of, results_of, settings, train_with, write_records
from tests.support.steps import assert_matches, assert_step_matches, blueprint_of
from tests.verify.objectives import Exploring, named

STRATEGIES = {
    "tp": "{tp: 2}",
    "sp": "{tp: 2, sp: true}",
    "ulysses": "{cp: 2, cp_mode: ulysses}",
    "ring": "{cp: 2, cp_mode: ring}",
    "ep": "{ep: 2}",
}
FIELDS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"moe_intermediate_size": 16},
    "deepseek_v3": {"moe_intermediate_size": 16},
}
EXPERTS = ("mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "deepseek_v3")
# The planner refuses these. OPT's key bias has a gradient of rounding noise alone, which `cp` changes.
LEFT_OUT = {"opt": ("sp", "ulysses", "ring"), "bloom": ("sp", "ulysses", "ring"), "mamba": tuple(STRATEGIES)}
GRID = [
    (family, axis)
    for family in FAMILIES
    for axis in STRATEGIES
    if axis not in LEFT_OUT.get(family, ()) and (axis != "ep" or family in EXPERTS)
]


def write_bundle(folder, stock, *overrides, replacements=None):
    """Call on every rank. Returns the overrides that train `stock` with the bundle."""
    if dist.get_rank() == 0:
        stock.save_pretrained(folder / "model")
        config = load_config(None, [f"model.path={folder / 'model'}", "train.precision=fp32", *overrides])
        generate(config, dist.get_world_size(), folder / "bundle", replacements)
    dist.barrier()
    return [f"model.generated={folder / 'bundle'}", *overrides]


def generated_copy(folder, stock, *overrides, replacements=None):
    return blueprint_of(folder / "model", *write_bundle(folder, stock, *overrides, replacements=replacements)).build()


def verified(folder, *overrides, shrink=False):
    return verify(load_config(None, [f"model.path={folder / 'model'}", "data.seq_len=24", *overrides]), shrink)


def rows_of_many_lengths(step):
    """Packed rows of 7 to 19 tokens, then rows of 2 and 33, then of 64."""
    lengths = [(), (2, 33, 33), (64,)][step]
    return [[document(length, length - 1, seed)] for seed, length in enumerate(lengths)] or uneven_rows()


@pytest.mark.parametrize(("family", "axis"), GRID)
@on_ranks(2)
@pytest.mark.one_case_in(50)
def test_families_match_on_each_axis(family, axis, tmp_path):
    stock = tiny_model(family, **FIELDS.get(family, {}))
    assert_matches(generated_copy(tmp_path, stock, f"parallel={STRATEGIES[axis]}"), stock, rows_of_many_lengths)


@on_ranks(2)
@pytest.mark.one_case_in(2)
def test_a_blocks_class_that_also_serves_inside_another_block_does_not_split_tokens_there(tmp_path):
    stock = AutoModelForCausalLM.from_config(shrunk("zamba"))
    verdict = verified(tmp_path, *write_bundle(tmp_path, stock, f"parallel={STRATEGIES['sp']}"))
    assert dist.get_rank() or verdict["ok"]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v3", "parallel={tp:2,sp:true,cp:2,ep:2} memory.recompute=full"),
        ("qwen2_moe", "parallel={tp:2,sp:true,pp:2,pp_schedule:zbv}"),
        ("gpt_oss", "parallel={tp:2,cp:2,ep:2} memory.recompute=selective"),
        ("qwen2_moe", "parallel={tp:2,sp:true,ep:2} memory.recompute=[attention,mlp] memory.loss=full"),
        ("gpt2", "parallel={tp:2,sp:true,pp:2} memory.recompute=selective"),
        ("llama", "parallel={cp:2,cp_mode:ring,pp:2} memory.recompute=full"),
        ("gpt_oss", "parallel={cp:4,cp_mode:usp} memory.recompute=selective"),
        ("qwen3", "parallel={tp:4,sp:true} memory.recompute=full memory.swap=blocks"),
        ("phi3", "parallel={tp:2,dp_replicate:2,zero:1}"),
    ],
)
@on_ranks(4)
@pytest.mark.one_case_in(8)
def test_axes_combine_with_each_other_with_pipelines_and_with_recomputation(family, overrides, tmp_path):
    stock = tiny_model(family, **FIELDS.get(family, {}))
    overrides = overrides.replace(" ", "\n").replace(":", ": ").splitlines()
    assert_matches(generated_copy(tmp_path, stock, *overrides), stock, rows_of_many_lengths, steps=2)


@pytest.mark.parametrize(
    ("family", "strategy", "lora"),
    [
        ("gpt2", "sp", "{r: 4, dropout: 0.1}"),
        ("phi3", "tp", "{r: 4, modules_to_save: [lm_head]}"),
        ("qwen3_moe", "ep", "{r: 2, target_parameters: [experts.gate_up_proj, experts.down_proj]}"),
    ],
)
@on_ranks(2)
@pytest.mark.one_case_in(3)
def test_with_lora(family, strategy, lora, tmp_path):
    overrides = write_bundle(tmp_path, tiny_model(family), f"parallel={STRATEGIES[strategy]}", f"model.lora={lora}")
    verdict = verified(tmp_path, *overrides)
    assert dist.get_rank() or verdict["ok"]


@pytest.mark.parametrize(
    ("family", "axis"), [("qwen3_vl", "tp"), ("gemma4", "ring"), ("gemma4", "sp"), ("gemma4_moe", "sp")]
)
@on_ranks(2)
@pytest.mark.one_case_in(8)
def test_a_wrapped_model_matches_without_its_towers(family, axis, tmp_path):
    stock = load(publish(family, tmp_path / f"release{dist.get_rank()}"))
    verdict = verified(tmp_path, *write_bundle(tmp_path, stock, f"parallel={STRATEGIES[axis]}"))
    assert dist.get_rank() or verdict["ok"]


@pytest.mark.parametrize(
    ("family", "axis"), [("llama", "sp"), ("llama", "ulysses"), ("llama", "ring"), ("qwen2_moe", "ep")]
)
@on_ranks(2)
@pytest.mark.one_case_in(16)
def test_compiled_blocks_match_and_share_their_graphs(family, axis, tmp_path):
    counts = []
    for blocks in (3, 5) if axis == "sp" else (1, 3):  # under sp, only the first and the last do more
        stock, overrides = tiny_model(family, num_hidden_layers=blocks), ["train.compile=true", "memory.recompute=full"]
        with graphs_compiled_by() as graphs:
            model = generated_copy(tmp_path / str(blocks), stock, f"parallel={STRATEGIES[axis]}", *overrides)
            assert_step_matches(model, stock, ROWS)
        counts.append(graphs.call_count)
    assert 0 < counts[0] == counts[1]


@on_ranks(2)
def test_overrides_that_treat_blocks_differently(tmp_path):
    overrides = {
        "model.layers.0.mlp": {"params": {"down_proj.weight": {"tp": "Replicate()"}}},
        "model.layers.1.self_attn": {
            "params": {"q_proj.weight": {"tp": "Shard(1)"}, "o_proj.weight": {"tp": "Shard(0)"}}
        },
    }
    stock, strategy = tiny_model("qwen3", attention_bias=True), {"tp": 2, "sp": True, "plan_overrides": overrides}
    assert_matches(generated_copy(tmp_path, stock, f"parallel={json.dumps(strategy)}"), stock, steps=1)


@on_ranks(2)
def test_the_model_is_called_generates_and_reports_routers_like_the_stock_one(tmp_path):
    stock, prompt = tiny_model("qwen2_moe"), torch.tensor([[5, 9, 7]])
    model = generated_copy(tmp_path, stock, "parallel={cp: 2, ep: 2}")
    assert [type(m).__name__ for m in model.modules()] == [type(m).__name__ for m in stock.modules()]
    actual, expected = (each(input_ids=prompt, labels=prompt) for each in (model, stock))
    assert_near(actual.aux_loss, expected.aux_loss)
    assert_near(torch.stack(actual.router_logits), torch.stack(expected.router_logits))
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0, "output_router_logits": False}
    try:
        stock.generate(prompt, **options)
    except RuntimeError:  # older releases cannot generate while they report routers
        model.config.output_router_logits = stock.config.output_router_logits = False
    assert model.generate(prompt, **options).tolist() == stock.generate(prompt, **options).tolist()

    overrides = "parallel={cp: 2, ep: 2}", "model.init=random"
    drawn = blueprint_of(tmp_path / "model", *overrides, f"model.generated={tmp_path / 'bundle'}").build()
    assert_same_weights(drawn, blueprint_of(tmp_path / "model", *overrides).build())


@pytest.mark.parametrize(
    ("family", "axis", "old", "new"),
    [
        ("llama", "tp", "x = self.tp.all_reduce_in_backward(x)", "pass"),
        ("llama", "tp", "down_proj = self.tp.all_reduce(down_proj)", "pass"),
        ("llama", "tp", "return tp.all_reduce(embeddings)", "return embeddings"),
        ("llama", "ring", "self.cp.ring_attention(attention_interface)", "attention_interface"),
        ("llama", "sp", "self.tp.reduce_scatter_tokens(down_proj)", "self.tp.keep_own_tokens(down_proj)"),
        ("llama", "ulysses", "self.cp.all_to_all_to_own_tokens(attn_output)", "attn_output"),
        (
            "qwen2_moe",
            "ep",
            "rows = self.ep.run_own_experts(rows, trip)",
            "rows = 2 * self.ep.run_own_experts(rows, trip)",
        ),
        ("llama", "tp", "self.scaling = self.head_dim**-0.5", "self.scaling = 1.0"),
    ],
)
@on_ranks(2)
@pytest.mark.one_case_in(5)
def test_the_file_is_what_runs_so_verify_finds_a_wrong_edit(family, axis, old, new, tmp_path):
    overrides = write_bundle(tmp_path, tiny_model(family), f"parallel={STRATEGIES[axis]}")
    path = tmp_path / f"bundle/modeling_{family}.py"
    if dist.get_rank() == 0:
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    dist.barrier()
    with warnings_heard() as heard:
        verdict = verified(tmp_path, *overrides)
    assert any("was edited" in each for each in heard)
    assert dist.get_rank() or not verdict["ok"]


@on_ranks(2)
def test_a_bundle_serves_any_objective(tmp_path):
    generated, layout = write_bundle(tmp_path, tiny_model("llama"), "parallel.tp=2")
    usual = settings(tmp_path / "model", tmp_path, layout, named(Exploring), "train.steps=2", "output.export=false")
    if dist.get_rank() == 0:
        write_records(tmp_path / "train.jsonl")
    dist.barrier()
    assert check(load_config(None, usual), 2, tmp_path / "bundle") == Findings()
    train_with([*usual, generated])
    train_with([*usual, f"output.dir={tmp_path / 'stock/run'}"])
    for key in ("loss", "entropy", "grad_norm"):
        own, stock = ([line[key] for line in metrics_of(folder)] for folder in (tmp_path, tmp_path / "stock"))
        assert (len(own), own) == (2, pytest.approx(stock, rel=1e-5))


@on_ranks(2)
def test_a_pipeline_runs_an_edit_after_the_head_and_all_ranks_must_have_it(tmp_path):
    overrides = write_bundle(tmp_path, tiny_model("llama"), "parallel.pp=2")
    edited = shutil.copytree(tmp_path / "bundle", tmp_path / f"edited-{dist.get_rank()}") / "modeling_llama.py"
    edited.write_text(edited.read_text().replace("  loss = None\n", "  logits, loss = 2 * logits, None\n"))
    verdict = verified(tmp_path, *overrides, f"model.generated={edited.parent}")
    assert dist.get_rank() or not verdict["ok"]
    on_one_rank = [f"model.generated={edited.parent}"] * dist.get_rank()
    with pytest.raises(ConfigError, match="different files"):
        blueprint_of(tmp_path / "model", *overrides, *on_one_rank).build()


@on_ranks(2)
def test_ties_and_frozen_tables_follow_the_models_files(tmp_path):
    stock = tiny_model("llama", tie_word_embeddings=False)
    stock.config.tie_word_embeddings = True  # but the files hold two different tables
    assert_matches(generated_copy(tmp_path / "untied", stock, "parallel.tp=2"), stock, steps=1)
    frozen = AutoModelForCausalLM.from_config(shrunk("marian"))
    verdict = verified(tmp_path, *write_bundle(tmp_path, frozen, "parallel.tp=2"))
    assert dist.get_rank() or verdict["ok"]


@on_ranks(2)
def test_a_bundle_for_many_ranks_is_verified_on_a_shrunk_model(tmp_path):
    if dist.get_rank() == 0:
        tiny_model("gpt2", n_layer=5, resid_pdrop=0.1).save_pretrained(tmp_path / "model")
        generate(load_config(None, [f"model.path={tmp_path / 'model'}", "parallel.tp=2"]), 64, tmp_path / "bundle")
    dist.barrier()
    verdict = verified(tmp_path, "parallel.tp=2", f"model.generated={tmp_path / 'bundle'}", shrink=True)
    assert dist.get_rank() or verdict["ok"]


@pytest.mark.parametrize(
    ("replacements", "expected"),
    [
        ({"*RMSNorm": "Norm", "model.layers.1.mlp": "MLP"}, ["LlamaMLP", "MLP", "Norm", "Norm"]),
        ({"LlamaMLP": "MLP", "*.input_layernorm": "Norm"}, ["MLP", "MLP", "Norm", "LlamaRMSNorm"]),
    ],
)
@pytest.mark.one_case_in(2)
@on_ranks(2)
def test_a_users_own_classes_are_built_and_split(replacements, expected, tmp_path):
    stock = tiny_model("llama", mlp_bias=True)
    replacements = {pattern: f"tests.codegen.own_layers:{name}" for pattern, name in replacements.items()}
    model = generated_copy(tmp_path, stock, f"parallel={STRATEGIES['sp']}", replacements=replacements)
    first, second = model.model.layers
    assert [type(m).__name__ for m in (first.mlp, second.mlp, first.input_layernorm, model.model.norm)] == expected
    assert_matches(model, stock, steps=1)


@pytest.mark.one_case_in(2)
def test_checkpoints_and_exports_are_interchangeable_with_the_ordinary_path(saved_models, tmp_path):
    def train(folder, *overrides):
        run_on_ranks(2, train_with, overrides=settings(saved_models / "llama", folder, *usual, *overrides))

    usual = ["parallel={tp: 2, sp: true}", "train.steps=4", "output.save_every=2", "optimizer.lr=1e-2"]
    generate(load_config(None, settings(saved_models / "llama", tmp_path, *usual)), 2, tmp_path / "bundle")
    paths = {"generated": [f"model.generated={tmp_path / 'bundle'}"], "ordinary": []}
    for name, overrides in paths.items():
        (tmp_path / name).mkdir()
        write_records(tmp_path / name / "train.jsonl")
        train(tmp_path / name, *overrides)
    expected = results_of(tmp_path / "ordinary")
    for name, overrides in zip(paths, reversed(paths.values()), strict=True):
        assert results_of(tmp_path / name) == expected
        assert json.loads((tmp_path / name / "run/model/config.json").read_text())["architectures"] == [
            "LlamaForCausalLM"
        ]
        train(
            tmp_path / name,
            *overrides,
            f"output.resume={tmp_path / name / 'run/checkpoints/step-2'}",
            f"output.dir={tmp_path / name / 'again/run'}",
        )
        assert results_of(tmp_path / name / "again") == (expected[0][2:], expected[1])
