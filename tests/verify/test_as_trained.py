"""`verify` runs what `train` would."""

from unittest import mock

import pytest
import torch.distributed as dist

from hyper_parallel import plan_of
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError
from hyper_parallel.trainer import verify as verification
from tests.distributed.test_compile import graphs_compiled_by
from tests.distributed.test_row_length import MODELS, PACKED, rows_of
from tests.support.ranks import on_ranks
from tests.support.runs import settings, train_with, write_records


def verified(overrides, verify=verification.verify):
    """The verdict, and the plan and micro-batches of the step."""
    with mock.patch.object(verification, "forward_backward", wraps=verification.forward_backward) as step:
        verdict = verify(load_config(None, overrides))
    model, batches, _ = step.call_args.args
    return verdict, plan_of(model), batches


def with_data(model, folder, *overrides):
    if dist.get_rank() == 0:
        write_records(folder / "train.jsonl")
    dist.barrier()
    return settings(model, folder, "data.seq_len=24", *overrides)


@pytest.mark.parametrize("packing", [True, False])
@on_ranks(1)
def test_positions_are_given_as_training_gives_them(packing, saved_models):
    verdict, _, batches = verified([f"model.path={saved_models / 'llama'}", f"data.packing={packing}"])
    assert verdict["ok"]
    assert {"position_ids" in batch for batch in batches} == {packing}


@on_ranks(2)
def test_auto_is_what_train_chooses(saved_models, tmp_path):
    overrides = with_data(saved_models / "llama", tmp_path, "parallel.pp=2", "memory={swap: auto, budget_gib: 1e-4}")
    verdict, plan, _ = verified(overrides)
    train_with([*overrides, "train.steps=1"])
    trained = load_config(tmp_path / "run/config.yaml")
    assert trained.memory.recompute not in ("none", "auto")
    assert (plan.memory, plan.strategy.pp_layers) == (trained.memory, trained.parallel.pp_layers)
    assert dist.get_rank() or (verdict["ok"] and verdict["auto"]["memory.swap"] == trained.memory.swap)


@on_ranks(2)
def test_a_shrunk_model_gets_the_choice_for_the_real_one_on_all_its_ranks(saved_models):
    from hyper_parallel.auto_parallel import local_run

    overrides = [f"model.path={saved_models / 'llama'}", "data.seq_len=24", "parallel.dp_shard=8"]
    with mock.patch.object(local_run, "chosen_values", return_value={"memory.recompute": "full"}) as chosen_values:
        verdict, plan, _ = verified(overrides, verification.verify_shrunk)
    assert (plan.strategy.dp_shard, plan.memory.recompute) == (2, "full")
    assert dist.get_rank() or (verdict["ok"] and chosen_values.call_args.args[0].job.devices == 8)


@on_ranks(1)
def test_it_compiles_if_train_would(saved_models, tmp_path):
    from hyper_parallel.auto_parallel import local_run

    with graphs_compiled_by() as graphs, mock.patch.object(local_run, "_COMPILING_S", 0):
        verdict, *_ = verified(with_data(saved_models / "llama", tmp_path))
    assert verdict["ok"] and verdict["auto"]["train.compile"] and graphs.call_count


@on_ranks(1)
def test_rows_that_train_refuses_are_refused(saved_models, tmp_path):
    overrides = with_data(saved_models / "gpt2", tmp_path, "model.init=random", "model.overrides.n_positions=14")
    with pytest.raises(ConfigError, match="knows 14 positions"):
        verified(overrides)


@on_ranks(1)
def test_the_stock_model_does_not_remember_a_longer_document(tmp_path):
    MODELS["dynamic"]().save_pretrained(tmp_path / "model")
    write_records(tmp_path / "train.jsonl", [each for row in rows_of(PACKED) for each in row])
    verdict, *_ = verified(settings(tmp_path / "model", tmp_path, "data.seq_len=32", "train.micro_batch=3"))
    assert verdict["ok"], verdict
