"""One epoch of DPO or distillation on CPU ranks, from the command to the saved model, beside TRL with DDP.

Both sides start from the same chats, and train in fp32 with clipping and fused AdamW, in about as many steps.
TRL runs without gradient checkpointing, once for each of its `--batches`. The ratios are to the fastest of those.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

LR, BETA = 5e-6, {"dpo": 0.1, "distill": 0.5}


class Result(NamedTuple):
    steps: int
    training_s: float
    """With the reference's passes, whenever they run."""
    whole_s: float
    peak_gib: float
    mean_loss: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("objective", choices=BETA)
    parser.add_argument("data", type=Path, help="pairs as in LlamaFactory's dpo_en_demo.json; distill uses the chosen")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its chat template is used")
    parser.add_argument("--records", type=int, default=16, help="the file's first ones that fit")
    parser.add_argument("--length", type=int, default=1024, help="the most tokens of a prompt with an answer")
    parser.add_argument("--step", type=int, default=4, help="records on each rank in a step")
    parser.add_argument("--batches", type=int, nargs="*", default=[1], help="TRL's records in a forward")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="overrides for our side")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        return train_with_trl(arguments, Path(os.environ["SCRATCH"]), int(os.environ["BATCH"]))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(SCRATCH=scratch, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_CACHE=f"{scratch}/datasets")
        write_records(arguments, Path(scratch, "records.jsonl"))
        theirs = {f"TRL, {each} in a forward": run_trl(arguments, Path(scratch), each) for each in arguments.batches}
        print_table(arguments.records, {"ours": run_ours(arguments, Path(scratch))} | theirs)
    return None


def write_records(arguments: argparse.Namespace, path: Path) -> None:
    """Only those that neither side would truncate."""
    from transformers import AutoTokenizer

    tokenizer, records = AutoTokenizer.from_pretrained(arguments.teacher), []
    roles = {"system": "system", "human": "user", "gpt": "assistant"}
    for pair in json.loads(arguments.data.read_text(encoding="utf-8")):
        prompt, chosen, rejected = (
            [{"role": roles[turn["from"]], "content": turn["value"]} for turn in turns]
            for turns in (pair["conversations"], [pair["chosen"]], [pair["rejected"]])
        )
        lengths = [len(tokenizer.apply_chat_template(prompt + each)["input_ids"]) for each in (chosen, rejected)]
        if max(lengths) <= arguments.length and chosen != rejected:
            is_dpo = arguments.objective == "dpo"
            records.append(
                {"prompt": prompt, "chosen": chosen, "rejected": rejected} if is_dpo else {"messages": prompt + chosen}
            )
    path.write_text("".join(json.dumps(record) + "\n" for record in records[: arguments.records]))


def run_ours(arguments: argparse.Namespace, scratch: Path) -> Result:
    settings = {
        "model.path": arguments.model,
        "objective.name": arguments.objective,
        "objective.beta": BETA[arguments.objective],
        "data.train": scratch / "records.jsonl",
        "data.chat_template": arguments.teacher,
        "data.seq_len": arguments.length,
        "data.cache_dir": scratch / "cache",
        "data.packing": False,
        "train.global_batch": arguments.step * arguments.ranks,
        "optimizer.lr": LR,
        "optimizer.schedule": "linear",
        "output.dir": scratch / "ours",
    }
    if arguments.objective == "distill":
        settings |= {"objective.teacher": arguments.teacher, "data.train_on": "last", "data.packing": True}
        settings["train.global_batch"] = -(-arguments.step // 2) * arguments.ranks  # a row holds about two chats
    overrides = [*(f"{key}={value}" for key, value in settings.items()), *arguments.set]
    whole_s, peak_gib, log = measured("hyper_parallel", "train", *overrides, f"--nproc={arguments.ranks}")
    scoring_s = [float(each) for each in re.findall(r"log-probabilities are cached, after ([0-9.]+) s", log)]
    assert len(scoring_s) == log.count(", from the cache")
    steps = [json.loads(line) for line in (scratch / "ours/metrics.jsonl").read_text().splitlines()]
    training_s = sum(scoring_s) + sum(step["step_s"] for step in steps)
    return Result(len(steps), training_s, whole_s, peak_gib, sum(step["loss"] for step in steps) / len(steps))


def run_trl(arguments: argparse.Namespace, scratch: Path, batch: int) -> Result:
    os.environ["BATCH"] = str(batch)
    launch = [f"--nproc-per-node={arguments.ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    whole_s, peak_gib, _ = measured("torch.distributed.run", *launch, "--local-addr=127.0.0.1", __file__, *sys.argv[1:])
    found = json.loads((scratch / "trl.json").read_text())
    return Result(found["steps"], found["train_runtime"], whole_s, peak_gib, found["train_loss"])


def measured(module: str, *arguments: str) -> tuple[float, float, str]:
    """The seconds, the peak of its processes' proportional set sizes as sampled each second, and what it printed."""
    start, peak, log = time.perf_counter(), 0, None
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen([sys.executable, "-m", module, *arguments], **output) as command:
        while log is None:
            with suppress(psutil.Error):
                family = [command, *command.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            with suppress(subprocess.TimeoutExpired):
                log, _ = command.communicate(timeout=1)
    print(log, file=sys.stderr)
    if command.returncode:
        raise SystemExit(f"{module} failed.")
    return time.perf_counter() - start, peak / 2**30, log


def print_table(records: int, results: dict[str, Result]) -> None:
    peer = min(list(results.values())[1:] or results.values(), key=lambda result: result.training_s)
    print("\n| engine | steps | records/s | speed | whole command, s | speed | memory, GiB | memory | mean loss |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name, each in results.items():
        print(
            f"| {name} | {each.steps} | {records / each.training_s:.3f} | {peer.training_s / each.training_s:.2f}x "
            f"| {each.whole_s:.0f} | {peer.whole_s / each.whole_s:.2f}x "
            f"| {each.peak_gib:.2f} | {each.peak_gib / peer.peak_gib:.2f}x | {each.mean_loss:.4f} |"
        )


def train_with_trl(arguments: argparse.Namespace, scratch: Path, batch: int) -> None:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // arguments.ranks))
    settings = {
        "output_dir": str(scratch / "trl"),
        "beta": BETA[arguments.objective],
        "max_length": arguments.length,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": arguments.step // batch,
        "num_train_epochs": 1,
        "learning_rate": LR,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "ddp_backend": "gloo",
        "ddp_find_unused_parameters": False,
        "save_strategy": "no",
        "report_to": [],
    }
    is_dpo = arguments.objective == "dpo"
    paths = arguments.model, arguments.model if is_dpo else arguments.teacher
    trainer = (DPOTrainer if is_dpo else GKDTrainer)(
        *(AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in paths),
        args=DPOConfig(**settings) if is_dpo else GKDConfig(**settings, lmbda=0.0),
        train_dataset=Dataset.from_json(str(scratch / "records.jsonl")),
        processing_class=AutoTokenizer.from_pretrained(arguments.teacher),
    )
    result = trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        (scratch / "trl.json").write_text(json.dumps(result.metrics | {"steps": result.global_step}))


if __name__ == "__main__":
    main()
