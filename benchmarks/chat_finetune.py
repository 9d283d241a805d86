"""One epoch of a chat fine-tune on CPU ranks, from the command to the saved model, beside the stock Trainer with DDP.

Both train the pretrained model in fp32 on the same tokens and labels, with clipping and fused AdamW. The Trainer is
handed them tokenised, and pads each batch to its longest chat. Ours packs rows of about as many tokens as a batch has.
With --qlora both train adapters of rank 16 on all linear layers, over weights in nf4.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from benchmarks.beside_trl import measured
from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.core.hub_kernels import import_bitsandbytes_without_its_kernel
from hyper_parallel.data import load_tokenizer, prepare_data

LR = 2e-5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a JSON or JSON Lines file of chats, in any form that `train` reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=64, help="the file's first ones are used")
    parser.add_argument("--batch", type=int, default=4, help="the Trainer's chats on each rank in a step")
    parser.add_argument("--qlora", action="store_true")
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        return train_with_trainer(arguments, Path(os.environ["SCRATCH"]))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(SCRATCH=scratch, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
        compare(arguments, Path(scratch))
    return None


def compare(arguments: argparse.Namespace, scratch: Path) -> None:
    chats = load_dataset("json", data_files=arguments.data, split=f"train[:{arguments.chats}]", cache_dir=str(scratch))
    chats.to_json(scratch / "chats.jsonl")
    examples = tokenised(arguments.model, scratch)
    (scratch / "examples.json").write_text(json.dumps(examples))
    lengths = [len(example["input_ids"]) for example in examples]
    labelled = sum(label != -100 for example in examples for label in example["labels"])
    seq_len = max(*lengths, arguments.batch * sum(lengths) // len(lengths))

    settings = f"model.path={arguments.model} data.seq_len={seq_len} optimizer.lr={LR} optimizer.schedule=linear"
    settings += " model.lora.r=16 model.quantize=nf4" * arguments.qlora
    places = [f"data.train={scratch}/chats.jsonl", f"data.cache_dir={scratch}/cache", f"output.dir={scratch}/ours"]
    ours_s, ours_gib, _ = measured("hyper_parallel", "train", *settings.split(), *places, f"--nproc={arguments.ranks}")
    steps = [json.loads(line) for line in (scratch / "ours/metrics.jsonl").read_text().splitlines()]
    assert sum(step["labelled_tokens"] for step in steps) == labelled
    launch = [f"--nproc-per-node={arguments.ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    theirs_s, theirs_gib, _ = measured(
        "torch.distributed.run", *launch, "--local-addr=127.0.0.1", "-m", __spec__.name, *sys.argv[1:]
    )
    theirs = json.loads((scratch / "trainer.json").read_text())

    print(f"\n{len(examples)} chats, with {sum(lengths):,} tokens, of which {labelled:,} are labelled.\n")
    print(
        "| engine | steps | training, s | labelled tokens/s | whole command, s | labelled tokens/s | GiB | mean loss |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    mean_loss = sum(step["loss"] for step in steps) / len(steps)
    for name, count, training_s, whole_s, gib, loss in (
        ("ours", len(steps), sum(step["step_s"] for step in steps), ours_s, ours_gib, mean_loss),
        ("Trainer, DDP", theirs["steps"], theirs["train_runtime"], theirs_s, theirs_gib, theirs["train_loss"]),
    ):
        rates = " | ".join(f"{seconds:.0f} | {labelled / seconds:.0f}" for seconds in (training_s, whole_s))
        print(f"| {name} | {count} | {rates} | {gib:.2f} | {loss:.3f} |")


def tokenised(model: str, scratch: Path) -> list[dict[str, list[int]]]:
    data = DataConfig(train=str(scratch / "chats.jsonl"), packing=False, cache_dir=str(scratch / "unpacked"))
    tokenizer = load_tokenizer(ModelConfig(path=model), data)
    (rows,) = prepare_data(data, tokenizer, vocab_size=len(tokenizer), seed=0).training.values()
    return [
        {"input_ids": row.input_ids.tolist(), "labels": [-100, *row.shift_labels[:-1].tolist()]}
        for row in map(rows.__getitem__, range(len(rows)))
    ]


def stock_model(arguments: argparse.Namespace) -> torch.nn.Module:
    if not arguments.qlora:
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    import_bitsandbytes_without_its_kernel()
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, quantization_config=nf4, device_map="cpu"
    )
    return get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))


def train_with_trainer(arguments: argparse.Namespace, scratch: Path) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // arguments.ranks))
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    settings = TrainingArguments(
        output_dir=str(scratch / "trainer"),
        per_device_train_batch_size=arguments.batch,
        num_train_epochs=1,
        learning_rate=LR,
        optim="adamw_torch_fused",
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(
        stock_model(arguments),
        settings,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=json.loads((scratch / "examples.json").read_text()),
    )
    result = trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        (scratch / "trainer.json").write_text(json.dumps(result.metrics | {"steps": result.global_step}))


if __name__ == "__main__":
    main()
