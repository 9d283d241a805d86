"""Values as people type them, in a file, an override and a flag."""

import argparse
from functools import reduce

import pytest

from hyper_parallel.auto_parallel.device import load_device
from hyper_parallel.cli import estimate, export, train
from hyper_parallel.config import dump_config, load_config
from hyper_parallel.errors import ConfigError

CARD = "memory_gib: 80GB\nbf16_tflops: 989\nmem_bw_gb_s: 3350\nintra_node_gb_s: 450\ntype: CUDA\n"


@pytest.fixture(params=["file", "override"])
def load(request, tmp_path):
    def load(key, text):
        if request.param == "override":
            return load_config(None, ["model.path=m", f"{key}={text}"])
        lines = [f"{'  ' * depth}{name}:" for depth, name in enumerate(key.split("."))]
        (tmp_path / "a.yaml").write_text("\n".join(lines) + f" {text}\n")
        return load_config(tmp_path / "a.yaml", ["model.path=m"])

    return load


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("optimizer.name", "AdamW", "adamw"),
        ("optimizer.name", "adamw_torch", "adamw"),
        ("optimizer.betas", "(0.9, 0.95)", (0.9, 0.95)),
        ("optimizer.warmup_ratio", "7 %", 0.07),
        ("train.precision", "BF16", "bf16"),
        ("train.precision", "torch.bfloat16", "bf16"),
        ("train.precision", "bf16_mixed", "bf16-mixed"),
        ("train.steps", "None", None),
        ("train.steps", "\uff11\uff10", 10),
        ("train.clip_norm", "off", 0),
        ("train.clip_norm", "1.500", 1.5),
        ("memory.budget_gib", "79.250", 79.25),
        ("model.lora.alpha", "16.000", 16),
        ("model.overrides", "{rope_scaling: {factor: 4.000}}", {"rope_scaling": {"factor": 4.0}}),
        ("train.max_minutes", "1.125", 1.125),
        ("train.max_minutes", "1.5h", 90),
        ("train.global_batch", "Auto", "auto"),
        ("memory.budget_gib", "80GB", 80),
        ("memory.budget_gib", "'512 MiB'", 0.5),
        ("memory.swap", "None", "none"),
        ("memory.recompute", "false", "none"),
        ("memory.recompute", "Attention, MLP", ("attention", "mlp")),
        ("data.eval", "2%", 0.02),
        ("data.eval", "2\xa0%", 0.02),
        ("data.eval", "None", None),
        ("data.ignore_fields", "label,id", ("label", "id")),
        ("data.chat_template", "None", None),
        ("output.resume", "false", "never"),
        ("output.resume", "true", "auto"),
        ("output.resume", "Never", "never"),
        ("output.report_to", "wandb,TensorBoard", ("wandb", "tensorboard")),
        ("output.save_minutes", "off", None),
        ("model.lora", "None", None),
        ("model.lora.target_modules", "q_proj", ["q_proj"]),
        ("model.lora.target_modules", "q_proj,v_proj", ["q_proj", "v_proj"]),
        ("model.lora.target_modules", "'q_proj, self_attn.v_proj'", ["q_proj", "self_attn.v_proj"]),
        ("model.lora.target_modules", "all", "all-linear"),
        ("model.lora.modules_to_save", "embed_tokens,lm_head", ["embed_tokens", "lm_head"]),
        ("model.lora.bias", "None", "none"),
        ("model.overrides", "{a: None, b: none, c: 'None'}", {"a": None, "b": "none", "c": "None"}),
    ],
)
def test_a_value_is_what_was_plainly_meant(load, tmp_path, key, text, expected):
    config = load(key, text)
    assert reduce(getattr, key.split("."), config) == expected
    (tmp_path / "dump.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "dump.yaml") == config


def test_what_only_resembles_a_keyword_or_thousands_stays(load):
    assert load("data.train.path", "none").data.train[0].path == "none"
    assert load("data.train", "{path: a/b, name: no}").data.train[0].name == "no"
    source = load("data.train", "{path: a/b, name: none, split: none, revision: None}").data.train[0]
    assert (source.name, source.split, source.revision) == ("none", "none", None)
    assert load("output.dir", "10.000").output.dir == "10.000"
    assert load("train.clip_norm", "1.000").train.clip_norm == 1
    assert load("memory.budget_gib", "79.125").memory.budget_gib == 79.125
    for pattern in ("lm_head", ".*(q|v)_proj", "model.layers.[0-9]{1,2}.mlp.up_proj"):
        assert load("model.lora.target_modules", pattern).model.lora.target_modules == pattern


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("train.steps", "10.000", "two ways.*Write 10000"),
        ("train.steps", "'1.000'", "two ways.*Write 1000"),
        ("train.steps", "10,000", "Write 10000"),
        ("data.seq_len", "4.096", "Write 4096"),
        ("train.max_minutes", "1.440", "Write 1440"),
        ("model.overrides.rope_theta", "1.000.000", "Write 1000000"),
        (
            "memory.recompute",
            "true",
            "^memory.recompute=true .* 'full', 'attention', 'mlp' or 'norm', or a list.$",
        ),
        ("memory.recompute", "fulll", "^memory.recompute=fulll is not valid: it should be 'auto'"),
        ("train.steps", "10²", "should be a whole number"),
        ("train.steps", "10\u202f000", "Write 10000"),
        ("optimizer.lr", "0,0001", "has a comma"),
        ("data.eval", "0,02", "has a comma"),
        ("output.dir", "“runs/a”", "curly quotes"),
        ("data.train", "[“a.jsonl”]", "curly quotes"),
        ("output.dir", "runs/a\u200b", r"invisible character U\+200B"),
        ("output.dir", r'"runs\new"', "control characters"),
        ("data.seq_len", "1e9", "at most 16,777,216"),
        ("train.micro_batch", "1000000000", "at most 65,536"),
        ("train.global_batch", "1e9", "at most 16,777,216"),
        ("parallel.dp_shard", "1e12", "at most 1,048,576"),
        ("parallel", "{tp: 65536, cp: 65536}", "The limit is 1,048,576"),
        ("parallel.timeout_s", "1e300", "at most 1,000,000,000"),
        ("model.lora.r", "1e9", "at most 65,536"),
    ],
)
def test_a_doubtful_or_absurd_value_is_refused_with_its_cause(load, key, text, cause):
    with pytest.raises(ConfigError, match=cause):
        load(key, text)


@pytest.mark.parametrize("space", ["\t", "\xa0"])
def test_other_spaces_separate_as_a_space_does_and_stay_inside_a_value(tmp_path, space):
    text = "model:_\n_\n  path:_m_# why\n_# a note\n  overrides: {a:_b_c,_d: 'e_f'}_\ntrain:\n  steps: 3_\n"
    (tmp_path / "a.yaml").write_text(text.replace("_", space))
    config = load_config(tmp_path / "a.yaml")
    assert (config.model.path, config.train.steps) == ("m", 3)
    assert config.model.overrides == {"a": f"b{space}c", "d": f"e{space}f"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_device_file_is_read_as_a_config_is(tmp_path, encoding):
    (tmp_path / "card.yaml").write_bytes(CARD.encode(encoding))
    card = load_device(str(tmp_path / "card.yaml"))
    assert (card.memory_gib, card.bf16_tflops, card.mem_bw_gb_s, card.type) == (80, 989, 3350, "cuda")


def parsed(command, *words):
    command.add_arguments(parser := argparse.ArgumentParser())
    return parser.parse_args(words)


def test_flags_are_read_as_keys_are():
    assert parsed(export, "a", "b", "--dtype", "BFloat16").dtype == "bf16"
    arguments = parsed(estimate, "--devices", "1_024", "--engine", "FSDP2")
    assert (arguments.devices, arguments.engine) == (1024, "fsdp2")


@pytest.mark.parametrize(
    ("command", "flag", "cause"),
    [
        (estimate, "--devices=1.024", "Write 1024"),
        (estimate, "--devices=1000000000000", "from 1 to 1,048,576"),
        (estimate, "--html=“a.html”", "curly quotes"),
        (train, "--nproc=100000", "from 1 to 1,024"),
    ],
)
def test_a_doubtful_or_absurd_flag_is_refused_with_its_cause(capsys, command, flag, cause):
    with pytest.raises(SystemExit):
        parsed(command, flag)
    assert cause in capsys.readouterr().err
