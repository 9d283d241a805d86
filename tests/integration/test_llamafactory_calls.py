"""The calls of LlamaFactory's main branch, in its order, under the real Trainer and Accelerate."""

import functools
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from hyper_parallel.integration import llamafactory as backend
from hyper_parallel.integration.llamafactory import context_parallel, expert_parallel
from hyper_parallel.platform import get_platform
from tests.support.parity import assert_near
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.trainers import (
    Recorder,
    arguments,
    as_fsdp2,
    assert_same_steps,
    assert_same_tensors,
    build,
    collate,
    launched,
    launching,
    records,
    saved_tensors,
)


class InOrder(transformers.Seq2SeqTrainer):
    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)


class Client(InOrder):
    """Owns the loop, and calls the backend where LlamaFactory does."""

    def __init__(self, hp_args, plugin, **keywords):
        self.hp_args, self.plugin = hp_args, plugin
        super().__init__(**keywords)

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        as_fsdp2(self.accelerator, **self.plugin)
        self.is_fsdp_enabled = True

    def prepare(self, accelerator, model):
        if self.hp_args.cp_size > 1:
            model = context_parallel.cp_prepare_model(model, accelerator, self.hp_args)
        if self.hp_args.ep_size > 1:
            model = expert_parallel.ep_prepare_model(model, accelerator, self.hp_args)
        return backend.fsdp2_prepare_model(accelerator, model, self.hp_args)

    def clip(self, parameters, max_norm, norm_type=2):
        self.accelerator.unscale_gradients()
        (recorded,) = self.accelerator._models
        assert isinstance(recorded, backend.HSDPModule)
        return backend.clip_grad_norm_(list(parameters), max_norm, norm_type=norm_type)

    def train(self, *args):
        with (
            mock.patch("accelerate.accelerator.fsdp2_prepare_model", self.prepare),
            mock.patch.object(self.accelerator, "clip_grad_norm_", self.clip),
        ):
            return super().train(*args)

    def get_train_dataloader(self):
        batches = BatchSampler(self._get_train_sampler(), self._train_batch_size, drop_last=False)
        order = [index for batch in batches for index in batch * self.hp_args.cp_size]
        repeated = BatchSampler(order, self._train_batch_size, drop_last=False)
        return self.accelerator.prepare(
            DataLoader(self.train_dataset, batch_sampler=repeated, collate_fn=self.data_collator)
        )

    def create_optimizer(self):
        backend.wrap_optimizer_with_skip_dtensor_dispatch(super().create_optimizer())
        return self.optimizer

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        inputs, ends_step = self._prepare_inputs(inputs), self.accelerator.sync_gradients
        if (size := self.hp_args.cp_size) > 1:
            inputs = context_parallel.shard_inputs_for_cp(inputs, context_parallel.get_cp_rank(self.hp_args), size)
        model.set_is_last_backward(ends_step)
        model.set_requires_gradient_sync(ends_step)
        loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        if not self.model_accepts_loss_kwargs and self.compute_loss_func is None:
            loss = loss / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        if ends_step:
            backend.hsdp_sync_stream()
        return loss.detach()

    def save_model(self, output_dir=None, _internal_call=False):
        folder = output_dir or self.args.output_dir
        Path(folder).mkdir(parents=True, exist_ok=True)
        backend.export_to_hf_format(self.model, self.processing_class, folder)

    def _save_optimizer_and_scheduler(self, output_dir):
        backend.save_hsdp_checkpoint(
            model=self.model,
            optimizer=self.optimizer,
            lr_scheduler=self.lr_scheduler,
            output_dir=output_dir,
            should_save_scheduler=self.args.should_save,
        )

    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        assert backend.load_hsdp_model(model, resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint):
        backend.load_hsdp_optimizer_and_scheduler(self.optimizer, self.lr_scheduler, checkpoint)


def make_trainer(folder, settings=None, plugin=None, family="llama", lora=False, loss=None, **changes):
    """With `settings` the client, and without them the stock Trainer."""
    model, examples = build(family, lora), records(with_images=family == "qwen3_vl")
    kind, data_ranks, recorder = InOrder, 1, Recorder()
    if settings is not None:
        hp_args = backend.HyperParallelArguments.from_finetuning_args(SimpleNamespace(hyper_parallel_args=None))
        vars(hp_args).update(settings)
        hp_args.validate()
        kind = functools.partial(Client, hp_args, plugin or {})
        data_ranks = get_platform().get_world_size() // hp_args.cp_size
        if (plugin or {}).get("cpu_ram_efficient_loading") and get_platform().get_rank():
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.detach().zero_()
    # Evaluation is not split, so all ranks get rows of their own.
    usual = {"include_num_input_tokens_seen": "no", "per_device_eval_batch_size": 4 // get_platform().get_world_size()}
    trainer = kind(
        model=model,
        args=arguments(folder, data_ranks, family, **usual | changes),
        data_collator=collate,
        train_dataset=examples,
        eval_dataset=examples[:8],
        compute_loss_func=loss,
        callbacks=[recorder],
    )
    trainer.steps = recorder.steps
    return trainer


@launching
def train(folder, resume=None, **case):
    trainer = make_trainer(folder, **case)
    trainer.train(resume)
    trainer.evaluate()
    trainer.save_model()
    return trainer.steps


def weighted_by_probability(outputs, labels, num_items_in_batch=None):
    logits, targets = outputs["logits"][:, :-1].transpose(1, 2), labels[:, 1:]
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return (losses * (-losses.detach()).exp()).sum() / num_items_in_batch


ON_FIRST_RANK = {"cpu_ram_efficient_loading": True}


@pytest.mark.parametrize(
    ("ranks", "settings", "case"),
    [
        (2, {"activation_mode": "recompute"}, {"plugin": ON_FIRST_RANK, "lora": True}),
        (4, {"fsdp_size": 2, "activation_mode": "swap"}, {}),
        (4, {"cp_size": 2, "activation_mode": "swap", "activation_swap_inputs": False}, {"plugin": ON_FIRST_RANK}),
        (2, {"cp_size": 2}, {"plugin": {"activation_checkpointing": True}, "loss": weighted_by_probability}),
        (4, {"ep_size": 2, "efsdp_size": 1}, {"plugin": ON_FIRST_RANK, "family": "qwen3_moe"}),
        (4, {"ep_size": 2, "cp_size": 2}, {"plugin": {"activation_checkpointing": True}, "family": "gpt_oss"}),
        (2, {}, {"plugin": ON_FIRST_RANK, "family": "qwen3_vl"}),
        (4, {"cp_size": 2, "activation_mode": "recompute"}, {"family": "qwen3_vl"}),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
@pytest.mark.one_case_in(6)
def test_training_evaluation_and_export_equal_the_stock_trainer(tmp_path, ranks, settings, case):
    expected = train(tmp_path / "stock", **case)
    for steps in run_on_ranks(ranks, train, folder=tmp_path / "ours", settings=settings, **case):
        assert_same_steps(steps, expected)
    assert_same_tensors(saved_tensors(tmp_path / "ours"), saved_tensors(tmp_path / "stock"))


def test_a_checkpoint_resumes_on_other_ranks_with_its_optimizer_and_schedule(tmp_path):
    case = {"family": "qwen3_moe", "warmup_steps": 2, "save_strategy": "steps", "save_steps": 1}
    expected = train(tmp_path / "stock", **case)
    run_on_ranks(4, train, folder=tmp_path / "first", settings={"ep_size": 2}, **case)
    resume = str(tmp_path / "first" / "checkpoint-1")
    plugin = {"activation_checkpointing": True}
    steps, _ = run_on_ranks(2, train, folder=tmp_path / "second", settings={}, plugin=plugin, resume=resume, **case)
    assert_same_steps(steps, expected, numbers=[2, 3])


@pytest.mark.parametrize("lora", [False, True])
def test_the_best_model_is_loaded_at_the_end(tmp_path, lora):
    case = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "lora": lora}
    # The highest loss, so that the best is the first and not the last.
    case |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    run_on_ranks(2, train, folder=tmp_path, settings={}, **case)
    final, first, last = (saved_tensors(tmp_path / name) for name in ("", "checkpoint-1", "checkpoint-3"))
    assert all(torch.equal(final[name], first[name]) for name in first)
    assert not all(torch.equal(final[name], last[name]) for name in last)


@on_ranks(2)
def test_a_folder_in_another_format_is_left_to_the_stock_loader(tmp_path):
    with launched():
        trainer = make_trainer(tmp_path, {})
        model = trainer.prepare(trainer.accelerator, trainer.model)
    assert backend.load_hsdp_model(model, tmp_path) is False


@on_ranks(2)
def test_a_marked_batch_of_any_length_is_split_and_an_unmarked_one_is_not(tmp_path):
    stock, lengths, rank = build("llama"), [], get_platform().get_rank()
    with launched():
        trainer = make_trainer(tmp_path, {"cp_size": 2})
        model = trainer.prepare(trainer.accelerator, trainer.model)
    model.model.layers[0].register_forward_hook(lambda *call: lengths.append(call[2].size(1)))
    shared, own = collate(records(4)[3:]), collate(records(2)[rank:][:1])
    assert shared["input_ids"].shape == (1, 15)
    assert_near(model(**context_parallel.shard_inputs_for_cp(shared, rank, 2)).loss, stock(**shared).loss)
    assert_near(model(**own).logits, stock(**own).logits)
    assert lengths == [8, own["input_ids"].size(1)]
    assert (context_parallel.get_cp_rank(trainer.hp_args), context_parallel.get_dp_rank(trainer.hp_args)) == (rank, 0)


@pytest.mark.parametrize(
    ("settings", "family", "message"),
    [
        ({"ep_size": 2}, "llama", "experts"),
        ({"cp_size": 2}, "bloom", "cp=2 does not work on BloomForCausalLM"),
        ({"tp_size": 2}, "llama", "tp_size=2 needs the same batch on several ranks"),
        ({"ep_size": 2, "token_dispatcher": "deredundency"}, "qwen3_moe", "Use all_to_all"),
    ],
    ids=str,
)
@on_ranks(2)
def test_a_split_that_cannot_work_is_refused(tmp_path, settings, family, message):
    with launched(), pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, settings, family=family).train(None)
