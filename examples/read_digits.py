"""Draws coloured digits, and makes a tiny LLaVA that has never seen a picture. See read_digits.yaml.

python examples/read_digits.py draw runs/digits
python examples/read_digits.py score runs/digits runs/digits/untrained
"""

import json
import random
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from tokenizers import Tokenizer, models, pre_tokenizers

SIZE, PATCH = 32, 16
COLOURS = ("red", "lime", "blue", "yellow")
QUESTION = "what is this ?"
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<end> {% endfor %}"
    "{{ 'assistant ' if add_generation_prompt }}"
)


def draw(folder: Path, counts: dict[str, int]) -> None:
    """Each picture has its own size, place and shade of background."""
    draws = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, count in counts.items():
        lines = []
        for number in range(count):
            digit, colour, name = draws.randrange(10), draws.choice(COLOURS), f"pictures/{split}-{number}.png"
            picture = Image.new("RGB", (SIZE, SIZE), (draws.randint(0, 30),) * 3)
            middle, font = (
                [SIZE / 2 + draws.uniform(-1.5, 1.5) for _ in "xy"],
                ImageFont.load_default(draws.randint(26, 32)),
            )
            ImageDraw.Draw(picture).text(middle, str(digit), colour, font, anchor="mm", stroke_width=1)
            picture.save(folder / name)
            chat = [
                {"role": "user", "content": f"<image>{QUESTION}"},
                {"role": "assistant", "content": f"{colour} {digit}"},
            ]
            lines.append(json.dumps({"messages": chat, "images": [name]}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines))


def save_untrained(folder: Path) -> None:
    words = ["<unknown>", "<end>", "<image>", "user", "assistant", *QUESTION.split(), *COLOURS, *"0123456789"]
    by_word = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unknown>"))
    by_word.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_word,
        eos_token="<end>",
        pad_token="<unknown>",
        extra_special_tokens={"image_token": "<image>"},
    )
    pixels = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": SIZE}, crop_size=SIZE, image_mean=0.0, image_std=1.0
    )
    processor = transformers.LlavaProcessor(pixels, tokenizer, PATCH, "full", TEMPLATE, num_additional_image_tokens=1)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "initializer_range": 0.1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1, image_size=SIZE, patch_size=PATCH),
        text_config=transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=len(words), eos_token_id=1),
        image_token_index=words.index("<image>"),
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)


def accuracy(folder: Path, model_path: str) -> float:
    """The share of held-out pictures whose colour and digit the model both names, in stock transformers."""
    processor = transformers.AutoProcessor.from_pretrained(model_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_path)
    records = [json.loads(line) for line in (folder / "held-out.jsonl").read_text().splitlines()]
    pictures = [{"type": "image", "path": str(folder / each["images"][0])} for each in records]
    chats = [[{"role": "user", "content": [each, {"type": "text", "text": QUESTION}]}] for each in pictures]
    inputs = processor.apply_chat_template(
        chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    answers = processor.batch_decode(model.generate(**inputs, max_new_tokens=2)[:, inputs["input_ids"].size(1) :])
    return sum(answer == each["messages"][1]["content"] for answer, each in zip(answers, records, strict=True)) / len(
        records
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["draw", folder]:
            draw(Path(folder), {"train": 2000, "held-out": 200})
            save_untrained(Path(folder, "untrained"))
        case ["score", folder, model_path]:
            print(f"Held-out accuracy: {accuracy(Path(folder), model_path):.1%}")
        case _:
            sys.exit(__doc__)
