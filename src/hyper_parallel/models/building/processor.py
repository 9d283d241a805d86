"""A model's processor, around a given tokenizer. Without torchvision it has the PIL back end, and takes no video."""

import inspect
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyper_parallel.config import ModelConfig
from hyper_parallel.errors import ModelError
from hyper_parallel.models.building.hub import fetch_code, model_files, model_folder, read_json_object

_TEMPLATE = "chat_template.json"
_SETTINGS_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
PROCESSOR_FILES = (*_SETTINGS_FILES, "audio_tokenizer_config.json", _TEMPLATE)
_DESCRIPTIONS = (*_SETTINGS_FILES, "tokenizer_config.json", "config.json")
"""Those that may name its class, in the order that `AutoProcessor` reads them."""


@dataclass(frozen=True)
class NoVideoProcessor:
    """In place of one that cannot load, so that the processor still takes images."""

    why: str

    def __getattr__(self, name: str) -> None:
        """Processors read its settings as they start."""
        if name.startswith("_"):
            raise AttributeError(name)


def processor_source(settings: ModelConfig) -> str | None:
    """The adapter, if it has a processor of its own, or else the model. `None` if neither has one."""
    names = filter(None, (settings.adapter, settings.path))
    return next((name for name in names if not set(model_files(name)).isdisjoint(_SETTINGS_FILES)), None)


def fetch_processor(name: str, trust_remote_code: bool) -> Path:
    for description in _SETTINGS_FILES if trust_remote_code else ():
        fetch_code(name, description)
    return model_folder(name, *PROCESSOR_FILES, *_DESCRIPTIONS, "chat_template.jinja", "additional_chat_templates/*")


def stored_processor(name: str, trust_remote_code: bool, tokenizer: Any) -> Any:
    """Some processors add tokens to the `tokenizer`."""
    from transformers import AutoProcessor  # these take seconds to import
    from transformers.utils import is_torchvision_available

    from hyper_parallel.models.transformers_private import processor_class

    folder = fetch_processor(name, trust_remote_code)
    descriptions = _descriptions(folder)
    named = _class_name(descriptions)
    has_own_code = any("AutoProcessor" in each.get("auto_map", ()) for each in descriptions)
    try:
        if has_own_code and trust_remote_code:
            processor = AutoProcessor.from_pretrained(folder, local_files_only=True, trust_remote_code=True)
            processor.tokenizer = tokenizer
            return processor
        kind = processor_class(named) if named else None
        processor = _assembled(kind, folder, trust_remote_code, tokenizer) if hasattr(kind, "get_attributes") else None
    except Exception as error:  # each processor raises what it likes
        hint = "" if is_torchvision_available() else " Some need torchvision, which is not installed."
        raise ModelError(f"Cannot load the processor of {name}: {' '.join(str(error).split()):.600}{hint}") from error
    if processor is None and has_own_code:
        raise ModelError(
            f"The processor of {name} is Python code of its own. If you trust it, set model.trust_remote_code=true."
        )
    if processor is None:
        raise ModelError(
            f"transformers has no processor {named or 'for the model'} in {name}, so it takes no images. "
            "Upgrade transformers, or set `processor_class` in its processor_config.json."
        )
    return processor


def copy_processor(name: str, into: Path, keeps_template: bool, is_of_adapter: bool) -> None:
    """Unless it `keeps_template`, `AutoProcessor` then takes the one that the tokenizer saves."""
    folder = model_folder(name, *PROCESSOR_FILES)
    for file in (file for file in PROCESSOR_FILES if (folder / file).is_file()):
        if file == _TEMPLATE and not keeps_template:
            continue
        fields = read_json_object(folder / file)
        if not keeps_template:
            fields.pop("chat_template", None)
        if is_of_adapter and file in _SETTINGS_FILES and (kind := _class_name(_descriptions(folder))):
            fields["processor_class"] = kind  # beside an adapter there is no config.json to tell it by
        (into / file).write_text(json.dumps(fields, indent=2) + "\n")
        for code in folder.glob("*.py") if '"auto_map"' in json.dumps(fields) else ():
            shutil.copyfile(code, into / code.name)


def _descriptions(folder: Path) -> list[dict[str, Any]]:
    return [read_json_object(folder / file) for file in _DESCRIPTIONS if (folder / file).is_file()]


def _class_name(descriptions: list[dict[str, Any]]) -> str | None:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    named = (
        each.get("processor_class") or PROCESSOR_MAPPING_NAMES.get(each.get("model_type")) for each in descriptions
    )
    return next(filter(None, named), None)


def _assembled(kind: Any, folder: Path, trust_remote_code: bool, tokenizer: Any) -> Any:
    """`from_pretrained` would read the tokenizer again, and fail for want of torchvision, which only videos need."""
    from transformers import AutoFeatureExtractor
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    fields, _ = kind.get_processor_dict(folder, local_files_only=True)
    options = {"local_files_only": True, "trust_remote_code": trust_remote_code}
    for part in kind.get_attributes():
        if "tokenizer" in part:
            fields[part] = tokenizer
        elif "image" in part:
            fields[part] = AutoImageProcessor.from_pretrained(folder, **options)
        elif "video" in part:
            fields[part] = video_processor(folder, **options)
        else:
            fields[part] = AutoFeatureExtractor.from_pretrained(folder, **options)
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    accepted = {*inspect.signature(kind.__init__).parameters, *kind.get_attributes()}
    return lenient(**{key: value for key, value in fields.items() if key in accepted})


def video_processor(folder: Path, **options: Any) -> Any:
    import transformers

    if not transformers.utils.is_torchvision_available():
        return NoVideoProcessor("it needs torchvision, which is not installed")
    try:
        return transformers.AutoVideoProcessor.from_pretrained(folder, **options)
    except Exception as error:  # each processor raises what it likes
        return NoVideoProcessor(f"its video part cannot be loaded ({error})")
