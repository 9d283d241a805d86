"""From a checkpoint to a Hugging Face folder, in one process."""

import json
import shutil
from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hyper_parallel.checkpoint.description import Description
from hyper_parallel.checkpoint.export_saved import export_checkpoint
from hyper_parallel.checkpoint.saved import Checkpoint
from hyper_parallel.cli import main
from hyper_parallel.errors import CheckpointError, ConfigError
from hyper_parallel.integration.checkpoints import save_checkpoint
from tests.support.memory import live_tensor_bytes
from tests.support.models import tiny_model
from tests.support.parity import assert_near
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.runs import settings, train_with, write_records
from tests.support.steps import blueprint_of

IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture
def run(saved_models, tmp_path):
    """Two steps from `tmp_path/source`, with a checkpoint after each."""

    def run(ranks, family, *overrides):
        write_records(tmp_path / "train.jsonl")
        shutil.copytree(saved_models / family, tmp_path / "source", dirs_exist_ok=True)
        common = ["train.steps=2", "output.save_every=1", "optimizer={lr: 0.03, schedule: constant}"]
        run_on_ranks(ranks, train_with, overrides=settings(tmp_path / "source", tmp_path, *common, *overrides))
        return tmp_path / "run"

    return run


def contents(folder):
    def read(path):
        if path.suffix == ".safetensors":
            return {key: (tensor.dtype, tensor.tolist()) for key, tensor in load_file(path).items()}
        if path.suffix == ".md":
            return path.read_text()
        fields = json.loads(path.read_text())
        return fields | {key: sorted(fields[key] or ()) for key in fields.keys() & {"target_modules"}}

    return {str(path.relative_to(folder)): read(path) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("ranks", "family", "overrides"),
    [
        (3, "llama", ["output.export_dtype=bf16"]),
        (4, "phi3", ["parallel.tp=2"]),
        (2, "gpt2", ["model.init=random"]),
        (2, "deepseek_v3", []),
        (4, "llama", ["parallel.pp=2", "parallel.tp=2"]),
        (4, "qwen2_moe", ["parallel.pp=2", "parallel.ep=2"]),
        (
            2,
            "llama",
            ["parallel.pp=2", "model.lora={r: 2, modules_to_save: [embed_tokens], ensure_weight_tying: true}"],
        ),
        (2, "qwen3", ["parallel.tp=2", "model.lora={r: 2, modules_to_save: [lm_head]}"]),
    ],
)
@pytest.mark.one_case_in(2)
def test_it_writes_what_the_run_exported_without_the_source_model(ranks, family, overrides, run, tmp_path):
    folder = run(ranks, family, *overrides)
    shutil.rmtree(tmp_path / "source")
    for unneeded in folder.glob("checkpoints/step-2/[or]*.safetensors"):
        unneeded.unlink()
    assert export_checkpoint(folder, tmp_path / "export") == folder / "checkpoints/step-2"
    assert contents(tmp_path / "export") == contents(folder / "model")


def test_the_command_exports_split_experts_from_the_middle_of_a_run(run, tmp_path, capsys):
    layout = ["parallel.ep=4", "memory.recompute=full"]
    folder = run(4, "qwen2_moe", *layout)
    arguments = ["export", str(folder / "checkpoints/step-1"), str(tmp_path / "export"), "--dtype", "fp16"]
    with mock.patch("hyper_parallel.launch.messages.show_messages"):
        assert (main([*arguments, "--merge"]), main(arguments), main(arguments)) == (2, 0, 2)
    assert "Leave out --merge" in capsys.readouterr().err
    run(4, "qwen2_moe", *layout, "train.steps=1", f"output.dir={tmp_path}/short", "output.export_dtype=fp16")
    middle, short = contents(tmp_path / "export"), contents(tmp_path / "short/model")
    assert middle.pop("README.md") == short.pop("README.md").replace("train.steps: 1", "train.steps: 2")
    assert middle == short
    assert (
        load_file(tmp_path / "export/model.safetensors").keys()
        == load_file(tmp_path / "source/model.safetensors").keys()
    )


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", ["model.lora={r: 2, use_dora: true}"]),
        ("gpt2", ["model.lora={r: 2, bias: all}"]),
        ("llama", ["model.lora={r: 2, target_modules: [embed_tokens], use_rslora: true}"]),
        ("llama", ["model.lora={r: 2, modules_to_save: [lm_head]}"]),
        ("llama", ["model.lora={r: 2, modules_to_save: [embed_tokens], ensure_weight_tying: true}"]),
        ("mixtral", ["model.lora.r=2"]),
        ("qwen3", ["model.lora.r=2", "model.init=random"]),
    ],
)
@pytest.mark.one_case_in(3)
def test_a_merged_adapter_gives_the_adapted_models_logits(family, overrides, run, tmp_path):
    folder = run(2, family, *overrides)
    export_checkpoint(folder, tmp_path / "adapter")
    export_checkpoint(folder, tmp_path / "merged", merge=True)
    trained, adapted = (
        AutoPeftModelForCausalLM.from_pretrained(each) for each in (folder / "model", tmp_path / "adapter")
    )
    merged, report = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        expected = trained(input_ids=IDS).logits
        assert torch.equal(adapted(input_ids=IDS).logits, expected)
        assert_near(merged(input_ids=IDS).logits, expected)
        with trained.disable_adapter():
            assert (trained(input_ids=IDS).logits - expected).norm() > 0.01 * expected.norm()


def test_merging_finds_a_base_that_has_moved_and_refuses_another(run, tmp_path):
    folder = run(1, "llama", "model.lora.r=2")
    (tmp_path / "source").rename(tmp_path / "moved")
    other = tiny_model("llama")
    other.model.norm.weight.data += 1
    other.save_pretrained(tmp_path / "other")
    for base in (None, str(tmp_path / "other")):
        with pytest.raises(CheckpointError, match="--base"):
            export_checkpoint(folder, tmp_path / "merged", merge=True, base=base)
    export_checkpoint(folder, tmp_path / "merged", merge=True, base=str(tmp_path / "moved"))
    with pytest.raises(ConfigError, match="not an empty folder"):
        export_checkpoint(folder, tmp_path / "merged")
    with pytest.raises(CheckpointError, match="holds no checkpoint"):
        export_checkpoint(tmp_path / "moved", tmp_path / "export")


def most_bytes_held(folder, into):
    held, read = [], Checkpoint._read

    def counting_read(*arguments):
        held.append(live_tensor_bytes() if len(held) % 5 == 0 else 0)
        return read(*arguments)

    with mock.patch.object(Checkpoint, "_read", counting_read):
        export_checkpoint(folder, into)
    return max(held) - held[0]


def test_it_holds_few_tensors_at_a_time(run, tmp_path):
    folder = run(2, "qwen3")
    largest = max(tensor.nbytes for tensor in load_file(folder / "model/model.safetensors").values())
    assert most_bytes_held(folder, tmp_path / "export") <= 2 * largest


@pytest.mark.parametrize("has_file", [True, False])
def test_end_tokens_join_the_generation_config(has_file, saved_models, tmp_path):
    shutil.copytree(saved_models / "llama", tmp_path, dirs_exist_ok=True)
    if not has_file:
        (tmp_path / "generation_config.json").unlink()
    files = Description(blueprint_of(tmp_path).source, end_token_ids=[7, 2]).files
    (tmp_path / "generation_config.json").write_bytes(files["generation_config.json"])
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id == [2, 7]


@on_ranks(1)
def test_a_trainers_checkpoint_points_to_the_model_beside_it(tmp_path):
    save_checkpoint(tiny_model("llama"), None, tmp_path / "checkpoint-1")
    with pytest.raises(ConfigError, match=r"saved by a Trainer.*checkpoint-1\.$"):
        export_checkpoint(tmp_path / "checkpoint-1/hyper_parallel", tmp_path / "out")
