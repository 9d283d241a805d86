"""The trainer that LlamaFactory 0.9.5 expects from us. It behaves as that version's own SFT trainer."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from hyper_parallel.batch import IGNORE
from hyper_parallel.config import Strategy
from hyper_parallel.errors import ConfigError
from hyper_parallel.integration.llamafactory.arguments import HyperParallelArguments
from hyper_parallel.integration.llamafactory.prepare import apply_arguments
from hyper_parallel.integration.transformers import Seq2SeqTrainer
from hyper_parallel.platform import get_platform

_NEED_WHOLE_TENSORS = ("use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_muon")
_HELPERS = "llamafactory.train.trainer_utils"


class HyperParallelTrainer(Seq2SeqTrainer):
    def __init__(
        self,
        hp_args: HyperParallelArguments,
        finetuning_args: Any = None,
        processor: Any = None,
        ref_model: nn.Module | None = None,
        gen_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.hp_args, self.finetuning_args, self.ref_model = hp_args, finetuning_args, ref_model
        self._shuffles = not self._option("disable_shuffling")
        if asked := list(filter(self._option, _NEED_WHOLE_TENSORS)):
            raise ConfigError(f"{asked[0]} needs whole tensors, and use_hyper_parallel shards them. Turn one off.")
        if getattr(kwargs.get("args"), "fp8", False):
            raise ConfigError("fp8 is not supported with use_hyper_parallel. Use bf16.")
        if "tokenizer" in kwargs:
            kwargs["processing_class"] = kwargs.pop("tokenizer")
        super().__init__(strategy=hp_args.strategy(get_platform().get_world_size()), **kwargs)
        if processor is not None:  # such models may take the number of labels and not use it
            self.model_accepts_loss_kwargs = False
        if gen_kwargs is not None:
            self._generate_with(gen_kwargs)
        if ref_model is not None:
            self._make_parallel(ref_model.requires_grad_(False))
            ref_model.eval()  # only now, when a change of mode no longer fetches kernels

    def _option(self, name: str) -> Any:
        return getattr(self.finetuning_args, name, None)

    def _prepare(self, model: nn.Module, strategy: Strategy) -> None:
        apply_arguments(model, self.accelerator, self.hp_args, strategy, self.memory, self.args.torch_compile)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self._option("loraplus_lr_ratio") is not None and getattr(self, "optimizer", None) is None:
            self.optimizer = import_module(_HELPERS).create_custom_optimizer(
                self.model, self.args, self.finetuning_args
            )
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.args.lr_scheduler_type == "warmup_stable_decay":  # LlamaFactory has defaults for its phases
            import_module(_HELPERS).create_custom_scheduler(self.args, num_training_steps, optimizer)
        return super().create_scheduler(num_training_steps, optimizer)

    @property
    def _has_own_loss(self) -> bool:
        return bool(self._option("use_asft_loss")) or type(self).compute_loss is not HyperParallelTrainer.compute_loss

    def _called_models(self) -> list[nn.Module]:
        return [self.model] if self.ref_model is None else [self.model, self.ref_model]

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not self._option("use_asft_loss"):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if self.ref_model is None:
            raise ConfigError("use_asft_loss compares with a reference model. Pass ref_model.")
        with torch.no_grad():
            reference = self.ref_model(input_ids=inputs["input_ids"], attention_mask=inputs.get("attention_mask"))
        outputs = model(**inputs)
        loss = self.compute_loss_func(outputs, inputs["labels"], reference.logits)
        return (loss, outputs) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """When generating, the labels are the answers, and are not the model's to see."""
        if not self.args.predict_with_generate:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        prompts = {key: value for key, value in inputs.items() if key != "labels"}
        loss, tokens, _ = super().prediction_step(model, prompts, prediction_loss_only, *args, **kwargs)
        if tokens is not None:
            tokens[:, : inputs["input_ids"].size(-1)] = self.processing_class.pad_token_id
        return loss, None if tokens is None else tokens.contiguous(), self._on_device(inputs.get("labels"))

    def save_predictions(self, dataset: Any, predict_results: Any, skip_special_tokens: bool = True) -> None:
        """Write `generated_predictions.jsonl`: each example's prompt, prediction and label as text."""
        if not self.is_world_process_zero():
            return
        tokenizer = self.processing_class

        def text(tokens: np.ndarray, drops_prompt: bool = False) -> str:
            tokens = np.where(tokens == IGNORE, tokenizer.pad_token_id, tokens)
            leading_pads = np.argmax(tokens != tokenizer.pad_token_id) if drops_prompt else 0
            return tokenizer.decode(np.roll(tokens, -leading_pads), skip_special_tokens=skip_special_tokens)

        examples = zip(dataset, predict_results.predictions, predict_results.label_ids, strict=False)
        with Path(self.args.output_dir, "generated_predictions.jsonl").open("w", encoding="utf-8") as file:
            for example, predicted, label in examples:
                prompt = tokenizer.decode(example["input_ids"], skip_special_tokens=False)
                record = {"prompt": prompt, "predict": text(predicted, drops_prompt=True), "label": text(label)}
                file.write(json.dumps(record, ensure_ascii=False) + "\n")
