"""One step of a strategy against the stock model in one process: the loss, and every gradient."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ReduceOp

from hyper_parallel.auto_parallel.local_run import with_chosen
from hyper_parallel.blueprint import DTYPES, Blueprint, resolve_auto
from hyper_parallel.checkpoint.objections import check_settings
from hyper_parallel.codegen.running import Bundle
from hyper_parallel.config import RunConfig
from hyper_parallel.core.communication.agreement import broadcast_json, gather_json
from hyper_parallel.core.communication.collectives import reduce_over
from hyper_parallel.core.communication.patience import on_first_rank_outside_timeout
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.matrix_library import without_onednn
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.data import PreparedData, Row, collate, load_tokenizer, prepare_on_ranks
from hyper_parallel.data.fetch import fetch_on_ranks
from hyper_parallel.distributed import forward_backward, plan_of
from hyper_parallel.distributed.apply import parallelism_of, probe_on_ranks
from hyper_parallel.distributed.mesh import resolve_degrees
from hyper_parallel.distributed.step.loss import STEP_METRICS
from hyper_parallel.models.analysis.probe import Behaviour
from hyper_parallel.models.building.build import build_described, build_on_meta, load_model_config
from hyper_parallel.models.building.shrink import Keep, shrink_config, without_dropout
from hyper_parallel.models.structure import find_blocks, ordinary_tokens
from hyper_parallel.objectives import CrossEntropy, Objective, objective_for
from hyper_parallel.objectives.stand_in import stand_in_for
from hyper_parallel.platform import get_platform
from hyper_parallel.verify.as_trained import chosen_by_train
from hyper_parallel.verify.comparison import TOLERANCE, Allowance, StepOutcome, compare
from hyper_parallel.verify.fewer_ranks import with_fewer_data_ranks
from hyper_parallel.verify.reference import (
    adapter_value,
    load_stock,
    rounding_otherwise,
    save_perturbed,
    stock_step,
)
from hyper_parallel.verify.routing import Choices, following, recording
from hyper_parallel.verify.rows import (
    SHORT_ROW,
    failure_on,
    first_rows,
    row_count,
    shortened,
    synthetic_rows,
    with_made_up_fields,
)
from hyper_parallel.verify.verdict import StepComparison, Verdict

__all__ = ["TOLERANCE", "Trial", "Verdict", "verify", "verify_shrunk"]

_MOST_SAMPLES = 6


def verify(config: RunConfig, shrink: bool = False) -> Verdict | None:
    """Call on every rank. The first also runs the stock model, and returns the verdict."""
    return _verify(config, config, shrink)


def verify_shrunk(config: RunConfig) -> Verdict | None:
    """`config` may be for more data-parallel ranks than there are."""
    return _verify(config, with_fewer_data_ranks(config, get_platform().get_world_size()), shrink=True)


def _verify(of_run: RunConfig, on_these_ranks: RunConfig, shrink: bool) -> Verdict | None:
    platform = get_platform()
    config = resolve_auto(on_these_ranks, platform)
    platform.join_world(config.parallel.timeout_s)
    fetch_on_ranks(config, weights=not shrink)
    check_settings(config, build_described(config.model, torch.float32))  # a shrunk model may lack what they name
    model_config = load_model_config(config.model)
    objective = objective_for(config.objective)
    data = _training_data(config, _vocabulary(model_config), objective)
    chosen = chosen_by_train(of_run, data)
    config = with_chosen(config, {key: value for key, value in chosen.items() if key != "train.compile"})
    bundle = Bundle(config, has_fewer_data_ranks=shrink) if config.model.generated else None
    trial = replace(Trial.of(config, model_config, bundle), tries_compiling="train.compile" in chosen)
    if data and not shrink:
        trial.blueprint("fp32").check_length(data.longest_row)
    trial = trial.shrunk() if shrink else trial
    is_custom, is_separable = type(objective) is not CrossEntropy, objective.is_separable
    tokens, count = ordinary_tokens(trial.model_config), row_count(config, is_separable)
    if data:
        rows = first_rows(data, count)
        rows = [shortened(row, SHORT_ROW, tokens, not is_separable) for row in rows] if shrink else rows
    else:
        rows = synthetic_rows(count, min(config.data.seq_len, SHORT_ROW), tokens, config.data.packing)
        rows = with_made_up_fields(rows, objective)
    why_not = None
    if is_custom and (shrink or not data):
        why_not = failure_on(chain(*trial.dealt(rows)), objective, _vocabulary(trial.model_config))

    with replace(trial, objective=objective, allows_for_sensitivity=is_custom).stored() as trial:
        found = {} if why_not else {"fp32": trial.compare(rows, "fp32")}
        if is_custom and not (found and found["fp32"]["has_gradient"]):
            why_not, found = why_not or "has no finite gradient other than zero on these rows", {}
            trial = replace(trial, objective=stand_in_for(objective))
            rows = with_made_up_fields(rows, trial.objective)
        for precision in ("fp32", config.train.precision):
            found[precision] = found.get(precision) or trial.compare(rows, precision)
    decisive = next((each for each in found.values() if not each["ok"]), found["fp32"])
    return None if platform.get_rank() else Verdict(**decisive, precisions=found, auto=chosen, stand_in=why_not)


def _vocabulary(model_config: Any) -> int:
    return model_config.get_text_config(decoder=True).vocab_size


def _training_data(config: RunConfig, vocabulary: int, objective: Objective) -> PreparedData | None:
    if not config.data.train:
        return None
    tokenizer = load_tokenizer(config.model, config.data)
    fields: dict[str, Any] = {"token_fields": objective.token_fields, "document_fields": objective.document_fields}
    return prepare_on_ranks(config.data, tokenizer, vocab_size=vocabulary, seed=config.train.seed, **fields)


@dataclass(frozen=True)
class Trial:
    """A model and a layout, without dropout, so that any difference beyond rounding is a fault."""

    config: RunConfig
    model_config: Any
    bundle: Bundle | None = None
    tries_compiling: bool = False
    allows_for_sensitivity: bool = False
    """Whether a gradient in fp32 may be further off where rounding moves the stock model's own that far."""
    objective: Objective = field(default_factory=CrossEntropy)

    @classmethod
    def of(cls, config: RunConfig, model_config: Any, bundle: Bundle | None = None) -> Self:
        lora = config.model.lora and config.model.lora.model_copy(update={"dropout": 0.0})
        return cls(config.with_values({"model.lora": lora}), without_dropout(model_config), bundle)

    def shrunk(self, keep: Keep = None) -> Self:
        """With a block for each pipeline stage that has any, and for each way to recompute."""
        config, strategy = self.config, self.config.parallel
        layers = (1,) * (strategy.pp * strategy.chunks) if strategy.pp_layers == "auto" else strategy.pp_layers
        by_block = config.memory.is_by_block
        ways = dict.fromkeys(config.memory.recompute if by_block else ())
        least_blocks = max(2, sum(map(bool, layers)), len(ways))
        small = shrink_config(self.model_config, least_blocks, strategy.ep, strategy.tp, keep)
        blocks = len(find_blocks(build_on_meta(small, config.model, torch.float32)))
        changes: dict[str, Any] = {"model.init": "random"}
        if strategy.pp_layers != "auto":
            cut = [min(count, 1) for count in layers]
            cut[cut.index(1)] += blocks - sum(cut)
            changes["parallel.pp_layers"] = tuple(cut)
        if by_block:
            changes["memory.recompute"] = tuple(islice(cycle(ways), blocks))
        return replace(self, config=config.with_values(changes), model_config=without_dropout(small))

    @contextmanager
    def stored(self) -> Iterator[Self]:
        """Call on every rank. Random weights are put in files, for both sides to load."""
        if self.config.model.init != "random":
            yield self
            return
        with tempfile.TemporaryDirectory(prefix="hyper-parallel-") as scratch:
            save = partial(save_perturbed, self.model_config, self.config.model, Path(scratch), self.config.train.seed)
            on_first_rank_outside_timeout(save)
            stored = {"model.path": _seen_by_all(scratch), "model.init": "pretrained"}
            yield replace(self, config=self.config.with_values(stored))

    def blueprint(self, precision: str) -> Blueprint:
        return Blueprint.of(self.config.with_values({"train.precision": precision}), self.model_config, self.bundle)

    def dealt(self, rows: Sequence[Row]) -> list[list[Sequence[Row]]]:
        """Each data rank's micro-batches."""
        strategy, size = resolve_degrees(self.config.parallel, dist.get_world_size()), self.config.train.micro_batch
        ranks = strategy.dp_replicate * int(strategy.dp_shard)
        shares = (rows[rank::ranks] for rank in range(ranks))
        return [[own[start : start + size] for start in range(0, len(own), size)] for own in shares]

    def micro_batches(self, model: nn.Module, rows: Sequence[Row]) -> list[dict[str, Tensor]]:
        """This rank's share, in the form that training gives it."""
        batches = list(map(collate, self.dealt(rows)[plan_of(model).data_rank(dist.get_rank())]))
        is_packed = self.config.data.packing or not all(row.position_ids[1:].all() for row in rows)
        for batch in () if is_packed else batches:
            del batch["position_ids"]
        return batches

    def compare(self, rows: Sequence[Row], precision: str) -> StepComparison:
        """Call on every rank, with the same rows. Each gets the result."""
        # oneDNN rounds otherwise than the stock model's products, and some models magnify that a thousandfold.
        with without_onednn() if precision == "fp32" else nullcontext(), _without_tf32():
            judge = partial(self._judge, rows, precision, get_platform().device, *self._parallel_step(rows, precision))
            return on_first_rank_outside_timeout(judge)

    def _judge(
        self,
        rows: Sequence[Row],
        precision: str,
        device: torch.device,
        step: StepOutcome,
        choices: list[Choices],
        behaviour: Behaviour,
        strategy: str,
    ) -> StepComparison:
        load = partial(load_stock, self.model_config, self.config.model, DTYPES[precision])
        # On the weights as they were rounded.
        exact = self._stock_step(load().to(device).float(), rows, behaviour, choices)
        if precision == "fp32":
            found = compare(step, exact, None, precision, strategy)
            if found["ok"] or not found["has_gradient"] or not self.allows_for_sensitivity:
                return found
        stock, allowance = load().to(device), Allowance(exact)
        for sample in range(_MOST_SAMPLES):  # its error may be small by luck, so a mismatch has to survive more
            with rounding_otherwise(stock, sample, precision) if sample else nullcontext():
                allowance.include(self._stock_step(stock, rows, behaviour, choices))
            if (found := compare(step, exact, allowance, precision, strategy))["ok"]:
                break
        return found

    def _stock_step(self, stock: Any, rows: Sequence[Row], behaviour: Behaviour, choices: list[Choices]) -> StepOutcome:
        stock.zero_grad()
        with following(stock, choices):
            sums = stock_step(stock, list(chain(*self.dealt(rows))), behaviour, self.objective)
        gradients = {name: [param.grad.cpu()] for name, param in stock.named_parameters() if param.grad is not None}
        return StepOutcome(sums.pop("loss"), gradients, sums, may_cancel=type(self.objective) is not CrossEntropy)

    def _parallel_step(self, rows: Sequence[Row], precision: str) -> tuple[StepOutcome, list[Choices], Behaviour, str]:
        model = self.blueprint(precision).build(tries_compiling=self.tries_compiling)
        for name, param in model.named_parameters():
            if (value := adapter_value(name, layout_of(param).shape)) is not None:
                layout_of(param).take(value, local_of(param))
        plan, behaviour, rank = plan_of(model), probe_on_ranks(model), dist.get_rank()
        is_exact, metrics = precision == "fp32", dict[str, Any]()
        with (
            nullcontext(Choices()) if is_exact else recording(model, plan.blocks_of(rank), behaviour.routers) as choices
        ):
            loss = forward_backward(model, self.micro_batches(model, rows), metrics, objective=self.objective).item()
        own = {name: float(value) for name, value in metrics.items() if name not in STEP_METRICS}
        place, places = plan.data_rank(rank), plan.data_ranks
        of_earlier_ranks = {row for index, row in enumerate(rows) if index % places < place}
        has_news = rank % plan.strategy.tp == 0 and not of_earlier_ranks.issuperset(rows[place::places])
        of_ranks = _gathered(dict(choices) if has_news else {}, dist.group.WORLD)
        return StepOutcome(loss, _whole_gradients(model), own), of_ranks, behaviour, plan.summary


@contextmanager
def _without_tf32() -> Iterator[None]:
    """It rounds to 1e-3. cuDNN's convolutions take it by default, and products under an environment variable."""
    matmul, cudnn = torch.backends.cuda.matmul, cast(Any, torch.backends.cudnn)
    with ExitStack() as restore:
        # Only the newer setting can always be read, and only the older one keeps the two in agreement.
        for backend, precision in ((matmul, matmul.fp32_precision), (cudnn, cudnn.conv.fp32_precision)):
            if precision == "tf32":
                backend.allow_tf32 = False
                restore.callback(setattr, backend, "allow_tf32", True)
        yield


def _seen_by_all(scratch: str) -> str:
    """The first rank's folder, or on another host this rank's own, with the same files."""
    first = broadcast_json(scratch, dist.group.WORLD)
    if all(gather_json(Path(first).is_dir(), dist.group.WORLD)):
        return first
    sent = [{path.name: path.read_bytes() for path in Path(scratch).iterdir()}]
    dist.broadcast_object_list(sent)
    for name, content in sent[0].items():
        Path(scratch, name).write_bytes(content)
    return scratch


def _whole_gradients(model: nn.Module) -> Mapping[str, list[Tensor]]:
    """On the first rank: the lowest and the highest value that any replica has of each gradient."""
    gradients, pipeline = {}, parallelism_of(model).meshes.named["pp"]
    leads_stage = int(pipeline.mesh[0]) == 0
    for name, param in model.named_parameters():
        if param.grad is not None:
            layout, local = layout_of(param), local_of(param.grad)
            extremes = [reduce_over(local.clone(), layout.copied_over, op) for op in (ReduceOp.MIN, ReduceOp.MAX)]
            wholes = [layout.assemble(each, owner=0) for each in extremes[: 2 if layout.copied_over else 1]]
            if leads_stage:
                gradients[name] = [whole.cpu() for whole in wholes]
    if not leads_stage or pipeline.size() == 1:
        return gradients
    return {name: each for of_stage in _gathered(gradients, pipeline.get_group()) for name, each in of_stage.items()}


def _gathered(value: Any, group: Any) -> list[Any]:
    """Each rank's `value` on the first, and none on the others."""
    values: list[Any] = [None] * group.size() if group.rank() == 0 else []
    dist.gather_object(value, values or None, group=group, group_dst=0)
    return values
