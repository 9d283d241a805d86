"""A tokenizer and records for tests of the data layer."""

import itertools

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from hyper_parallel.data import IGNORE


def byte_tokenizer():
    """One token a byte. It adds BOS, and pads with EOS."""
    vocabulary = ["<s>", "</s>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(vocabulary[:3])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")


def training_rows(prepared):
    return [row for rows in prepared.training.values() for row in rows]


def evaluation_rows(prepared):
    return [row for rows in prepared.evaluation.values() for row in rows]


def ids_of(rows):
    return [row.input_ids.tolist() for row in rows]


def chat(*contents):
    return [
        {"role": role, "content": content}
        for role, content in zip(itertools.cycle(["user", "assistant"]), contents, strict=False)
    ]


def marked(rows, tokenizer):
    """The only row's text, with the labelled tokens in square brackets."""
    (row,) = rows
    labels = [IGNORE, *row.shift_labels[:-1].tolist()]
    assert all(label in (IGNORE, token) for token, label in zip(row.input_ids, labels, strict=True))
    runs = itertools.groupby(zip(row.input_ids.tolist(), labels, strict=True), key=lambda pair: pair[1] != IGNORE)
    return "".join(
        ("[{}]" if is_labelled else "{}").format(tokenizer.decode([token for token, _ in run]))
        for is_labelled, run in runs
    )
