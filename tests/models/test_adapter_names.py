"""Every name in `model.lora` must match something."""

import pytest

from hyper_parallel.blueprint import plan_for
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.building.shrink import default_config, shrink_config
from tests.support.steps import blueprint_of


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("llama", "target_modules: [q_proj, vproj]", r"target_modules names vproj.*Did you mean v_proj\?"),
        ("llama", "target_modules: [q_proj, layers.2.mlp.up_proj]", "names layers.2.mlp.up_proj"),
        ("llama", "target_modules: [q_proj, embed_tokens], layers_to_transform: [0]", "names embed_tokens"),
        ("mixtral", "target_modules: [w1, w3, qproj]", "names qproj"),
        ("mixtral", "target_modules: [q_proj], target_parameters: [experts.down_proj, experts.up]", "names experts.up"),
        ("llama", "use_rslora: 'false'", "use_rslora=false is text"),
        ("llama", "exclude_modules: [q_proj, vproj]", "exclude_modules names vproj"),
        ("llama", "exclude_modules: '.*vision.*'", "exclude_modules names"),
        ("llama", "exclude_modules: q_proj", r"as a list, such as \[q_proj\]"),
        ("llama", "rank_pattern: {q_proj: 4, vproj: 4}", "rank_pattern names vproj"),
        ("llama", "target_modules: [q_proj], alpha_pattern: {v_proj: 4}", "alpha_pattern names v_proj"),
        ("llama", "target_modules: [q_proj], layers_to_transform: [1, 2]", "layers_to_transform names 2"),
        ("llama", "target_modules: [q_proj], layers_to_transform: [1], layers_pattern: [layers, h]", "names h,"),
        ("llama", "target_modules: '.*(q_proj|vproj)'", r"names vproj.*Did you mean v_proj\?"),
        ("llama", "target_modules: '.*[0-9]{1,2}.(?:self_attn|mpl).*_proj'", "names mpl"),
        ("llama", "target_modules: '.*q_proj|.*vproj'", r"names \.\*vproj"),
        ("llama", "target_modules: '(q_proj'", "does not suit"),
    ],
)
def test_one_name_of_several_that_matches_nothing_is_refused(family, fields, message, saved_models):
    settings = [f"model.path={saved_models / family}", f"model.lora={{{fields}}}"]
    with pytest.raises(ConfigError, match=message):
        plan_for(load_config(None, settings), 1)
    with pytest.raises(ConfigError, match=message):
        blueprint_of(saved_models / family, settings[1])


@pytest.mark.parametrize(
    ("family", "fields", "adapted"),
    [
        ("mixtral", "target_modules: [q_proj, w1, w2, w3]", {"q_proj", "experts"}),
        ("llama", "target_modules: '(?!.*(vision|audio)).*(self_attn|mlp).(q|up)_proj'", {"q_proj", "up_proj"}),
        ("llama", "target_modules: '(?i).*(Q|V)_PROJ'", {"q_proj", "v_proj"}),
        ("llama", r"target_modules: '(\w|\W)+q_proj'", {"q_proj"}),
        ("qwen3", "target_modules: [q_proj, lm_head], modules_to_save: [lm_head]", {"q_proj"}),
        (
            "llama",
            "target_modules: [q_proj, v_proj], layers_to_transform: 0, rank_pattern: {'^model.*q_proj': 4}",
            {"q_proj", "v_proj"},
        ),
    ],
)
def test_names_that_peft_follows_are_taken(family, fields, adapted, saved_models):
    model = blueprint_of(saved_models / family, f"model.lora={{{fields}}}").model
    names = (name.replace(".base_layer", "") for name, _ in model.named_parameters())
    assert {name.partition(".lora_")[0].rpartition(".")[2] for name in names if ".lora_" in name} == adapted


@pytest.mark.parametrize("excluded", ["null", "[down_proj]", "'.*down_proj'"])
def test_all_linear_stays_out_of_a_tower(excluded, tmp_path):
    shrink_config(default_config("gemma3")).save_pretrained(tmp_path)
    model = blueprint_of(tmp_path, "model.init=random", f"model.lora.exclude_modules={excluded}").model
    trained = [name for name, param in model.named_parameters() if param.requires_grad]
    assert {"vision" in name for name in trained} == {False}
    assert any("down_proj" in name for name in trained) == (excluded == "null")


def test_a_list_that_also_names_a_towers_layers_adapts_the_language_model(published):
    model = blueprint_of(published("qwen3_vl"), "model.lora.target_modules=[q_proj,qkv]").model
    trained = {name.split(".")[-4] for name, param in model.named_parameters() if param.requires_grad}
    assert trained == {"q_proj"}
