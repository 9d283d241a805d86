"""`estimate`, `search`, `plan` and `auto` with images."""

import json
import shutil
from unittest import mock

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.cpu_runs import config_of
from hyper_parallel.auto_parallel import Estimator, estimate, local_run, search
from hyper_parallel.auto_parallel.sapp_nd.images import found
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation import MemType
from hyper_parallel.cli import main
from hyper_parallel.config import load_config
from hyper_parallel.data import load_processor, load_tokenizer, prepare_data
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.structure import find_language_model
from tests.support.image_steps import folder_of
from tests.support.runs import write_records
from tests.support.vision import FAMILIES, picture, stock_model

FOUR = "estimate.images=4 estimate.image_size=[48,48]"


def config_with(settings, family="qwen3_vl", deepstack=()):
    return load_config(None, [f"model.path={folder_of(family, deepstack)}", "data.seq_len=256", *settings.split()])


def chats(folder, *counts):
    """A record for each count, with that many images of 36 tokens."""
    picture(0, 48, 48).save(folder / "a.png")
    answer = {"role": "assistant", "content": "A wave."}
    records = [
        {"messages": [{"role": "user", "content": "<image>" * n + "What?"}, answer], "images": ["a.png"] * n}
        for n in counts
    ]
    return f"data.train={write_records(folder / 'train.jsonl', records)} data.cache_dir={folder / 'cache'}"


def layer_of(result, name="towers"):
    (layer,) = (each for stage in result.placement.stages for each in stage if each.name == name)
    return layer


def kept(result):
    return sum(layer_of(result).activations.kept.values())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.one_case_in(5)
def test_the_towers_have_the_weights_and_the_operations_of_the_stock_model(family):
    config = config_with("estimate.image_size=[40,24] model.freeze=[]", family)
    estimator, stock = Estimator(config, "cpu"), stock_model(folder_of(family))
    towers, inputs = layer_of(estimator.estimate()), estimator.model.images.largest.inputs
    language_model, counted = find_language_model(stock), []
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        language_model.register_forward_pre_hook(lambda *_: counted.append(counter.get_total_flops()))
        stock(**inputs)
    assert towers.forward_flops == pytest.approx(counted[0], rel=0.01)
    of_text = {*language_model.parameters(), *stock.lm_head.parameters()}
    own = (param for name, param in stock.named_parameters() if param not in of_text and "audio" not in name)
    assert sum(unit.gradients for unit in towers.units) == sum(param.nbytes for param in own)


def test_the_data_gives_what_the_same_stated_number_does(tmp_path):
    stated = estimate(config_with(f"{FOUR} model.freeze=[]"))
    seen = estimate(config_with(f"{chats(tmp_path, 4, 0)} data.packing=false model.freeze=[]"))
    assert kept(seen) == kept(stated)
    assert layer_of(seen).flops == layer_of(stated).flops / 2
    assert "2 rows of the data's first records: 2.0 a row, and up to 4" in seen.notes[0]
    assert "estimate.images=4" in stated.notes[0]


def test_text_is_estimated_as_without_data_and_loads_no_processor(tmp_path):
    plain = estimate(config_with(""))
    with mock.patch("hyper_parallel.data.sample.load_processor", side_effect=AssertionError):
        on_text = estimate(config_with(chats(tmp_path, 0)))
    assert (on_text.stages, on_text.parameters) == (plain.stages, plain.parameters)
    assert "No image was seen in the data's first records" in on_text.notes[0]
    absent = estimate(config_with(f"data.train={tmp_path / 'absent.jsonl'}"))
    assert (absent.stages, absent.parameters) == (plain.stages, plain.parameters)
    assert "is taken to be text" in absent.notes[0]
    weights_only = estimate(config_with("model.towers=true"))
    assert weights_only.parameters == stock_model(folder_of("qwen3_vl")).num_parameters() > plain.parameters
    assert "no image" in weights_only.notes[0]
    with mock.patch.object(found, "sample_rows", side_effect=AssertionError):
        estimate(config_of("dense", chats(tmp_path, 1)))


def test_cp_shares_out_the_images_and_tp_does_not():
    estimator = Estimator(config_with(f"{FOUR} model.freeze=[] memory.recompute=none"))

    def under(**degrees):
        estimator.config = estimator.given.with_values(
            {"train.precision": "bf16-mixed"} | {f"parallel.{key}": value for key, value in degrees.items()}
        )
        return estimator.estimate()

    alone, tp, cp = under(), under(tp=2), under(cp=2)
    assert kept(tp) == kept(alone) == pytest.approx(2 * kept(cp))
    assert layer_of(tp).seconds == layer_of(alone).seconds == pytest.approx([2 * each for each in layer_of(cp).seconds])


def test_a_trained_projector_sends_backward_through_frozen_blocks():
    result = estimate(config_with(f"{FOUR} model.freeze=[vision_tower,language_model,lm_head]", "llava"))
    blocks = [layer for layer in result.placement.stages[0] if layer.is_block]
    assert all(layer.flops > 1.5 * layer.forward_flops for layer in blocks)
    assert layer_of(result).flops < 1.5 * layer_of(result).forward_flops


def test_the_balancer_gives_the_first_stage_fewer_blocks():
    layers = "model.overrides.text_config.num_hidden_layers=8 parallel.pp=2 train.global_batch=8"
    text, images = (estimate(config_with(f"{layers} {each}")) for each in ("", f"{FOUR} model.freeze=[]"))
    assert images.placement.counts[0] < text.placement.counts[0]
    assert images.stages[0].by_type_gib[MemType.IMAGE_ACTIV] > 0 == images.stages[1].by_type_gib[MemType.IMAGE_ACTIV]


def test_features_travel_as_far_as_the_blocks_that_get_them():
    settings = f"{FOUR} model.overrides.text_config.num_hidden_layers=6 parallel.pp=3 parallel.pp_layers=[1,4,1]"
    placement = estimate(config_with(settings, deepstack=(0, 1, 2))).placement
    assert placement.side_bytes == [0, 3 * 4 * 36 * 64 * 2, 0, 0]


def test_auto_has_a_large_tower_recomputed_by_the_least_recomputation():
    settings = f"{FOUR} model.freeze=[] memory.swap=none memory.recompute=auto"
    roomy = estimate(config_of("qwen3_vl", settings))
    tight = estimate(config_of("qwen3_vl", f"{settings} memory.budget_gib={roomy.peak_gib}"))
    assert set(roomy.placement.recompute) == {"none"}
    assert tight.has_headroom
    assert tight.placement.recompute[1:] == ("none", "none")
    assert kept(tight) < kept(roomy) / 2


def test_a_reference_and_a_teacher_run_their_towers():
    for objective in (
        "dpo objective.precompute_ref_log_probs=false",
        f"distill objective.teacher={folder_of('llava')}",
    ):
        result = estimate(config_with(f"{FOUR} objective.name={objective}", "llava"))
        lines = {line.term: line.gib for line in result.ledger if line.layer == f"{result.frozen[0].role}'s towers"}
        assert lines["frozen model's weights"] * 2**30 == sum(unit.weights for unit in layer_of(result).units)
        assert lines["frozen model's buffers"] > 0


def test_search_counts_them():
    settings = [FOUR, "model.freeze=[] train.global_batch=4 parallel.tp=1 parallel.cp=1"]
    ranking = search(config_with(" ".join(settings)), 2, top=1)
    again = estimate(config_with(" ".join([*settings, *ranking.candidates[0].overrides])), 2)
    assert (ranking.candidates[0].peak_gib, ranking.notes) == (again.peak_gib, again.notes[:1])
    assert again.stages[0].by_type_gib[MemType.IMAGE_ACTIV] > 0


def test_a_run_counts_its_own_images_wherever_they_are(tmp_path, caplog):
    config = config_with(f"{chats(tmp_path, *[0] * 150, 3)} {FOUR} data.packing=false model.towers=true")
    tokenizer = load_tokenizer(config.model, config.data)
    processor = load_processor(config.model, config.data, tokenizer)
    data = prepare_data(config.data, tokenizer, vocab_size=320, seed=0, workers=1, processor=processor)
    with caplog.at_level("INFO", local_run.logger.name), mock.patch("torch.distributed.get_world_size", lambda: 1):
        local_run.choose(config, data=data)
    assert "151 rows of the data: 0.0 a row, and up to 3" in caplog.text


def test_plan_shows_the_towers_on_the_first_stage(tmp_path, capfd):
    def planned(settings, *options):
        assert main(["plan", f"model.path={folder_of('llava')}", "parallel.pp=2", *settings.split(), *options]) == 0
        return capfd.readouterr().out

    parameters = json.loads(planned(chats(tmp_path, 1), "--json"))["parameters"]
    assert {tuple(each["stages"]) for name, each in parameters.items() if "vision" in name} == {(0,)}
    assert "model.multi_modal_projector" in planned("estimate.images=1").partition("Images pass through")[2]
    assert "vision" not in planned(chats(tmp_path, 0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("estimate.images=8 estimate.image_size=[48,48]", "8 x 36 tokens.* data.seq_len is 256"),
        ("estimate.images=1 model.towers=false", "estimate.images=1 needs the towers"),
        ("estimate.images=1 model.path={text}", "takes only text"),
        ("model.towers=true model.path={text}", "takes only text"),
        ("estimate.images=1 model.path={bare}", "needs the processor.* model.towers=true"),
    ],
)
def test_images_that_cannot_be_are_refused(settings, message, tmp_path):
    shutil.copy(folder_of("qwen3_vl") / "config.json", tmp_path)
    with pytest.raises(ConfigError, match=message):
        estimate(config_with(settings.format(text=config_of("dense", "").model.path, bare=tmp_path)))
