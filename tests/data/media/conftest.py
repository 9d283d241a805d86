import itertools
import json
import shutil

import pytest

from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.data import load_processor, load_tokenizer
from tests.support.image_steps import folder_of


@pytest.fixture
def processor_of(tmp_path):
    """Of a family, or of a model's folder."""

    def processor_of(model="qwen3_vl", **settings):
        model = ModelConfig(path=str(folder_of(model) if isinstance(model, str) else model))
        data = DataConfig(cache_dir=tmp_path / "cache", **settings)
        return load_processor(model, data, load_tokenizer(model, data))

    return processor_of


@pytest.fixture
def changed_model(tmp_path):
    """A copy of a family's folder, with other fields in its processor_config.json."""
    numbers = itertools.count()

    def changed_model(family, **fields):
        folder = shutil.copytree(folder_of(family), tmp_path / f"model-{next(numbers)}")
        settings = json.loads((folder / "processor_config.json").read_text()) | fields
        kept = {key: value for key, value in settings.items() if value is not None}
        (folder / "processor_config.json").write_text(json.dumps(kept))
        return folder

    return changed_model
