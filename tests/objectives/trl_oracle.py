"""The loss, metrics and gradients of TRL's own trainers, in one process, on one batch of tiny chats."""

import functools
import tempfile
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hyper_parallel.distributed.step.mismatched import mismatched
from tests.support.data import byte_tokenizer, chat
from tests.support.models import perturbed, tiny_config

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role[0] }}:{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
_TEXTS = [
    (["Two and two?"], "Four.", "It is five, I think."),
    (["Hi"], "Hello to you too!", "No"),
    (["A colour?", "Red", "Another?"], "Blue, or green.", "Blue!"),
    (["Name a planet that has rings."], "Saturn", "Mars has"),
    (["Yes?"], "Y", "Perhaps not"),
]


class Case(NamedTuple):
    name: str
    keys: tuple = ()
    lora: bool = False
    family: str = "llama"

    def __str__(self):
        return " ".join([self.name, *(f"{key}={value}" for key, value in self.keys), *["lora"] * self.lora])


def case(name, **keys):
    return Case(name, tuple(keys.items()))


def tokenizer_for(name):
    """Only if an answer ends with EOS do all have the same labels: these trainers of TRL's add one, or a line's end."""
    made = byte_tokenizer()
    made.chat_template = TEMPLATE.replace("<end>\n", "</s>") if name in ("simpo", "orpo", "distill") else TEMPLATE
    return made


def records_for(name):
    def answer(text):
        return [{"role": "assistant", "content": text}]

    if name == "distill":
        return [{"messages": chat(*prompt, chosen)} for prompt, chosen, _ in _TEXTS if len(prompt) == 1]
    if name == "kto":
        return [
            {"prompt": chat(*prompt), "completion": answer(chosen), "label": number % 2 == 0}
            for number, (prompt, chosen, _) in enumerate(_TEXTS)
        ]
    return [{"prompt": chat(*each[0]), "chosen": answer(each[1]), "rejected": answer(each[2])} for each in _TEXTS]


def start_of(case, family=None, **fields):
    """The model before training."""
    fields = {"num_hidden_layers": 4, "vocab_size": 260, "pad_token_id": 1, "eos_token_id": 1} | fields
    if case.family == "mixtral" and not family:
        fields |= {"num_local_experts": 4, "output_router_logits": False, "router_aux_loss_coef": 0.0}
    auto = AutoModelForSequenceClassification if case.name == "reward" else AutoModelForCausalLM
    return perturbed(lambda: auto.from_config(tiny_config(family or case.family, num_labels=1, **fields)))


def frozen_of(case):
    """By their names among the arguments of `forward_backward`."""
    if case.name == "distill":
        return {"teacher": start_of(case, "qwen3", hidden_size=32, num_hidden_layers=6).requires_grad_(False).eval()}
    has_reference = case.name in ("dpo", "ipo", "kto") and not case.lora
    return {"reference": start_of(case).requires_grad_(False).eval()} if has_reference else {}


def adapters_of(case):
    task = "SEQ_CLS" if case.name == "reward" else "CAUSAL_LM"
    return LoraConfig(r=2, target_modules=["q_proj", "v_proj", "o_proj"], task_type=task)


def policy_of(case):
    model = start_of(case)
    return trained(get_peft_model(model, adapters_of(case)) if case.lora else model)


@torch.no_grad()
def trained(model):
    """Away from its reference, where every margin is 0 and most formulas agree."""
    draws = torch.Generator().manual_seed(1)
    for name, param in model.named_parameters():
        if param.requires_grad:
            noise = torch.randn(param.shape, generator=draws)
            param.copy_(0.1 * noise if "lora" in name else param + 0.03 * noise)
    return model.train()


@functools.cache
def trl_step(case):
    """The loss, the metrics, and the gradients by name."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        trainer = _trainer(case, folder)
    model = trained(trainer.model)
    examples = list(trainer.train_dataset)
    if "KL_completion_ids" in examples[0]:  # TRL pairs a prompt with another answer by its shuffle, and we by content
        parts = [(each["prompt_ids"], each["completion_ids"]) for each in examples]
        documents = [(prompt + answer, [-100] * len(prompt) + answer) for prompt, answer in parts]
        for example, (ids, _) in zip(examples, mismatched(documents), strict=True):
            example["KL_completion_ids"] = ids[len(example["prompt_ids"]) :]
    batch = trainer.data_collator(examples)
    if case.name == "distill":
        loss, metrics = _distillation_loss(trainer, batch, **dict(case.keys)), {}
    elif case.name in ("simpo", "orpo"):
        loss, metrics = trainer.get_batch_loss_metrics(model, batch)
    else:
        loss = trainer.compute_loss(model, batch)
        metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    loss.backward()
    return loss.detach(), metrics, {name: param.grad for name, param in model.named_parameters()}


def _trainer(case, folder):
    import trl
    from trl.experimental import cpo, gkd, orpo

    keys, frozen = {key: list(each) if isinstance(each, tuple) else each for key, each in case.keys}, frozen_of(case)
    trainer, config, own = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig, keys),
        "ipo": (trl.DPOTrainer, trl.DPOConfig, keys | {"loss_type": "ipo"}),
        "simpo": (cpo.CPOTrainer, cpo.CPOConfig, keys | {"loss_type": "simpo"}),
        "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, keys),
        "kto": (trl.KTOTrainer, trl.KTOConfig, keys),
        "reward": (trl.RewardTrainer, trl.RewardConfig, keys),
        "distill": (gkd.GKDTrainer, gkd.GKDConfig, {"lmbda": 0.0, "beta": keys.get("beta", 0.1)}),
    }[case.name]
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    names = {"reference": "ref_model", "teacher": "teacher_model"}
    with mock.patch.object(trainer, "_send_telemetry"):
        return trainer(
            model=start_of(case),
            args=config(folder, remove_unused_columns=False, **plain, **own),
            train_dataset=Dataset.from_list(records_for(case.name)),
            processing_class=tokenizer_for(case.name),
            peft_config=adapters_of(case) if case.lora else None,
            **{names[key]: model for key, model in frozen.items()},
        )


def _distillation_loss(trainer, batch, beta=0.1, temperature=1.0, cross_entropy_weight=0.0):
    """GKD's loss has a temperature, which its trainer never passes on, and no cross-entropy."""
    at_temperature = functools.partial(trainer.generalized_jsd_loss, temperature=temperature)
    with mock.patch.object(trainer, "generalized_jsd_loss", at_temperature):
        divergence, output = trainer.compute_loss(trainer.model, batch, return_outputs=True)
    cross_entropy = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:])
    return (1 - cross_entropy_weight) * divergence + cross_entropy_weight * cross_entropy
