"""Whether a model's blocks can run on a part of the tokens, apart from the modules that get them all."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from hyper_parallel.core.graph import leaves_among, upstream
from hyper_parallel.core.modules import callable_children, enclosing
from hyper_parallel.core.nested import tensors_in, with_first_tensor
from hyper_parallel.distributed.plan import Region
from hyper_parallel.distributed.planning.dry_run import MismatchError, refusing
from hyper_parallel.models.analysis import Dataflow, is_norm, is_same
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.projections import find_projections

_OWN_TOKENS = slice(1, 5)


class SequenceSplit(NamedTuple):
    whole_sequence: tuple[str, ...]
    """The modules of the blocks that are given all tokens."""
    partial: tuple[str, ...]
    """The parameters that are used on a rank's own tokens only."""


def plan_sequence_split(flow: Dataflow, regions: Sequence[tuple[str, Region]]) -> SequenceSplit:
    """Runs the proxy model as one rank would, with what the other ranks would send taken from the traced run."""
    proxy = flow.proxy
    children = (each for name, block in proxy.blocks.items() for each in callable_children(block, name))
    gathering = [name for name, child in children if name in flow.calls and _has_matrices(child)]
    with refusing("parallel.sp=true", proxy, "parallel.sp=false"):
        _check_blocks(flow, regions, gathering)
        partial_params = _run_on_own_tokens(flow, gathering)
    return SequenceSplit(tuple(gathering), tuple(partial_params))


def _has_matrices(module: nn.Module) -> bool:
    return any(find_projections(module)) or (not is_norm(module) and any(p.ndim > 1 for p in module.parameters()))


def _check_blocks(flow: Dataflow, regions: Sequence[tuple[str, Region]], gathering: Sequence[str]) -> None:
    blocks = flow.proxy.blocks
    for name in (*blocks, *gathering):
        if len(flow.calls.get(name, ())) != 1:
            raise MismatchError(f"{name} does not run exactly once")
        call = flow.calls[name][0]
        if {call.hidden.shape[:2], tensors_in(call.output)[0].shape[:2]} != {flow.input_ids.shape}:
            raise MismatchError(f"{name} does not take and return [rows, tokens, features]")
        if any(tensor.requires_grad for tensor in tensors_in((call.args, call.kwargs))[1:]):
            raise MismatchError(f"{name} has trained inputs beside the hidden states")
    for earlier, later in pairwise(blocks):
        if tensors_in(flow.calls[earlier][0].output)[0] is not flow.calls[later][0].hidden:
            raise MismatchError(f"the model changes the hidden states between {earlier} and {later}")
    gatherers = set(gathering)
    for owner, _ in regions:
        if enclosing(f"{owner}.", blocks) and not enclosing(f"{owner}.", gatherers):
            raise MismatchError(f"the split layers of {owner} have no module of their own")


def _run_on_own_tokens(flow: Dataflow, gathering: Sequence[str]) -> list[str]:
    model, (first, *_, last) = flow.proxy.model, (*flow.proxy.blocks, *flow.proxy.blocks)
    local_inputs: dict[str, Tensor] = {}
    ends: list[Tensor] = []

    def gather(name: str, whole: Tensor, local: Tensor) -> Tensor:
        if not is_same(local, whole[:, _OWN_TOKENS]):
            raise MismatchError(f"tokens depend on each other before {name}")
        local_inputs[name] = local
        return whole.detach().clone()

    def enter(name: str, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        return with_first_tensor(partial(gather, name, flow.calls[name][0].hidden), (args, kwargs))

    def leave(name: str, _module: nn.Module, _args: Any, output: Any) -> Any:
        # Linked past the module, so that the graph holds only what ran on this rank's own tokens.
        return with_first_tensor(lambda whole: whole[:, _OWN_TOKENS].detach() + 0 * local_inputs[name].sum(), output)

    def begin(_module: nn.Module, args: Any, kwargs: Any) -> Any:
        return with_first_tensor(lambda whole: whole[:, _OWN_TOKENS].detach().requires_grad_() * 1, (args, kwargs))

    def end(_module: nn.Module, _args: Any, output: Any) -> Any:
        ends.append(tensors_in(output)[0])
        whole = tensors_in(flow.calls[last][0].output)[0]
        return with_first_tensor(partial(gather, f"the end of {last}", whole), output)

    with ExitStack() as hooks:
        hooks.enter_context(model.get_submodule(first).register_forward_pre_hook(begin, with_kwargs=True))
        hooks.enter_context(model.get_submodule(last).register_forward_hook(end))
        for name in gathering:
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(leave, name)))
        try:
            output = run_model(model, input_ids=flow.input_ids)
        except (RuntimeError, ValueError, IndexError) as error:
            raise MismatchError(f"its blocks fail on a part of the tokens ({error})") from None
    for key in ("logits", "aux_loss"):
        if isinstance(expected := getattr(flow.output, key, None), Tensor) and not is_same(output[key], expected):
            raise MismatchError(f"its {key} depend on more than the last block's output")

    used = leaves_among(upstream([ends[0].grad_fn]))
    names = [name for name, param in model.named_parameters() if param in used]
    for name in names:
        if enclosing(name, local_inputs) or not flow.is_used_once(name):
            raise MismatchError(f"{name} is used both on all tokens and on a part")
    return names
