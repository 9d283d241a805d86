"""The next-token loss of any causal language model."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hyper_parallel.batch import IGNORE, Batch
from hyper_parallel.core.attention.documents import has_document_kernels
from hyper_parallel.errors import DataError
from hyper_parallel.models.analysis.inputs import ReadInputs, refuse_unread
from hyper_parallel.models.analysis.packing_check import NO_DOCUMENT_KERNEL
from hyper_parallel.models.analysis.probe import Behaviour, probe
from hyper_parallel.models.balance import RouterLog, balance_loss_state
from hyper_parallel.models.forward import forward_replaced, run_model
from hyper_parallel.models.heads.cross_entropy import (
    LogitTransform,
    VocabularyRange,
    linear_cross_entropy,
    recomputed_cross_entropy,
)
from hyper_parallel.models.mixers.attention import attending_by_document, uses_dense_masks
from hyper_parallel.models.structure import stock_model
from hyper_parallel.models.transformers_private import attention_implementation
from hyper_parallel.platform import Platform

logger = logging.getLogger(__name__)

_DECIDED_BY_THE_STEP = ("num_items_in_batch", "logits_to_keep")
_FOR_FLASH_ATTENTION = ("cu_seq_lens_q", "cu_seq_lens_k")


class Losses(NamedTuple):
    cross_entropy: Tensor
    """Summed over the labelled tokens."""
    balance: Tensor | None
    """The routers' balance loss if the model has one, before its weight: each row's, times its tokens, summed."""


class LanguageModelLoss:
    """Runs the model's own forward. If `chunked`, and the model allows it, takes over at the head's input.

    Args:
        behaviour: For a model that cannot be probed, since this rank has only a part of it.
        sum_over_parts: Adds up a tensor over the ranks that have the other tokens of the same rows.
    """

    def __init__(
        self,
        model: nn.Module,
        platform: Platform,
        chunked: bool,
        vocabulary: VocabularyRange | None = None,
        behaviour: Behaviour | None = None,
        sum_over_parts: Callable[[Tensor], Tensor] = lambda whole: whole,
    ) -> None:
        self._vocabulary, self._known_behaviour, self._sum_over_parts = vocabulary, behaviour, sum_over_parts
        self._model, self._platform, self._wants_chunks = model, platform, chunked
        self._name = type(stock_model(model)).__name__
        self._said: set[str] = set()
        self._router_log: RouterLog | None = None
        self.waits_long_for_backward = False
        """Then the chunked loss is computed again in backward, in place of keeping the head's gradient until then."""

    @cached_property
    def behaviour(self) -> Behaviour:
        """Probed at first use, when the model has weights. All ranks must get there together."""
        behaviour = self._known_behaviour or probe(self._model, self._platform, dist.group.WORLD)
        if self._wants_chunks and not behaviour.loss_is_cross_entropy:
            self._say_once("adds terms of its own to the loss, so that loss is used, with full logits.")
        elif self._wants_chunks and behaviour.transform is None:
            self._say_once("does more than scale or cap its head's output, so its own loss is used, with full logits.")
        if not behaviour.is_causal:
            self._say_once("lets tokens see later ones. If its config has is_decoder, override that with true.")
        if behaviour.feels_length:
            self._say_once("computes otherwise in a longer row, so each document runs alone and without padding.")
        if self._platform.get_rank() == 0 and (state := balance_loss_state(self._model, behaviour.balance_weight)):
            logger.info("The routers' balance loss is %s.", state)
        return behaviour

    def check_extras(self, batch: Batch) -> None:
        refuse_unread(self._model, batch.extras, batch.positions)
        for name in (name for name in _DECIDED_BY_THE_STEP if name in batch.extras):
            raise DataError(f"A micro-batch has {name}, but the step finds and counts the labels itself. Leave it out.")
        if "flash" not in self._kernel and not batch.came_with_positions:
            for name in (name for name in _FOR_FLASH_ATTENTION if name in batch.extras):
                raise DataError(
                    f"A micro-batch has {name}, which only flash attention reads. "
                    "Mark the documents with position_ids that restart."
                )

    def split(self, batch: Batch) -> list[Batch]:
        """`batch`, or pieces of it where one forward would mix what must stay apart."""
        if self.behaviour.feels_length:
            return self._each_alone(batch)
        feels_padding = self.behaviour.selects_keys or not self.behaviour.is_causal
        if feels_padding and not batch.extras and not self.behaviour.has_balance_loss:
            return batch.documents()
        # The balance loss is defined row by row, and the model's own formula knows no rows.
        pieces = batch.rows() if self._uses_own_balance_loss or (feels_padding and self.behaviour.routers) else [batch]
        if not batch.is_packed or self._attends_by_document(batch):
            return pieces
        # A dense mask costs the row's square. It is the last resort, for what cannot be cut up.
        is_left_to_model = bool(batch.extras) or not uses_dense_masks(stock_model(self._model))
        if is_left_to_model and self.behaviour.separates_documents and batch.padding_is_harmless:
            return pieces if self.behaviour.separates_in_several_rows else batch.rows()
        cause = self._why_not_packed(batch, is_left_to_model)
        self._say_once(f"cannot keep packed documents apart, so each runs as a row of its own. The cause: {cause}.")
        if self.behaviour.has_balance_loss:
            stacks = (Batch.stack(row.documents()) for row in batch.rows())
            return [replace(stack, origins=stack.is_real.view(1, -1)) for stack in stacks]
        return _stack_within(batch.documents(), batch.input_ids.numel())

    def _each_alone(self, batch: Batch) -> list[Batch]:
        if batch.is_packed and self.behaviour.has_balance_loss:
            raise DataError(
                f"Each document has to run alone on {self._name}, but its routers' balance loss needs whole rows. "
                "Use data.packing=false."
            )
        pieces = batch.documents() if batch.is_packed else batch.rows()
        return [replace(piece, position_ids=None) for piece in pieces] if batch.position_ids is None else pieces

    def _why_not_packed(self, batch: Batch, is_left_to_model: bool) -> str:
        if not batch.padding_is_harmless:
            return "a row has padding that is labelled, or comes before a token"
        if not is_left_to_model and not has_document_kernels(self._platform.device):
            return NO_DOCUMENT_KERNEL
        found = self.behaviour.why_not_separated if is_left_to_model else self.behaviour.why_not_by_document
        return found or "a pipeline cannot try out its attention"

    def attending(self, batch: Batch) -> AbstractContextManager[Batch]:
        """For a piece from `split`. Run what this gives, forward and backward, inside the block."""
        return attending_by_document(self._model, batch) if self._attends_by_document(batch) else nullcontext(batch)

    def _attends_by_document(self, batch: Batch) -> bool:
        if not (self.behaviour.attends_by_document and batch.padding_is_harmless) or batch.extras:
            return False
        is_replaceable = self._kernel == "sdpa" or (self._kernel == "eager" and batch.may_be_packed)
        return is_replaceable and has_document_kernels(
            self._platform.device
        )  # a pipeline's behaviour come from the CPU

    def __call__(self, batch: Batch, earlier_tally: Tensor | None = None) -> Losses:
        """`earlier_tally` is from the routers of earlier pipeline stages."""
        self.check_targets(batch)
        inputs = self.inputs_for(batch)
        with self.tallied(batch, earlier_tally) as tally:
            if self._wants_chunks and self._is_cross_entropy(batch) and self.behaviour.transform:
                cross_entropy, own_balance = self._chunked_loss(batch, inputs, self.behaviour.transform)
            else:
                cross_entropy, own_balance = self._own_loss(batch, inputs)
        if self.behaviour.routers and (total := tally()) is not None:
            return Losses(cross_entropy, self.behaviour.routers.loss(total, self._sum_over_parts))
        return Losses(cross_entropy, None if own_balance is None else own_balance * int(batch.row_members.sum()))

    def inputs_for(self, batch: Batch) -> dict[str, Any]:
        inputs = {"input_ids": batch.input_ids, **batch.extras}
        if batch.position_ids is not None:
            inputs["position_ids"] = batch.position_ids
        # transformers finds packed documents only when there is no mask, and has faster kernels then too.
        needs_mask = not (self.behaviour.is_causal and batch.padding_is_harmless) or bool(batch.extras)
        # Eager attention builds one anyway, and that search would wait for the device.
        needs_mask |= self.behaviour.attends_by_document and self._kernel == "eager"
        if not batch.is_packed and (needs_mask or self._uses_own_balance_loss):
            inputs["attention_mask"] = batch.is_real.long()
        if self.behaviour.routers:
            inputs["output_router_logits"] = False
        return {
            key: self._platform.send(value) if isinstance(value, Tensor) else value for key, value in inputs.items()
        }

    @contextmanager
    def tallied(self, batch: Batch, earlier: Tensor | None) -> Iterator[Callable[[], Tensor | None]]:
        """Gives a function for afterwards, which adds what the routers did in the block to `earlier`."""
        if (routers := self.behaviour.routers) is None:
            yield lambda: None
            return
        self._router_log = self._router_log or RouterLog(self._model, routers)
        with self._router_log.recording() as logits:
            yield lambda: routers.tally(logits, self._platform.send(batch.row_members), earlier)

    @property
    def _kernel(self) -> str:
        return attention_implementation(stock_model(self._model).config.get_text_config(decoder=True))

    @property
    def _uses_own_balance_loss(self) -> bool:
        return self.behaviour.has_balance_loss and self.behaviour.routers is None

    def _is_cross_entropy(self, batch: Batch) -> bool:
        """The probe gave the model no extras, and some may change its loss."""
        may_differ = any(name in ReadInputs.of(self._model).only_by_outer_forward for name in batch.extras)
        return self.behaviour.loss_is_cross_entropy and not may_differ

    def _chunked_loss(self, batch: Batch, inputs: dict[str, Any], transform: LogitTransform) -> Losses:
        head = stock_model(self._model).get_output_embeddings()
        real_forward = head.forward
        is_linear = self._vocabulary is not None or getattr(real_forward, "__func__", None) is nn.Linear.forward
        vocabulary = self._vocabulary or VocabularyRange()
        labelled = (batch.targets.flatten() != IGNORE).nonzero()[:, 0]
        targets = self._platform.send(batch.targets.flatten()[labelled])
        losses = []

        def take_over(hidden: Tensor) -> Tensor:
            chosen = hidden.flatten(0, 1).index_select(0, self._platform.send(labelled))
            if is_linear:
                loss_of = partial(linear_cross_entropy, targets=targets, transform=transform, vocabulary=vocabulary)
                if self.waits_long_for_backward and chosen.requires_grad:
                    loss_of = partial(checkpoint, loss_of, use_reentrant=True)
                loss = loss_of(chosen, head.weight, head.bias)
            else:
                loss = recomputed_cross_entropy(chosen, real_forward, targets, transform)
            losses.append(loss)
            return hidden.new_zeros(1, 1, self.behaviour.vocabulary_size)

        def as_output(_module: nn.Module, _args: Any, output: Any) -> Losses:
            return Losses(losses[0], self._balance_loss(output))

        # As the model's output, the loss tells the hooks around the model where its backward starts.
        with forward_replaced(head, take_over), self._model.register_forward_hook(as_output, prepend=True):
            return run_model(self._model, **inputs)

    def _own_loss(self, batch: Batch, inputs: dict[str, Any]) -> Losses:
        labels = batch.targets
        is_last_labelled = self.behaviour.shifts_labels and bool((labels[:, -1] != IGNORE).any())
        if is_last_labelled and not self._is_cross_entropy(batch):
            raise DataError(f"The loss of {self._name} cannot train a row's last token. Set its label to -100.")
        if is_last_labelled or not batch.labelled_tokens:  # the model would drop that label, or divide by zero
            output = run_model(self._model, **inputs)
            logits, targets = output.logits.flatten(0, 1).float(), self._platform.send(labels.flatten())
            return Losses(functional.cross_entropy(logits, targets, reduction="sum"), self._balance_loss(output))
        if self.behaviour.shifts_labels:
            labels = functional.pad(labels[:, :-1], (1, 0), value=IGNORE)
        output = run_model(self._model, **inputs, labels=self._platform.send(labels))
        balance = self._balance_loss(output)
        mean = output.loss.float() - (0 if balance is None else self.behaviour.balance_weight * balance)
        return Losses(mean * batch.labelled_tokens, balance)

    def _balance_loss(self, output: Any) -> Tensor | None:
        return output.aux_loss.float() if self._uses_own_balance_loss else None

    def check_targets(self, batch: Batch) -> None:
        size = self.behaviour.vocabulary_size
        wrong = batch.targets[(batch.targets != IGNORE) & ((batch.targets < 0) | (batch.targets >= size))]
        if len(wrong):
            raise DataError(f"The label {wrong[0]} is outside the {size} tokens of {self._name}. -100 means no label.")

    def _say_once(self, fact: str) -> None:
        if fact not in self._said and self._platform.get_rank() == 0:
            logger.warning("%s %s", self._name, fact)
        self._said.add(fact)


def _stack_within(rows: list[Batch], budget: int) -> list[Batch]:
    """Micro-batches of at most `budget` positions with their padding, so that memory stays as planned."""
    groups: list[list[Batch]] = []
    for row in sorted(rows, key=lambda row: -row.tokens):
        if not groups or (len(groups[-1]) + 1) * groups[-1][0].tokens > budget:
            groups.append([])
        groups[-1].append(row)
    return [Batch.stack(group) for group in groups]
