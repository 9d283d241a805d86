"""One epoch on chats with images of mixed sizes, on CPU ranks, beside TRL's SFTTrainer with DDP.

The model is a Qwen3-VL with random weights: SmolLM2-135M's shapes and tokenizer, and a tower a quarter of its size, as
in Qwen3-VL-2B. Both sides freeze the tower, train on the answers in fp32 with clipping and fused AdamW, and take about
as many steps. TRL runs once for each of `--trl`.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path

from beside_trl import LR, Result, measured, print_table

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDES = range(224, 769, 32)
WORDS = ["the", "left", "small", "red", "house", "tree", "behind", "stands", "a", "road", "light", "and", "near"]
TOKENS = {f"{name}_token": f"<|{name}|>" for name in ("image", "video", "vision_start", "vision_end")}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<|vision_start|><|image|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
TRL_WAYS = {
    "defaults": ("8 in a forward, checkpointing: its defaults", 8, True),
    "single": ("1 in a forward", 1, False),
}
STEP = 8  # records on each rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, default=48)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--trl", nargs="*", choices=TRL_WAYS, default=list(TRL_WAYS))
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="overrides for our side")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        return train_with_trl(arguments.ranks, Path(os.environ["SCRATCH"]), *TRL_WAYS[os.environ["WAY"]][1:])
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ.update(SCRATCH=folder, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_CACHE=f"{scratch}/datasets")
        save_model(scratch / "model")
        write_records(arguments.records, scratch)
        theirs = {f"TRL, {TRL_WAYS[way][0]}": run_trl(arguments.ranks, scratch, way) for way in arguments.trl}
        print_table(arguments.records, {"ours": run_ours(arguments, scratch)} | theirs)
    return None


def save_model(folder: Path) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL, extra_special_tokens=TOKENS)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    text = transformers.AutoConfig.from_pretrained(TEXT_MODEL)
    shapes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    rope = {"rope_type": "default", "rope_theta": 1e5, "mrope_interleaved": True, "mrope_section": [12, 10, 10]}
    config = transformers.Qwen3VLConfig(
        text_config={name: getattr(text, name) for name in (*shapes, "head_dim")}
        | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={"depth": 12, "hidden_size": 384, "intermediate_size": 1536, "num_heads": 6}
        | {"out_hidden_size": text.hidden_size, "deepstack_visual_indexes": [2, 5, 8]},
        tie_word_embeddings=True,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in TOKENS.items()},
    )
    torch.manual_seed(0)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16, "merge_size": 2}
    (folder / "processor_config.json").write_text(
        json.dumps({"processor_class": "Qwen3VLProcessor", "image_processor": pixels})
    )


def write_records(count: int, scratch: Path) -> None:
    from PIL import Image

    draws, lines = random.Random(0), []
    for number in range(count):
        path = scratch / f"{number}.jpg"
        Image.frombytes("RGB", (32, 32), draws.randbytes(3072)).resize(draws.choices(SIDES, k=2)).save(path)
        question, answer = (" ".join(draws.choices(WORDS, k=draws.randint(*of))) for of in ((5, 25), (5, 120)))
        prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        completion = [{"role": "assistant", "content": [{"type": "text", "text": answer}]}]
        lines.append(json.dumps({"prompt": prompt, "completion": completion, "images": [str(path)]}) + "\n")
    (scratch / "records.jsonl").write_text("".join(lines))


def run_ours(arguments: argparse.Namespace, scratch: Path) -> Result:
    settings = {
        "model.path": scratch / "model",
        "data.train": scratch / "records.jsonl",
        "data.seq_len": 1408,  # about four records
        "data.cache_dir": scratch / "cache",
        "train.global_batch": STEP // 4 * arguments.ranks,
        "optimizer.lr": LR,
        "optimizer.schedule": "linear",
        "output.dir": scratch / "ours",
    }
    overrides = [*(f"{key}={value}" for key, value in settings.items()), *arguments.set]
    whole_s, peak_gib, _ = measured("hyper_parallel", "train", *overrides, f"--nproc={arguments.ranks}")
    steps = [json.loads(line) for line in (scratch / "ours/metrics.jsonl").read_text().splitlines()]
    training_s = sum(step["step_s"] for step in steps)
    return Result(len(steps), training_s, whole_s, peak_gib, sum(step["loss"] for step in steps) / len(steps))


def run_trl(ranks: int, scratch: Path, way: str) -> Result:
    os.environ["WAY"] = way
    launch = [f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    whole_s, peak_gib, _ = measured("torch.distributed.run", *launch, "--local-addr=127.0.0.1", __file__, *sys.argv[1:])
    found = json.loads((scratch / "trl.json").read_text())
    return Result(found["steps"], found["train_runtime"], whole_s, peak_gib, found["train_loss"])


def train_with_trl(ranks: int, scratch: Path, batch: int, checkpoints: bool) -> None:
    import torch
    import transformers
    from datasets import Dataset, Image, List
    from trl import SFTConfig, SFTTrainer

    from hyper_parallel.models.building.processor import stored_processor  # the stock one, even without torchvision

    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    folder = str(scratch / "model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    model.model.visual.requires_grad_(False)
    settings = SFTConfig(
        output_dir=str(scratch / "trl"),
        max_length=None,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=STEP // batch,
        num_train_epochs=1,
        learning_rate=LR,
        optim="adamw_torch_fused",
        gradient_checkpointing=checkpoints,
        bf16=False,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to=[],
    )
    trainer = SFTTrainer(
        model,
        args=settings,
        train_dataset=Dataset.from_json(str(scratch / "records.jsonl")).cast_column("images", List(Image())),
        processing_class=stored_processor(folder, False, transformers.AutoTokenizer.from_pretrained(folder)),
    )
    result = trainer.train()
    if trainer.is_world_process_zero():
        model.save_pretrained(scratch / "trl")
        (scratch / "trl.json").write_text(json.dumps(result.metrics | {"steps": result.global_step}))


if __name__ == "__main__":
    main()
