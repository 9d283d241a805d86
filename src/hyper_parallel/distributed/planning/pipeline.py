"""Cutting a model into stages, and finding out on its proxy model what each needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from hyper_parallel.config import Strategy
from hyper_parallel.core.graph import leaves_among, upstream
from hyper_parallel.core.modules import enclosing
from hyper_parallel.core.nested import tensors_in
from hyper_parallel.distributed.pipeline.schedule import ranks_of_stages
from hyper_parallel.distributed.pipeline.stage import Carried, blank, only_stage
from hyper_parallel.distributed.plan import Cuts, PipelinePlan, Stage
from hyper_parallel.distributed.planning.dry_run import (
    MismatchError,
    behaviour_of_divisible_loss,
    failure_means,
    refusing,
)
from hyper_parallel.distributed.planning.side_inputs import find_shared_entries, find_token_inputs
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.analysis import (
    Behaviour,
    Dataflow,
    ProxyModel,
    configs_of,
    find_language_model,
    is_composite,
    is_same,
    keeping_no_tensors,
    recorded,
)
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.transformers_private import attention_implementation


def resolve_layers(strategy: Strategy, blocks: int, architecture: str) -> Strategy:
    """`strategy` with numbers for `pp_chunks` and `pp_layers`."""
    stages, layers = strategy.pp * strategy.chunks, strategy.pp_layers
    if layers == "auto":
        if blocks < max(stages - 2, 1):
            raise ConfigError(
                f"{architecture} has {blocks} blocks, too few for {stages} stages. Lower parallel.pp or pp_chunks."
            )
        # The first stage has the embedding too, and the last the head, so they get a spare block last.
        with_spare = [*range(1, stages - 1), 0][: blocks % stages]
        layers = tuple(blocks // stages + (stage in with_spare) for stage in range(stages))
    elif sum(layers) != blocks:
        raise ConfigError(
            f"parallel.pp_layers adds up to {sum(layers)} blocks, but {architecture} has {blocks}. "
            "Change it, or use auto."
        )
    return strategy.model_copy(update={"pp_chunks": strategy.chunks, "pp_layers": layers})


def plan_pipeline(
    model: nn.Module, flow: Dataflow, strategy: Strategy
) -> tuple[PipelinePlan, dict[str, tuple[int, ...]]]:
    """Also returns the stages that need each parameter, by its name."""
    assert strategy.pp_layers != "auto"
    ranks = ranks_of_stages(strategy.pp_schedule, strategy.pp, strategy.chunks)
    bounds = pairwise(accumulate(strategy.pp_layers, initial=0))
    stages = tuple(Stage(rank, *bound) for rank, bound in zip(ranks, bounds, strict=True))
    with refusing(f"parallel.pp={strategy.pp}", flow.proxy, "parallel.pp=1, and parallel.dp_shard to spread it"):
        cuts = Cuts(
            stages, _result_lengths(flow), _passes_on_more(flow), find_token_inputs(flow), find_shared_entries(flow)
        )
        try:
            needs = _dry_run(flow, cuts)
        except MismatchError:
            cuts = replace(cuts, carries_whole_result=True)
            needs = _dry_run(flow, cuts)
        behaviour = _behaviour(model, flow.proxy)
    stages_of = _stages_by_name(flow.proxy, needs)
    trained = {ranks[s] for name, param in model.named_parameters() if param.requires_grad for s in stages_of[name]}
    # The gradients of towers pass through all stages.
    trains_towers = any(model.get_parameter(name).requires_grad for name in _for_media(flow.proxy, needs))
    for idle in set(ranks) - trained if trained and not trains_towers else ():
        raise ConfigError(
            f"With parallel.pp_layers={list(strategy.pp_layers)}, rank {idle} of the pipeline has nothing to train. "
            "Give it a block with a trained parameter."
        )
    return PipelinePlan(cuts, behaviour), stages_of


def _result_lengths(flow: Dataflow) -> tuple[int | None, ...]:
    blocks = list(flow.proxy.blocks)
    in_call_order = [name for name, calls in flow.calls.items() if name in flow.proxy.blocks for _ in calls]
    if in_call_order != blocks:
        raise MismatchError("its blocks do not run once each and in order")
    results = [flow.calls[name][0].output for name in blocks]
    if not all(isinstance(result, Tensor | tuple | list) for result in results):
        raise MismatchError("its blocks return neither a tensor nor a tuple")
    return tuple(None if isinstance(result, Tensor) else len(result) for result in results)


def _passes_on_more(flow: Dataflow) -> bool:
    """Whether a block is given more of an earlier one's result than the hidden states."""
    calls = [flow.calls[name][0] for name in flow.proxy.blocks]
    extras = {
        tensor
        for call in calls
        for tensor in set(tensors_in(call.output)[1:]) - set(tensors_in((call.args, call.kwargs)))
    }
    return any(tensor in extras for call in calls for tensor in tensors_in((call.args, call.kwargs)))


def _dry_run(flow: Dataflow, cuts: Cuts) -> list[set[Tensor]]:
    """The parameters that each stage needs. With blanks for all others, the stages must give the model's logits."""
    proxy, needs = flow.proxy, []
    blocks, carried = list(proxy.blocks.values()), list[Tensor | None]()
    for number, stage in enumerate(cuts.stages):
        with (
            recorded((name, each.module) for name, each in proxy.projections.items()) as calls,
            recorded([("", proxy.stock.get_input_embeddings())]) as lookups,
        ):
            reached = upstream(each.grad_fn for each in _run(flow, cuts, number, carried) if each is not None)
        if number and _is_wrapper(proxy) and any(call.output.grad_fn in reached for call in lookups.get("", ())):
            raise MismatchError("a later stage reads the embeddings, and only the first has images among them")
        # The proxy model's linear layers do not read their weights.
        used = [
            proxy.projections[name].module for name in calls if any(c.output.grad_fn in reached for c in calls[name])
        ]
        needs.append(
            leaves_among(reached) | {p for m in (*used, *blocks[stage.start : stage.end]) for p in m.parameters()}
        )
        with _blanks_but_for(proxy, needs[-1]), torch.no_grad():
            carried = list(_run(flow, cuts, number, carried))
    if carried[0] is None or not is_same(carried[0], flow.output.logits):
        raise MismatchError("more passes between its blocks than each one's result")
    return needs


def _run(flow: Dataflow, cuts: Cuts, number: int, received: Carried) -> Carried:
    proxy = flow.proxy
    copies = [
        None if each is None else each.detach().requires_grad_(each.is_floating_point()).clone() for each in received
    ]
    with (
        failure_means("its forward needs more than one stage's blocks"),
        only_stage(cuts, number, proxy.model, list(proxy.blocks), copies),
        keeping_no_tensors(),
    ):
        output = run_model(proxy.model, input_ids=flow.input_ids, **_without_balance_loss(flow))
    return [output.logits] if number == len(cuts.stages) - 1 else output.carried


def _without_balance_loss(flow: Dataflow) -> dict[str, bool]:
    return {} if getattr(flow.output, "aux_loss", None) is None else {"output_router_logits": False}


@contextmanager
def _blanks_but_for(proxy: ProxyModel, kept: set[Tensor]) -> Iterator[None]:
    with ExitStack() as undo:
        for param in set(proxy.model.parameters()) - kept:
            undo.callback(setattr, param, "data", param.data)
            param.data = blank(param.shape, param.dtype, param.device)
        for projection in proxy.projections.values():
            if projection.base.weight not in kept:
                undo.enter_context(projection.module.register_forward_hook(lambda _m, _a, output: output * torch.nan))
        yield


def _stages_by_name(proxy: ProxyModel, needs: Sequence[set[Tensor]]) -> dict[str, tuple[int, ...]]:
    """What no stage needs goes to the nearer end. Towers and all else for images are on the first."""
    stages_of, nearer_end, for_media = {}, 0, _for_media(proxy, needs)
    for name, param in proxy.model.named_parameters():
        nearer_end = len(needs) - 1 if enclosing(name, proxy.blocks) else nearer_end
        needing = tuple(number for number, needed in enumerate(needs) if param in needed)
        stages_of[name] = needing or (0 if name in for_media else nearer_end,)
    return stages_of


def _is_wrapper(proxy: ProxyModel) -> bool:
    return is_composite(proxy.stock.config)


def _for_media(proxy: ProxyModel, needs: Sequence[set[Tensor]]) -> set[str]:
    """The parameters beside a wrapper's language model that text does not need."""
    config = proxy.stock.config
    if not is_composite(config):
        return set()
    of_text = set(find_language_model(proxy.model).parameters()).union(*needs)
    return {name for name, param in proxy.model.named_parameters() if param not in of_text}


def _behaviour(model: nn.Module, proxy: ProxyModel) -> Behaviour:
    behaviour = behaviour_of_divisible_loss(proxy)
    was_tried = all(attention_implementation(config) in ("eager", "sdpa", None) for config in configs_of(model))
    if was_tried:
        return behaviour
    return replace(behaviour, separates_documents=False, separates_in_several_rows=False, attends_by_document=False)
