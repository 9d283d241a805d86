"""Generate, score, update: a model learns to shout.

python examples/policy_gradient.py
torchrun --nproc-per-node 2 examples/policy_gradient.py
"""

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from hyper_parallel import Objective, Strategy, clip_grad_norm_, forward_backward, parallelize, plan_of, save_pretrained

PROMPT = "The sign on the door said:"
SAMPLES, NEW_TOKENS = 16, 10


def reward(text):
    """The share of its words that are in capitals."""
    words = text.split()
    return sum(word.isupper() for word in words) / max(len(words), 1)


class PolicyGradient(Objective):
    """REINFORCE (Williams, 1992). As in GRPO (Shao et al., 2024), the samples of one prompt are compared."""

    document_fields = ("rewards",)

    def counts(self, batch):
        return {"tokens": batch.labelled.sum(), "samples": batch.document_count}

    def loss(self, outputs, batch, totals):
        rewards = batch.fields["rewards"]
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        loss = -(advantages * batch.sum_by_document(outputs.logprobs)).sum() / totals["tokens"]
        return loss, {"reward": rewards.sum() / totals["samples"]}


def train(path, folder, strategy, steps=12, lr=5e-5):
    tokenizer = AutoTokenizer.from_pretrained(path)
    model = parallelize(AutoModelForCausalLM.from_pretrained(path, dtype="float32"), strategy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    torch.manual_seed(plan_of(model).data_rank(dist.get_rank()))  # each data-parallel rank draws its own samples
    prompts = tokenizer([PROMPT] * SAMPLES, return_tensors="pt").to(model.device)
    start = prompts.input_ids.size(1)

    for step in range(1, steps + 1):
        # Generate, from the model's whole distribution, and to the full length.
        tokens = model.generate(**prompts, max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0, eos_token_id=None)

        # Score.
        texts = tokenizer.batch_decode(tokens[:, start:])
        rewards = [reward(text) for text in texts]

        # Update, on the new tokens alone.
        labels, metrics = tokens.clone(), {}
        labels[:, :start] = -100
        samples = {"input_ids": tokens, "labels": labels, "rewards": rewards}
        forward_backward(model, [samples], metrics, objective=PolicyGradient())
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step:2}  reward {metrics['reward']:.2f}  {texts[0]!r}", flush=True)

    save_pretrained(model, folder)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    # The weights are sharded over all ranks. The loop stays the same with Strategy(tp=3) or Strategy(pp=2).
    train("HuggingFaceTB/SmolLM2-135M", "runs/policy-gradient", Strategy())
    dist.destroy_process_group()
