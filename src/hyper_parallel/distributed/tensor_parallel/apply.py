"""Splitting a planned model's tensors over the `tp` ranks."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp

from hyper_parallel.core.collectives import broadcast_over, reduce_over, summed
from hyper_parallel.core.dtensor.split import Share
from hyper_parallel.distributed.mesh import Meshes
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.distributed.tensor_parallel import transfers
from hyper_parallel.distributed.tensor_parallel.layers import after_forward, before_forward, connect_region
from hyper_parallel.models.chunked_loss import VocabularyRange
from hyper_parallel.models.projections import find_projections
from hyper_parallel.models.structure import has_dropout
from hyper_parallel.platform import get_platform


def split_tensors(model: nn.Module, plan: Plan, meshes: Meshes) -> None:
    if plan.strategy.tp == 1:
        return
    group = meshes.named["tp"].get_group()
    _keep_own_parts(model, plan, meshes)
    tokens = _TokenSplit(group)
    for owner, region in plan.regions:
        if not any(name in region.splits for name, _ in model.get_submodule(owner).named_parameters()):
            continue  # another pipeline stage has it
        is_fused = plan.fuses_token_split(owner, region)
        moves = (tokens.gather_into_region, tokens.sum_and_split) if is_fused else ()
        connect_region(model.get_submodule(owner), region, group, *moves)
    if plan.strategy.sp:
        fused = {owner for owner, region in plan.regions if plan.fuses_token_split(owner, region)}
        for name in set(plan.whole_sequence) - fused:
            before_forward(model.get_submodule(name), tokens.gather)
            after_forward(model.get_submodule(name), tokens.split)
        for blocks in plan.chunks_of(get_platform().get_rank()):
            before_forward(model.get_submodule(blocks[0]), tokens.begin)
            after_forward(model.get_submodule(blocks[-1]), tokens.end)

    # What all ranks compute alike stays alike only if they also drop and sample alike.
    _agree_on_random_state(group)
    if has_dropout(model):
        model.register_forward_pre_hook(lambda module, _: _agree_on_random_state(group) if module.training else None)


def vocabulary_range(plan: Plan, meshes: Meshes) -> VocabularyRange | None:
    """This rank's rows of the head, if that is split."""
    heads = [region for _, region in plan.regions if region.kind == "head"]
    if plan.strategy.tp == 1 or not heads:
        return None
    group = meshes.named["tp"].get_group()
    ((start, _),) = heads[0].splits["weight"].ranges[group.rank()]
    return VocabularyRange(start, lambda own: reduce_over(own, [group], ReduceOp.MAX), lambda own: summed(own, group))


def _keep_own_parts(model: nn.Module, plan: Plan, meshes: Meshes) -> None:
    rank, parts = meshes.named["tp"].get_local_rank(), {}
    for name, whole in model.named_parameters():
        planned = plan.parameters[name]
        parts[whole] = whole
        if planned.split is not None:
            parts[whole] = nn.Parameter(planned.split.take(whole.detach(), rank), whole.requires_grad)
        Share(meshes.parameters, planned.split, planned.has_partial_gradient).attach_to(parts[whole])
    for module in model.modules():
        for name, whole in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, parts[whole])
    for _, projection in find_projections(model):
        projection.follow_weight()


def _agree_on_random_state(group: ProcessGroup) -> None:
    seed = torch.randint(2**62, (), device="cpu")
    broadcast_over(seed, [group])
    torch.manual_seed(int(seed))


class _TokenSplit:
    """Moves hidden states between all tokens and this rank's. It remembers how many are not padding."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._length = group, 0

    def begin(self, hidden: Tensor) -> Tensor:
        self._length = hidden.size(1)
        return self.split(hidden)

    def end(self, hidden: Tensor) -> Tensor:
        whole, length = self.gather(hidden), self._length
        if whole.requires_grad:  # other forwards may come between, and backward may run the blocks again
            whole.register_hook(lambda _: setattr(self, "_length", length))
        return whole

    def split(self, hidden: Tensor) -> Tensor:
        return transfers.split_along(hidden, 1, self._group)

    def gather(self, hidden: Tensor) -> Tensor:
        return transfers.gather_along(hidden, 1, self._length, self._group)

    def gather_into_region(self, hidden: Tensor) -> Tensor:
        return transfers.gather_into_region(hidden, 1, self._length, self._group)

    def sum_and_split(self, hidden: Tensor) -> Tensor:
        return transfers.sum_and_split(hidden, 1, self._group)
