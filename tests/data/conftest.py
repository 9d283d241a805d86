import itertools
import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from hyper_parallel.config import DataConfig
from hyper_parallel.data import prepare_data


@pytest.fixture
def tokenizer():
    """One token a byte. It adds BOS, and pads with EOS."""
    vocabulary = ["<s>", "</s>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(vocabulary[:3])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")


@pytest.fixture
def prepare(tmp_path, tokenizer):
    """Prepares a source, or a list of records. Packing is off unless it is asked for."""
    numbers = itertools.count()

    def prepare(records=None, *, tokenizer=tokenizer, vocab_size=50_000, seed=0, **settings):
        if records is not None:
            settings["train"] = tmp_path / f"records-{next(numbers)}.jsonl"
            settings["train"].write_text("".join(json.dumps(record) + "\n" for record in records))
        data = DataConfig(**{"packing": False, "cache_dir": tmp_path / ".cache", **settings})
        return prepare_data(data, tokenizer, vocab_size=vocab_size, seed=seed)

    return prepare


@pytest.fixture
def texts(tokenizer):
    """The text of each row."""
    return lambda rows: [tokenizer.decode(row.input_ids.tolist()) for row in rows]
