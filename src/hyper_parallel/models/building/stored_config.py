"""A model's `config.json` as it is, and what is refused by that file alone."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import CONFIG_NAME

from hyper_parallel.config import ModelConfig
from hyper_parallel.errors import ModelError
from hyper_parallel.models.building.config_checks import check_limits
from hyper_parallel.models.building.hub import (
    fetch_code,
    model_files,
    model_folder,
    pinned,
    read_json_object,
    refuse_if_only_uncached,
    snapshot_of,
)

_FORMAT_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "bitsandbytes": "bitsandbytes' 8-bit format"}
_FORMATS_BY_FILE = {
    "hf_quant_config.json": "NVIDIA ModelOpt",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
}
_OTHER_WAY = "Use its bf16 release, with model.quantize=nf4 to save memory, or one in fp8, mxfp4 or bitsandbytes' nf4."


def fetch_model_config(settings: ModelConfig) -> None:
    """Refuses a `model.path` that has none, or whose weights cannot be read, before they are downloaded."""
    setting = settings.setting("path")
    if settings.path.lower().endswith(".gguf"):
        raise ModelError(f"{setting} is in GGUF, which cannot be trained. {_OTHER_WAY}")
    folder, files = model_folder(settings.path, CONFIG_NAME), model_files(settings.path)
    if not folder.exists() and not snapshot_of(settings.path):
        raise ModelError(f"{setting} is not a folder, nor the name of a model on the Hub.")
    listed = snapshot.files if (snapshot := snapshot_of(settings.path)) else files
    if ".gguf" in (suffixes := {Path(name).suffix for name in listed}) and not suffixes & {".safetensors", ".bin"}:
        raise ModelError(f"{setting} is in GGUF, which cannot be trained. {_OTHER_WAY}")
    if not (folder / CONFIG_NAME).is_file():
        refuse_if_only_uncached(settings.path, CONFIG_NAME)
        raise ModelError(f"{setting} holds no config.json. Give the folder of a Hugging Face model.")
    if name := _unreadable_format(read_json_object(folder / CONFIG_NAME), files):
        raise ModelError(f"{setting} is quantised with {name}, which cannot be trained. {_OTHER_WAY}")
    if settings.trust_remote_code:
        fetch_code(settings.path, CONFIG_NAME)


def _unreadable_format(fields: Mapping[str, Any], files: list[str]) -> str | None:
    if isinstance(fields.get("quantization"), dict) and "bits" in fields["quantization"]:
        return "MLX"
    own = fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config")
    if not own:
        return next((name for file, name in _FORMATS_BY_FILE.items() if file in files), None)
    unnamed = "bitsandbytes" if isinstance(own, dict) and own.get("load_in_8bit") else "an unnamed method"
    method = str(own.get("quant_method") or unnamed) if isinstance(own, dict) else str(own)
    if method in ("fp8", "mxfp4") or (method == "bitsandbytes" and own.get("load_in_4bit")):
        return None
    return _FORMAT_NAMES.get(method.lower(), method)


def read_model_config(model_path: str, trust_remote_code: bool) -> PreTrainedConfig:
    """The model's `config.json` as it is."""
    with readable_config(model_path, trust_remote_code) as (where, options):
        try:
            config = AutoConfig.from_pretrained(where, trust_remote_code=trust_remote_code, **options)
        except Exception as error:  # transformers raises many kinds, none of them ours to fix
            raise ModelError(_why_not_loaded(model_path, where, error)) from None
    config.name_or_path = model_path
    return config


@contextmanager
def readable_config(model_path: str, trust_remote_code: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Arguments for `from_pretrained`, which reads only plain UTF-8: not what Notepad or PowerShell may write."""
    path = model_folder(model_path, CONFIG_NAME) / CONFIG_NAME
    fields = read_json_object(path)
    check_limits(fields, str(path))
    if (trust_remote_code and "auto_map" in fields) or "configuration_files" in fields:  # it names files beside it
        yield model_path, pinned(model_path)
        return
    with tempfile.TemporaryDirectory(prefix="hyper-parallel-") as scratch:
        Path(scratch, CONFIG_NAME).write_text(json.dumps(fields))
        yield scratch, {}


def _why_not_loaded(model_path: str, read_from: str, error: Exception) -> str:
    setting = f"model.path={model_path}"
    if "trust_remote_code" in str(error):
        return f"{setting} comes with Python code of its own. If you trust it, set model.trust_remote_code=true."
    is_encoding = isinstance(error.__context__, json.JSONDecodeError | UnicodeError)  # since we could read it
    reason = " ".join(str(error).strip().partition("\n\n")[0].split()).replace(read_from, model_path)
    return f"{setting} has a config.json that transformers cannot read: " + (
        "save it as UTF-8 without a byte-order mark (BOM)." if is_encoding else reason
    )
