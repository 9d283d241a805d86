"""A forward on the meta device, through the step's own head and the objective. Every token has a label."""

import copy
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hyper_parallel.auto_parallel.sapp_nd.terms import Term
from hyper_parallel.auto_parallel.sapp_nd.tracing.kernels import InPlaceCrossEntropy, in_place_gradient
from hyper_parallel.auto_parallel.sapp_nd.tracing.recorder import Recorder
from hyper_parallel.auto_parallel.sapp_nd.tracing.tape import Tape
from hyper_parallel.auto_parallel.sapp_nd.tracing.teacher import TracedTeacher
from hyper_parallel.batch import Batch
from hyper_parallel.core.wrap import Order, instead, wrap
from hyper_parallel.distributed.step.loss import REFERENCE_LOGPROBS
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.heads.chunks import LogitTransform
from hyper_parallel.models.heads.cross_entropy import Chunking
from hyper_parallel.models.heads.head import Head, HeadOutputs, outputs_of_logits
from hyper_parallel.models.language_model import HEAD_INPUT
from hyper_parallel.models.structure import stock_model
from hyper_parallel.objectives import Objective, Outputs
from hyper_parallel.objectives.stand_in import StandIn

LossKind = Literal["chunked", "chunked_twice", "full", "in_place"]


def head_outputs(
    model: nn.Module,
    ids: Tensor,
    objective: Objective,
    recorder: Recorder,
    kind: LossKind,
    device: str,
    autocasts: bool,
    teacher: TracedTeacher | None = None,
) -> HeadOutputs:
    layer, taken = stock_model(model).get_output_embeddings(), list[Tensor]()
    needs = [each for each in objective.needs if each != REFERENCE_LOGPROBS]
    inputs: dict[str, Any] = {"input_ids": ids}
    if getattr(stock_model(model).config, "output_router_logits", False):
        inputs["output_router_logits"] = False  # a few values for each token, which routers keep
    if "values" in needs:
        return {"values": run_model(model, **inputs).logits[..., -1].float()}

    def enter_head(*_: Any) -> None:
        recorder.tape.term = Term.LOGITS

    def take_over(hidden: Tensor) -> Tensor:
        taken.extend([hidden, hidden.new_empty(1, 1, len(next(layer.parameters())))])
        return taken[1]

    is_whole = kind == "full" or (kind == "in_place" and "cross_entropy" not in needs) or "logits" in needs
    is_whole &= HEAD_INPUT not in needs
    with nullcontext() if layer is None else layer.register_forward_pre_hook(enter_head):
        if (is_whole or layer is None) and "cross_entropy" in needs:
            return {"cross_entropy": run_model(model, **inputs, labels=ids).loss}
        if is_whole or layer is None:
            logits = run_model(model, **inputs).logits
            if HEAD_INPUT in needs:
                return {HEAD_INPUT: logits}
            taught = teacher.beside(ids.numel(), logits.size(-1), logits.dtype) if teacher else None
            return outputs_of_logits(logits.flatten(0, 1)[ids.flatten()], ids.flatten(), needs, taught)
        with wrap(layer, instead(take_over), Order.STEP):
            logits = run_model(model, **inputs).logits
    if HEAD_INPUT in needs:  # the labelled tokens', those in their places in the rows, and what the step keeps
        return {HEAD_INPUT: taken[0].repeat(3, 1, 1)}
    if kind == "in_place":
        return {"cross_entropy": InPlaceCrossEntropy.apply(nn.functional.linear(taken.pop(0), layer.weight))}
    is_capped = any(operation.name == "tanh" for operation in recorder.tape.operations[-4:])
    transform = LogitTransform(1.0 if logits is taken[1] else 0.5, 1.0 if is_capped else None)
    if not isinstance(layer, nn.Linear):  # it has an adapter
        taught = teacher.beside(ids.numel(), taken[1].size(2), taken[1].dtype, in_chunks=True) if teacher else None
        head = Head(transform, device_type=device)
        return head.recomputed(taken[0].flatten(0, 1).clone(), layer.forward, ids.flatten(), needs, taught)
    chunking = Chunking.widened(device)
    if device == "cuda" and (autocasts or layer.weight.dtype == torch.bfloat16):
        chunking = Chunking.in_place(len(layer.weight))._replace(into_gradient=in_place_gradient)
    head = Head(transform, waits_long_for_backward=kind == "chunked_twice", chunking=chunking, device_type=device)
    taught = teacher.beside(ids.numel(), len(layer.weight), layer.weight.dtype, in_chunks=True) if teacher else None
    return head.linear(taken[0].flatten(0, 1).clone(), layer.weight, layer.bias, ids.flatten(), needs, taught)


def traceable(objective: Objective, recorder: Recorder, rows: int, length: int, vocabulary: int) -> Objective:
    """A copy, whose state may be spoiled. A formula that depends on values, as a selection does, has a stand-in."""
    outputs = {
        name: torch.empty(rows * length, device="meta") for name in objective.needs if name != REFERENCE_LOGPROBS
    }
    outputs["logits"] = torch.empty(rows * length, vocabulary, device="meta")
    try:
        with recorder.writing_to(Tape(())):
            output_gradients(outputs, copied := copy.deepcopy(objective), rows)
    except Exception:  # the user's code, run in a way that it was not written for
        return StandIn(objective)
    return copied


def output_gradients(outputs: HeadOutputs, objective: Objective, rows: int, parts: int = 1) -> list[Tensor]:
    """As the step finds them. Each of the `parts` ranks that share the rows applies the formula to all their tokens."""
    own = len(outputs["logits"])
    ids = torch.zeros(rows, own * parts // rows, dtype=torch.long, device="cpu")
    inputs = {name: torch.ones_like(ids, dtype=torch.float32) for name in objective.token_fields}
    inputs |= {name: torch.ones(rows, device="cpu") for name in objective.document_fields}
    batch = Batch.parse(inputs | {"input_ids": ids, "labels": ids}, objective.token_fields, objective.document_fields)
    slots = torch.empty(own, dtype=torch.long, device="meta")
    whole = {
        name: each.new_zeros(ids.numel(), *each.shape[1:]).index_copy_(0, slots, each.detach()).unflatten(0, ids.shape)
        for name, each in outputs.items()
    }
    leaves = [each.requires_grad_() for each in whole.values()]
    totals = {name: float(count) or 1.0 for name, count in objective.counts(batch).items()} | {"mismatched": 0.0}
    if REFERENCE_LOGPROBS in objective.needs:
        whole[REFERENCE_LOGPROBS] = torch.empty(ids.shape, device="meta")
    result = objective.loss(Outputs(**whole), batch.to(slots.device), totals)
    gradients = torch.autograd.grad(result[0] if isinstance(result, tuple) else result, leaves, materialize_grads=True)
    del whole, leaves, result
    return [each.flatten(0, 1)[slots] for each in gradients]
