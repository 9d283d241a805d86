"""The model card: what an export started from, and how it was trained."""

import textwrap
from pathlib import Path
from typing import Any

import yaml

from hyper_parallel.config import RunConfig
from hyper_parallel.config.on_resume import fixed_keys

CARD_NAME = "README.md"
TAG = "hyper-parallel"

_LIBRARY = "library_name: {}\n"


def model_card(config: RunConfig, objective: str) -> str:
    """It names no folder, and nothing of the layout, which changes no result."""
    model = config.model
    header: dict[str, Any] = {"tags": [TAG]}
    if model.init == "pretrained" and not Path(model.path).exists():
        header["base_model"] = model.path
    settings = {
        "model.path": _public_name(model.path),
        "model.adapter": model.adapter and _public_name(model.adapter),
        "data.train": [_public_name(each.path) for each in config.data.train],
        "objective.name": objective,
        "objective.reference": config.objective.reference != "auto" and _public_name(config.objective.reference),
        "objective.teacher": config.objective.teacher and _public_name(config.objective.teacher),
        "train.precision": config.train.precision,
    }
    always = ("data.seq_len", "train.global_batch", "optimizer.name", "optimizer.lr")
    fixed = (each for _, section in config for each in fixed_keys(section) if each.key not in settings)
    settings = {key: value for key, value in settings.items() if value}
    settings |= {each.key: each.value for each in fixed if each.value != each.default or each.key in always}
    # An indented block stays text, whatever the values hold.
    block = textwrap.indent(yaml.safe_dump(settings, sort_keys=False, default_flow_style=None), " " * 4)
    return (
        f"---\n{_LIBRARY.format('transformers')}{yaml.safe_dump(header)}---\n\n# Model card\n\n"
        f"Trained with {TAG}. Settings that are not named here had their defaults.\n\n{block}"
    )


def card_of_export(card: bytes, is_adapter: bool, step: int | None, note: str | None) -> bytes:
    """`card` may be that of an adapter which is now merged."""
    wanted, other = ("peft", "transformers") if is_adapter else ("transformers", "peft")
    text = card.decode().replace(_LIBRARY.format(other), _LIBRARY.format(wanted), 1)
    lines = [f"These are the weights after step {step:,}." if step is not None else None, note]
    return (text + "".join(f"\n{line}\n" for line in lines if line)).encode()


def _public_name(path: str) -> str:
    is_local = Path(path).is_absolute() or Path(path).exists() or path.startswith(".")
    return Path(path).name if is_local else path
