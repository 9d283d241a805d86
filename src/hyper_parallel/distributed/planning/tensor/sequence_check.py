"""Whether a model's blocks can run on a part of the tokens, apart from the modules that get them all."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from hyper_parallel.core.graph import leaves_among, upstream
from hyper_parallel.core.modules import callable_children, enclosing, joined
from hyper_parallel.core.nested import Argument, arguments_of, tensors_in, with_arguments, with_first_tensor
from hyper_parallel.distributed.plan import Region
from hyper_parallel.distributed.planning.dry_run import MismatchError, refusing
from hyper_parallel.distributed.planning.side_inputs import has_rows, trained_by_token
from hyper_parallel.models.analysis import Dataflow, is_norm, is_same
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.projections import find_projections, is_fused_experts

_OWN_TOKENS = slice(1, 5)


class SequenceSplit(NamedTuple):
    whole_sequence: tuple[str, ...]
    """The modules of the blocks that are given all tokens."""
    partial: tuple[str, ...]
    """The parameters that are used on a rank's own tokens only."""
    token_arguments: dict[str, tuple[Argument, ...]]


def plan_sequence_split(flow: Dataflow, regions: Sequence[tuple[str, Region]]) -> SequenceSplit:
    """Runs the proxy model as one rank would, with what the other ranks would send taken from the traced run."""
    proxy = flow.proxy
    children = (each for name, block in proxy.blocks.items() for each in callable_children(block, name))
    with_matrices = [name for name, child in children if name in flow.calls and _has_matrices(child)]
    gathering = dict.fromkeys(name for name in with_matrices if not _needs_no_others(flow, name, regions))
    with refusing("parallel.sp=true", proxy, "parallel.sp=false"):
        _check_blocks(flow, regions, gathering)
        one_rank = _OneRank(flow, gathering)
        used = one_rank.run()
        _check_arguments(flow, regions, gathering, one_rank.token_arguments)
        # The proxy model's linear layers do not read their weights.
        used.update(p for name in {*with_matrices} - {*gathering} for p in proxy.model.get_submodule(name).parameters())
        names = [name for name, param in proxy.model.named_parameters() if param in used]
        for name in names:
            if enclosing(name, gathering) or not flow.is_used_once(name):
                raise MismatchError(f"{name} is used both on all tokens and on a part")
    return SequenceSplit(tuple(gathering), tuple(names), one_rank.token_arguments)


def _has_matrices(module: nn.Module) -> bool:
    return any(find_projections(module)) or (not is_norm(module) and any(p.ndim > 1 for p in module.parameters()))


def _needs_no_others(flow: Dataflow, name: str, regions: Sequence[tuple[str, Region]]) -> bool:
    """As a router: it gets flat tokens, and so takes each alone, and no rank has only a part of it."""
    if not _is_flat(flow, flow.calls[name][0].hidden):
        return False
    has_experts = any(map(is_fused_experts, flow.proxy.model.get_submodule(name).modules()))
    layers = (joined(owner, split) for owner, region in regions for split in region.splits)
    return not has_experts and not any(each.startswith(f"{name}.") for each in layers)


def _is_flat(flow: Dataflow, tensor: Tensor) -> bool:
    return tensor.ndim == 2 and len(tensor) == flow.input_ids.numel()


def _check_blocks(flow: Dataflow, regions: Sequence[tuple[str, Region]], gathering: Collection[str]) -> None:
    blocks = flow.proxy.blocks
    for name in (*blocks, *gathering):
        if len(flow.calls.get(name, ())) != 1:
            raise MismatchError(f"{name} does not run exactly once")
        call = flow.calls[name][0]
        for tensor in (call.hidden, tensors_in(call.output)[0]):
            if not has_rows(flow, tensor) and (name in blocks or not _is_flat(flow, tensor)):
                raise MismatchError(f"{name} does not take and return [rows, tokens, features]")
    for earlier, later in pairwise(blocks):
        result, given = tensors_in(flow.calls[earlier][0].output)[0], flow.calls[later][0].hidden
        if not given.is_set_to(result):
            raise MismatchError(f"the model changes the hidden states between {earlier} and {later}")
    for owner, _ in regions:
        if enclosing(f"{owner}.", blocks) and not enclosing(f"{owner}.", gathering):
            raise MismatchError(f"the split layers of {owner} have no module of their own")


def _check_arguments(
    flow: Dataflow,
    regions: Sequence[tuple[str, Region]],
    gathering: Collection[str],
    by_token: Mapping[str, Sequence[Argument]],
) -> None:
    """A mapping is where blocks leave their keys for each other, which no transfer may have to pass."""
    entered = {owner for owner, region in regions if "" in region.entries}
    for name in (*flow.proxy.blocks, *gathering):
        call = flow.calls[name][0]
        others = [
            each
            for argument, each in arguments_of(call.args, call.kwargs).items()
            if argument not in by_token.get(name, ()) and (name in entered or not isinstance(each, Mapping))
        ]
        if any(tensor.requires_grad for tensor in tensors_in(others)[1:]):
            raise MismatchError(f"{name} has trained inputs beside the hidden states")


class _OneRank:
    def __init__(self, flow: Dataflow, gathering: Collection[str]) -> None:
        self._flow, self._gathering = flow, gathering
        self._local_inputs: dict[str, list[Tensor]] = defaultdict(list)
        self.token_arguments: dict[str, tuple[Argument, ...]] = {}

    def run(self) -> set[Tensor]:
        """What is used on its own tokens."""
        flow, model, blocks = self._flow, self._flow.proxy.model, self._flow.proxy.blocks
        last = list(blocks)[-1]
        with ExitStack() as hooks:
            for name, block in blocks.items():
                hooks.enter_context(block.register_forward_pre_hook(partial(self._begin, name), with_kwargs=True))
            hooks.enter_context(blocks[last].register_forward_hook(partial(self._end, last)))
            for name in self._gathering:
                module = model.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            try:
                output = run_model(model, input_ids=flow.input_ids)
            except (RuntimeError, ValueError, IndexError) as error:
                raise MismatchError(f"its blocks fail on a part of the tokens ({error})") from None
        for key in ("logits", "aux_loss"):
            if isinstance(expected := getattr(flow.output, key, None), Tensor) and not is_same(output[key], expected):
                raise MismatchError(f"its {key} depend on more than the last block's output")
        return leaves_among(upstream(each.grad_fn for each in self._local_inputs[f"the end of {last}"]))

    def _begin(self, name: str, _block: nn.Module, args: Any, kwargs: Any) -> Any:
        given, split = arguments_of(args, kwargs), {}
        for argument, traced in trained_by_token(self._flow, self._flow.calls[name][0]).items():
            if not is_same(given[argument], traced):
                raise MismatchError(f"{name} has trained inputs that come from a part of the tokens")
            split[argument] = self._own(given[argument])
        self.token_arguments |= {name: tuple(split)} if split else {}
        both = with_arguments(split, args, kwargs)
        return with_first_tensor(self._own, both) if name == next(iter(self._flow.proxy.blocks)) else both

    def _end(self, name: str, _block: nn.Module, _args: Any, output: Any) -> Any:
        whole = tensors_in(self._flow.calls[name][0].output)[0]
        return with_first_tensor(partial(self._gather, f"the end of {name}", whole), output)

    def _enter(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        call = self._flow.calls[name][0]
        both = with_first_tensor(partial(self._gather, name, call.hidden), (args, kwargs))
        given = arguments_of(*both)
        gathered = {
            argument: self._gather(name, whole, given[argument])
            for argument, whole in arguments_of(call.args, call.kwargs).items()
            if isinstance(whole, Tensor) and (has_rows(self._flow, whole) or _is_flat(self._flow, whole))
            if given[argument].shape != whole.shape
        }
        self.token_arguments |= {name: tuple(gathered)} if gathered else {}
        return with_arguments(gathered, *both)

    def _leave(self, name: str, _module: nn.Module, _args: Any, output: Any) -> Any:
        # Linked past the module, so that the graph holds only what ran on this rank's own tokens.
        link = 0 * sum(each.sum() for each in self._local_inputs[name])
        return with_first_tensor(lambda whole: self._own(whole) + link, output)

    def _gather(self, name: str, whole: Tensor, local: Tensor) -> Tensor:
        if not is_same(local, self._own(whole)):
            raise MismatchError(f"tokens depend on each other before {name}")
        self._local_inputs[name].append(local)
        return whole.detach().clone()

    def _own(self, whole: Tensor) -> Tensor:
        own = whole[_OWN_TOKENS] if _is_flat(self._flow, whole) else whole[:, _OWN_TOKENS]
        return own.detach().requires_grad_(whole.is_floating_point()).clone()
