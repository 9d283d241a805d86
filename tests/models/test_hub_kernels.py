"""transformers' `use_kernels`, which replaces or removes the forward of some layers at each change of mode."""

import copy
import os
import pickle
import sys
from contextlib import contextmanager, nullcontext
from types import MethodType
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from hyper_parallel import Strategy, fully_shard, parallelize
from hyper_parallel.config import MemoryConfig
from hyper_parallel.core.activation_memory import checkpoint_wrapper
from hyper_parallel.core.fully_shard.policies import MixedPrecisionPolicy
from hyper_parallel.core.hub_kernels import import_bitsandbytes_without_its_kernel
from hyper_parallel.core.wrap import Order, instead, wrap, wrappers_of
from hyper_parallel.errors import ConfigError
from hyper_parallel.integration.llamafactory import HyperParallelArguments, HyperParallelTrainer, fsdp2_prepare_model
from hyper_parallel.integration.llamafactory.context_parallel import cp_prepare_model
from hyper_parallel.integration.prepare import prepare_model
from hyper_parallel.integration.transformers import Trainer
from tests.support.logs import warnings_heard
from tests.support.models import tiny_model, uneven_rows
from tests.support.ranks import on_ranks
from tests.support.steps import assert_step_matches
from tests.support.trainers import arguments, as_fsdp2, collate, launched, records

kernels = pytest.importorskip("kernels")

IS_ON_BY_DEFAULT = hasattr(PreTrainedModel, "reset_kernels")
NORMS = MemoryConfig(recompute=["norm"])


class Repository:
    """Stands in for one on the Hub, and counts how often its kernel is fetched and run."""

    layer_name = "Kernel"

    def __init__(self, layer_class):
        self.fetches, self.calls, self._layer_class = 0, 0, layer_class

    def load(self):
        def forward(module, hidden_states):
            self.calls += 1
            return self._layer_class.forward(module, hidden_states)

        self.fetches += 1
        return type("Kernel", (nn.Module,), {"forward": forward})


@contextmanager
def offered(layer_class=LlamaRMSNorm, name="RMSNorm"):
    """A kernel for each mode, on the CPU."""
    training, inference = Repository(layer_class), Repository(layer_class)
    mapping = {name: {"cpu": {kernels.Mode.TRAINING: training, kernels.Mode.INFERENCE: inference}}}
    with kernels.use_kernel_mapping(mapping):
        yield training, inference


def load(folder, asks=False, **options):
    model = AutoModelForCausalLM.from_pretrained(folder / "llama", **options, **{"use_kernels": True} if asks else {})
    assert model.use_kernels == (asks or IS_ON_BY_DEFAULT)
    return model


def asking():
    return mock.patch.dict(os.environ, USE_HUB_KERNELS="1")


def recomputed_norms(model):
    return sum(
        len(wrappers_of(module, Order.RECOMPUTE)) for module in model.modules() if isinstance(module, LlamaRMSNorm)
    )


def change_modes(model):
    for _ in range(2):
        model.eval().train()


@pytest.mark.parametrize("strategy", [{}, {"tp": 2, "sp": True}, {"pp": 2}], ids=str)
@on_ranks(2)
def test_no_kernel_is_fetched_and_recomputed_norms_stay_so(saved_models, strategy):
    model = load(saved_models)
    with offered() as repositories:
        parallelize(model, Strategy(**strategy), memory=NORMS)
        change_modes(model)
        assert_step_matches(model, tiny_model("llama"), uneven_rows())
    assert [each.fetches for each in repositories] == [0, 0]
    assert recomputed_norms(model) == (2 if "pp" in strategy else 4)


@pytest.mark.parametrize("asks", [False, True])
@on_ranks(1)
def test_fully_shard_fetches_kernels_only_if_asked(saved_models, asks):
    with asking() if asks else nullcontext():
        model = load(saved_models, asks)
        for module in (*model.model.layers, model):
            fully_shard(module)
        with offered() as repositories:
            change_modes(model)
    assert [bool(each.fetches) for each in repositories] == [asks, asks]


@pytest.mark.skipif(not IS_ON_BY_DEFAULT, reason="this transformers loads no kernel unasked")
@on_ranks(1)
def test_kernels_that_came_by_default_are_removed_and_a_users_own_forward_is_not(saved_models):
    with offered() as (_, inference), warnings_heard() as heard:
        model = load(saved_models)
        parallelize(model)
        assert_step_matches(model.train(), tiny_model("llama"), uneven_rows())
    assert (inference.fetches, inference.calls) == (1, 0)
    assert ["USE_HUB_KERNELS=1" in each for each in heard] == [True]

    plain = load(saved_models)
    own = plain.model.norm.forward = MethodType(LlamaRMSNorm.forward, plain.model.norm)
    change_modes(parallelize(plain))
    assert vars(plain.model.norm)["forward"] is own


@on_ranks(2)
def test_kernels_that_were_asked_for_follow_the_mode_and_leave_our_wrappers(saved_models):
    with asking(), offered() as (training, inference):
        model = parallelize(load(saved_models, asks=True), Strategy(tp=2), memory=NORMS)
        assert inference.calls == 0  # the planner runs on the CPU, which a real kernel cannot
        wrap(model.model.layers[0].mlp.act_fn, instead(nn.functional.silu), Order.KERNEL)
        assert_step_matches(model.train(), tiny_model("llama"), uneven_rows())
        training.calls = inference.calls = 0
        model(input_ids=torch.tensor([[3, 4]])).logits.sum().backward()
        assert (training.calls, inference.calls) == (1, 0)  # the last norm, which is not recomputed
        with torch.no_grad():
            model.eval()(input_ids=torch.tensor([[3, 4]]))
        assert (training.calls, inference.calls) == (1, 1)
    assert recomputed_norms(model) == 4
    assert wrappers_of(model.model.layers[0].mlp.act_fn)


@on_ranks(2)
def test_a_kernel_that_would_bypass_the_split_is_refused(saved_models):
    with asking(), mock.patch.object(LlamaMLP, "kernel_layer_name", "MLP", create=True), offered(LlamaMLP, "MLP"):
        model = parallelize(load(saved_models, asks=True), Strategy(tp=2))
        with pytest.raises(ConfigError, match=r"LlamaMLP.*use_kernels=False"):
            model.train()


@pytest.mark.parametrize("path", ["trainer", "llamafactory", "reference", "mesh"])
@on_ranks(2)
def test_the_integrations_fetch_no_kernel(saved_models, tmp_path, path):
    model = load(saved_models).train(path == "reference")
    with launched(), offered() as repositories:
        if path == "trainer":
            data = {"train_dataset": records(), "eval_dataset": records(4), "data_collator": collate}
            trainer = Trainer(model=model, args=arguments(tmp_path, 2, max_steps=1), memory=NORMS, **data)
            trainer.train()
            trainer.evaluate()
            assert recomputed_norms(model) == 4
        elif path == "llamafactory":
            accelerator, hp_args = as_fsdp2(Accelerator(cpu=True)), HyperParallelArguments(cp_size=2)
            fsdp2_prepare_model(accelerator, cp_prepare_model(model, accelerator, hp_args), hp_args)
        elif path == "reference":
            given = {"model": tiny_model("llama"), "args": arguments(tmp_path, 2), "ref_model": model}
            HyperParallelTrainer(HyperParallelArguments(), **given)
            assert not model.training
        else:
            prepare_model(model, Accelerator(cpu=True), init_device_mesh("cpu", (2,)), MixedPrecisionPolicy())
        change_modes(model)
    assert [each.fetches for each in repositories] == [0, 0]


def test_a_wrapper_survives_on_a_model_that_is_not_parallel(saved_models):
    model = load(saved_models, asks=True)
    checkpoint_wrapper(model.model.norm)
    for each in (model, copy.deepcopy(model)):
        change_modes(each)
        assert recomputed_norms(each) == 1
    assert wrappers_of(pickle.loads(pickle.dumps(checkpoint_wrapper(LlamaRMSNorm(4)))))


def test_bitsandbytes_fetches_no_kernel_as_it_is_imported(tmp_path, monkeypatch):
    """A stand-in, since the real one does so only on some processors, and can be imported only once."""
    (tmp_path / "bitsandbytes.py").write_text("import kernels\nkernel = kernels.get_kernel('a/b').gemm_4bit_forward")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules), mock.patch.object(kernels, "get_kernel") as fetch:
        sys.modules.pop("bitsandbytes", None)
        import_bitsandbytes_without_its_kernel()
        assert (sys.modules["bitsandbytes"].kernel, fetch.called, kernels.get_kernel) == (None, False, fetch)
