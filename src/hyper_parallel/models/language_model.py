"""One forward of any causal language model: from a batch, through the model's own code and a head, to outputs."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.batch import IGNORE, Batch
from hyper_parallel.core.wrap import Order, wrap
from hyper_parallel.errors import DataError, ObjectiveError
from hyper_parallel.models.analysis.bounds_check import BoundsCheck
from hyper_parallel.models.analysis.inputs import ReadInputs, refuse_unread
from hyper_parallel.models.analysis.probe import Behaviour, probe
from hyper_parallel.models.balance import balance_loss_state
from hyper_parallel.models.context import ForwardContext
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.heads.chunks import VocabularyRange
from hyper_parallel.models.heads.divergence import Teacher
from hyper_parallel.models.heads.head import Head, HeadOutputs, is_one_product, outputs_of_logits
from hyper_parallel.models.heads.values import pooled_before
from hyper_parallel.models.loads import Loads
from hyper_parallel.models.media.layout import are_pixels, with_extras_as_media, with_layout
from hyper_parallel.models.media.merging import Merging
from hyper_parallel.models.media.wrapper import Wrapper
from hyper_parallel.models.mixers.attention import attention_kernel
from hyper_parallel.models.old_releases import refuse_leaking_scan
from hyper_parallel.models.packing import Packing
from hyper_parallel.models.structure import stock_model, value_head
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)

STOCK_LOGITS = "stock_logits"
"""A need of the integrations, whose callers read the logits of all positions."""

HEAD_INPUT = "head_input"
"""A teacher's need. Where the hidden states and the head are not all that make its logits, it gives `logits`."""

_DECIDED_BY_THE_STEP = ("num_items_in_batch", "logits_to_keep")
_FOR_FLASH_ATTENTION = ("cu_seq_lens_q", "cu_seq_lens_k")


class Forward(NamedTuple):
    outputs: HeadOutputs
    balance: Tensor | None
    """The routers' balance loss if the model has one, before its weight: each row's, times its tokens, summed."""


class LanguageModel:
    """Call `probe` before all else.

    Args:
        head: Takes over at the input of the model's own, where the model allows that. Without one, it makes logits.
        known: For a model that cannot be probed, since this rank has only a part of it.
        sum_over_parts: Adds up a tensor over the ranks that have the other tokens of the same rows.
        wrapper: Without one, it takes no `Batch.media`.
        own_tokens: As for `Merging`.
        bounds_check: Without one, recurrences and convolutions get no bounds.
        while_probing: Surrounds the forwards that measure how the model behaves.
    """

    behaviour: Behaviour
    packing: Packing

    def __init__(
        self,
        model: nn.Module,
        head: Head | None,
        known: Behaviour | None,
        sum_over_parts: Callable[[Tensor], Tensor],
        wrapper: Wrapper | None = None,
        own_tokens: Callable[[Tensor], Tensor] = lambda whole: whole,
        bounds_check: BoundsCheck | None = None,
        while_probing: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._wrapper, self._own_tokens, self._bounds_check = wrapper, own_tokens, bounds_check
        self._while_probing = while_probing
        self._model, self._head, self._known, self._sum_over_parts = model, head, known, sum_over_parts
        self._stock, self._platform = stock_model(model), get_platform()
        self._name = type(self._stock).__name__
        self._said: set[str] = set()
        self.has_value_head = value_head(model) is not None
        self.loads: Loads | None = None
        """While it is set, it receives the routers' choices in the forwards that are trained on."""

    def probe(self) -> Behaviour:
        """The first call runs the model on a few tokens, so all ranks make it together, once there are weights."""
        if hasattr(self, "behaviour"):
            return self.behaviour
        refuse_leaking_scan(self._stock, self._platform.device_type)
        if self._bounds_check:
            self._bounds_check.give_bounds_where_kept(self._platform, dist.group.WORLD)
        with self._while_probing():
            found = self.behaviour = self._known or probe(self._model, self._platform, dist.group.WORLD)
        self.packing = Packing(self._stock, found, self._platform.device, self._warn_once)
        self._head = None if self.has_value_head else self._head
        if self._head and not found.loss_is_cross_entropy:
            self._warn_once("adds terms of its own to the cross-entropy, so its own loss is used, with full logits.")
        elif self._head and found.transform is None:
            self._warn_once("does more than scale or cap its head's output, so its own loss is used, with full logits.")
        self._head = replace(self._head, transform=found.transform) if self._head and found.transform else None
        if not found.is_causal:
            self._warn_once("lets tokens see later ones. If its config has is_decoder, override that with true.")
        if found.feels_length:
            self._warn_once("computes otherwise in a longer row, so each document runs alone and without padding.")
        if found.routers:
            found.routers.watch(self._model)
        if self._platform.get_rank() == 0 and (state := balance_loss_state(self._model, found.balance_weight)):
            state = "off, as in any stock reward model" if self.has_value_head else state
            logger.info("The routers' balance loss is %s.", state)
        return found

    def check_needs(self, needs: Collection[str]) -> None:
        if "values" in needs and not self.has_value_head:
            raise ObjectiveError(
                f"The objective needs values, and {self._name} has no value head. "
                "Load the model with AutoModelForSequenceClassification and num_labels=1."
            )
        for need in (need for need in needs if need != "values" and self.has_value_head):
            raise ObjectiveError(
                f"{self._name} has only a value head, and so no {need}. "
                "Train it with Reward, or load the model with AutoModelForCausalLM."
            )

    def pooled(self, batch: Batch) -> Batch:
        """A document's only label moves from its padding tokens, which may be EOS, to where the stock model pools."""
        pad = getattr(self._stock.config.get_text_config(), "pad_token_id", None)
        return pooled_before(pad, batch) if self.has_value_head and pad is not None else batch

    def with_layout(self, batch: Batch, is_split: bool) -> Batch:
        """With what its images change of positions and attention. `is_split` is for `cp` and pipelines."""
        if self._wrapper and "inputs_embeds" not in batch.extras and any(map(are_pixels, batch.extras.values())):
            if batch.media:
                raise DataError("A micro-batch has both media and pixels of its own. Give its images in one way.")
            if is_split:
                self.check_inputs(batch)
                return with_extras_as_media(self._wrapper, batch)
        if is_split and self._wrapper:  # a processor gives these for text too
            kept = {name: each for name, each in batch.extras.items() if "token_type_ids" not in name or each.any()}
            batch = replace(batch, extras=kept) if len(kept) < len(batch.extras) else batch
        if batch.media and not self._wrapper:
            raise DataError(f"The data has images, and {self._name} takes only text. Use a vision-language model.")
        return with_layout(self._wrapper, batch) if self._wrapper else batch

    def check_inputs(self, batch: Batch) -> None:
        refuse_unread(self._model, batch.extras, batch.positions)
        for name in (name for name in _DECIDED_BY_THE_STEP if name in batch.extras):
            raise DataError(f"A micro-batch has {name}, but the step finds and counts the labels itself. Leave it out.")
        if "flash" not in attention_kernel(self._stock) and not batch.came_with_positions:
            for name in (name for name in _FOR_FLASH_ATTENTION if name in batch.extras):
                raise DataError(
                    f"A micro-batch has {name}, which only flash attention reads. "
                    "Mark the documents with position_ids that restart."
                )

    def check_targets(self, batch: Batch) -> None:
        size = self.behaviour.vocabulary_size
        wrong = batch.targets[(batch.targets != IGNORE) & ((batch.targets < 0) | (batch.targets >= size))]
        if len(wrong):
            raise DataError(f"The label {wrong[0]} is outside the {size} tokens of {self._name}. -100 means no label.")

    def forward(
        self,
        batch: Batch,
        context: ForwardContext,
        needs: Collection[str],
        earlier_sums: Tensor | None = None,
        within: nn.Module | None = None,
        teacher: Teacher | None = None,
    ) -> Forward:
        """`earlier_sums` are of earlier stages' routers. The context covers the module `within`, or the whole model."""
        inputs, context = self._inputs(batch, context), replace(context, router_logits=[])
        has_own_loss = "cross_entropy" in needs and not self._loss_is_cross_entropy(batch)
        with self._entered(context, batch, within or self._model):
            if self.has_value_head:
                outputs, own_balance = {"values": run_model(self._model, **inputs).logits[..., -1].float()}, None
            elif HEAD_INPUT in needs:
                outputs, own_balance = self._until_head(batch, inputs)
            elif (
                self._head
                and not has_own_loss
                and not {"logits", STOCK_LOGITS} & {*needs}
                and self._is_as_probed(batch)
            ):
                outputs, own_balance = self._through_head(self._head, batch, inputs, needs, teacher)
            elif list(needs) == ["cross_entropy"] and self._can_use_own_loss(batch, has_own_loss):
                outputs, own_balance = self._through_own_loss(batch, inputs)
            else:
                outputs, own_balance = self._through_logits(batch, inputs, needs, teacher)
        if self.behaviour.routers and (sums := self._router_sums(batch, context, earlier_sums)) is not None:
            return Forward(outputs, self.behaviour.routers.loss(sums, self._sum_over_parts))
        return Forward(outputs, None if own_balance is None else own_balance * len(batch.row_members.tokens))

    def forward_stage(self, batch: Batch, context: ForwardContext, earlier_sums: Tensor | None) -> list[Tensor | None]:
        """For a pipeline stage before the last: its blocks' result, images' features, and the router sums."""
        inputs, context = self._inputs(batch, context), replace(context, router_logits=[])
        with self._entered(context, batch, self._model) as merging:
            carried = run_model(self._model, **inputs).carried
        return [*carried, merging.for_next_stage if merging else None, self._router_sums(batch, context, earlier_sums)]

    @contextmanager
    def _entered(self, context: ForwardContext, batch: Batch, module: nn.Module) -> Iterator[Merging | None]:
        loads = self.loads if torch.is_grad_enabled() and not context.is_filler else None
        choices: list[tuple[int, Tensor]] = []
        merging = Merging(self._wrapper, batch, context, self._own_tokens) if self._wrapper else None
        with (
            replace(context, choices=choices if loads else None).entered(module),
            merging.entered() if merging else nullcontext(),
        ):
            yield merging
        if loads and choices:
            loads.add(choices, self._platform.send(batch.row_members.tokens.bincount(minlength=batch.is_real.numel())))

    def _inputs(self, batch: Batch, context: ForwardContext) -> dict[str, Any]:
        behaviour, inputs = self.behaviour, {"input_ids": batch.input_ids, **batch.extras}
        # With a mask, transformers does not look for packed documents, which would wait for the device.
        is_ours = bool(context.documents or context.split)
        if is_ours or batch.position_ids is not None:
            inputs["position_ids"] = batch.positions.contiguous()
        # Its own attention has faster kernels without one, but for the eager one, which builds a mask anyway.
        needs_mask = not (behaviour.is_causal and batch.padding_is_harmless) or bool(batch.extras)
        needs_mask |= behaviour.attends_by_document and attention_kernel(self._stock) == "eager"
        if is_ours or (not batch.is_packed and (needs_mask or behaviour.has_own_balance_loss)):
            inputs["attention_mask"] = batch.is_real.long()
        if behaviour.routers:
            inputs["output_router_logits"] = False
        return {key: self._platform.send(each) if isinstance(each, Tensor) else each for key, each in inputs.items()}

    def _through_head(
        self, head: Head, batch: Batch, inputs: dict[str, Any], needs: Collection[str], teacher: Teacher | None
    ) -> Forward:
        layer = self._stock.get_output_embeddings()
        is_linear = head.vocabulary != VocabularyRange() or is_one_product(layer)

        def outputs_of(hidden: Tensor, targets: Tensor, own_forward: Callable[[Tensor], Tensor]) -> HeadOutputs:
            if is_linear:
                return head.linear(hidden, layer.weight, layer.bias, targets, needs, teacher)
            return head.recomputed(hidden, own_forward, targets, needs, teacher)

        return self._in_place_of_head(outputs_of, batch, inputs)

    def _until_head(self, batch: Batch, inputs: dict[str, Any]) -> Forward:
        if self.behaviour.transform and self._is_as_probed(batch):
            return self._in_place_of_head(lambda hidden, *_: {HEAD_INPUT: hidden}, batch, inputs)
        return self._through_logits(batch, inputs, ("logits",), None)

    def _in_place_of_head(
        self, outputs_of: Callable[..., HeadOutputs], batch: Batch, inputs: dict[str, Any]
    ) -> Forward:
        """`outputs_of` gets the labelled tokens' hidden states, their targets, and the head's own forward."""
        layer, found = self._stock.get_output_embeddings(), list[HeadOutputs]()
        predicting, targets = self._labelled(batch)

        def take_over(own_forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            found.append(outputs_of(hidden.flatten(0, 1).index_select(0, predicting), targets, own_forward))
            return hidden.new_zeros(1, 1, self.behaviour.vocabulary_size)

        def as_output(_module: nn.Module, _args: Any, output: Any) -> Forward:
            return Forward(found[0], self._own_balance(output))

        # As the model's output, the result tells the hooks around the model where its backward starts.
        with wrap(layer, take_over, Order.STEP), self._model.register_forward_hook(as_output, prepend=True):
            return run_model(self._model, **inputs)

    def _through_logits(
        self, batch: Batch, inputs: dict[str, Any], needs: Collection[str], teacher: Teacher | None
    ) -> Forward:
        output, (predicting, targets) = run_model(self._model, **inputs), self._labelled(batch)
        outputs = outputs_of_logits(
            output.logits.flatten(0, 1)[predicting], targets, {*needs} - {STOCK_LOGITS}, teacher
        )
        if STOCK_LOGITS in needs:
            outputs[STOCK_LOGITS] = output.logits
        return Forward(outputs, self._own_balance(output))

    def _through_own_loss(self, batch: Batch, inputs: dict[str, Any]) -> Forward:
        labels = batch.labels if self.behaviour.shifts_labels else batch.targets
        output = run_model(self._model, **inputs, labels=self._platform.send(labels))
        balance = self._own_balance(output)
        mean = output.loss.float() - (0 if balance is None else self.behaviour.balance_weight * balance)
        return Forward({"cross_entropy": mean * batch.labelled_tokens}, balance)

    def _can_use_own_loss(self, batch: Batch, is_needed: bool) -> bool:
        """It would drop a label at the end of a row, and divide by zero without any."""
        is_last_labelled = self.behaviour.shifts_labels and bool((batch.targets[:, -1] != IGNORE).any())
        if is_last_labelled and is_needed:
            raise DataError(f"The loss of {self._name} cannot train a row's last token. Set its label to -100.")
        return not is_last_labelled and batch.labelled_tokens > 0

    def _loss_is_cross_entropy(self, batch: Batch) -> bool:
        return self.behaviour.loss_is_cross_entropy and self._is_as_probed(batch)

    def _is_as_probed(self, batch: Batch) -> bool:
        """The probe gave the model no extras, and some may change its logits or its loss."""
        return not any(name in ReadInputs.of(self._model).only_by_outer_forward for name in batch.extras)

    def _labelled(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._platform.send(batch.predicting), self._platform.send(batch.targets.flatten()[batch.predicting])

    def _router_sums(self, batch: Batch, context: ForwardContext, earlier: Tensor | None) -> Tensor | None:
        if not (self.behaviour.routers and context.router_logits):
            return earlier
        return self.behaviour.routers.sums(context.router_logits, batch.row_members, earlier)

    def _own_balance(self, output: Any) -> Tensor | None:
        return output.aux_loss.float() if self.behaviour.has_own_balance_loss else None

    def _warn_once(self, fact: str) -> None:
        if fact not in self._said and self._platform.get_rank() == 0:
            logger.warning("%s %s", self._name, fact)
        self._said.add(fact)
