"""Running transformers' Trainer, or one built on it, in this process or on ranks, and comparing two such runs."""

import multiprocessing
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedType
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, Seq2SeqTrainingArguments, TrainerCallback

from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from tests.support.models import VOCABULARY, document, micro_batch, perturbed, tiny_model
from tests.support.parity import TOLERANCE, assert_near

MICRO_BATCHES = 4
"""In a step, over all data ranks. Each has two rows."""

_IMAGE, _IMAGE_START = VOCABULARY, VOCABULARY + 1


def is_rank():
    """Other tests may have given pytest's own process a world of one."""
    return multiprocessing.parent_process() is not None


@contextmanager
def launched():
    """What torchrun would have told Accelerate, which keeps it for the whole process."""
    names = {}
    if is_rank():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, names):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def launching(function):
    """The pools of ranks look through a decorator that keeps `__wrapped__`."""
    wrapper = launched()(function)
    del wrapper.__wrapped__
    return wrapper


def as_fsdp2(accelerator, **settings):
    """Accelerate enters this mode by itself only on an accelerator."""
    usual = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap", "reshard_after_forward": True}
    accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**usual | settings)
    return accelerator


def arguments(folder, data_ranks=1, family=None, **changes):
    """The same micro-batches on any number of ranks."""
    usual = {
        "use_cpu": True,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": MICRO_BATCHES // data_ranks,
        "per_device_eval_batch_size": 4 // data_ranks,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,  # or rounding noise in a gradient near zero would decide a whole update
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "include_num_input_tokens_seen": "non_padding",
        "save_strategy": "no",
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    if family == "qwen3_vl":  # its loss is the mean over a batch, so the batches must be the same
        changes["per_device_eval_batch_size"] = 1
    return Seq2SeqTrainingArguments(str(folder), **usual | changes)


def build(family, lora=False, **fields):
    model = vision_model() if family == "qwen3_vl" else tiny_model(family, **fields)
    if not lora:
        return model
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "o_proj", "down_proj"], task_type="CAUSAL_LM")
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return get_peft_model(model, config)


def vision_model():
    """Its images also enter between the decoder's blocks, and its positions have three axes."""
    sizes = {"hidden_size": 32, "intermediate_size": 40}
    config = AutoConfig.for_model(
        "qwen3_vl",
        text_config=sizes
        | {"vocab_size": VOCABULARY + 4, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"head_dim": 8, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
        vision_config=sizes
        | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2, "temporal_patch_size": 1}
        | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        image_token_id=_IMAGE,
        vision_start_token_id=_IMAGE_START,
        vision_end_token_id=VOCABULARY + 2,
        video_token_id=VOCABULARY + 3,
    )
    return perturbed(lambda: AutoModelForImageTextToText.from_config(config))


def records(count=24, with_images=False):
    """Of unequal lengths. Few have an image, so ranks often differ in whether they run the vision tower."""
    made = [document(5 + index * 7 % 11, 1 + index % 4, seed=index) for index in range(count)]
    for index, record in enumerate(made[::4] if with_images else ()):
        tokens = [_IMAGE_START, *[_IMAGE] * 4, _IMAGE_START + 1]
        record["input_ids"][1:1], record["labels"][1:1] = tokens, [-100] * len(tokens)
        record["image"] = torch.randn(16, 12, generator=torch.Generator().manual_seed(index))
    return made


def collate(examples):
    batch = micro_batch([[each] for each in examples])
    del batch["position_ids"]
    if images := [each["image"] for each in examples if "image" in each]:
        batch["pixel_values"], batch["image_grid_thw"] = torch.cat(images), torch.tensor([[1, 4, 4]] * len(images))
        batch["mm_token_type_ids"] = (batch["input_ids"] == _IMAGE).long()
    return batch


def whole_of(param, values):
    """As an array, which is cheaper to send between processes."""
    return layout_of(param).assemble(local_of(values).detach()).float().numpy()


class Recorder(TrainerCallback):
    """Each step's log and whole gradients. With the logged norm, those are the gradients from before clipping."""

    def __init__(self):
        self.steps = {}

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        params = ((name.replace("._checkpoint_wrapped_module", ""), p) for name, p in model.named_parameters())
        gradients = {name: whole_of(param, param.grad) for name, param in params if param.grad is not None}
        self.steps[state.global_step + 1] = {"gradients": gradients}

    def on_log(self, args, state, control, logs, **_):
        figures = ("loss", "grad_norm", "learning_rate", "num_input_tokens_seen", "eval_loss")
        self.steps.get(state.global_step, {}).update({key: logs[key] for key in figures if key in logs})


def saved_tensors(folder):
    (path,) = folder.glob("*.safetensors")
    return load_file(path)


def assert_same_steps(actual, expected, numbers=None):
    assert list(actual) == list(numbers or expected)
    for number, step in actual.items():
        figures, expected_figures = dict(step), dict(expected[number])
        gradients, expected_gradients = figures.pop("gradients"), expected_figures.pop("gradients")
        assert figures == pytest.approx(expected_figures, rel=TOLERANCE), (number, figures, expected_figures)
        assert_same_tensors(gradients, expected_gradients, f"step {number}'s gradient of ")


def assert_same_tensors(actual, expected, what=""):
    assert actual.keys() == expected.keys()
    noise = 1e-4 * max(torch.as_tensor(each).norm().item() for each in expected.values())
    for name, values in actual.items():
        assert_near(torch.as_tensor(values), torch.as_tensor(expected[name]), what + name, noise)
