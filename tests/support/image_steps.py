"""Micro-batches with images, and the stock model's step on them. Only the stock processor makes their inputs."""

import tempfile
from functools import cache
from itertools import accumulate
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoConfig

from hyper_parallel.batch import IGNORE, Media, PlacedMedia
from hyper_parallel.data import Row
from tests.support.vision import picture, save_vlm, stock_inputs

_folders = []


class Record(NamedTuple):
    inputs: dict
    """Of the whole chat, for the stock model."""
    targets: torch.Tensor
    media: list


@cache
def folder_of(family, deepstack=()):
    """This process's own copy. `deepstack` are the blocks of the tower whose features the language model gets."""
    fields = (
        {"vision_config": {"depth": len(deepstack), "deepstack_visual_indexes": list(deepstack)}} if deepstack else {}
    )
    _folders.append(tempfile.TemporaryDirectory())
    with mock.patch("torch.distributed.is_initialized", return_value=False):  # or only the first rank would save
        return save_vlm(family, _folders[-1].name, **fields)


@cache
def record(family, *seeds, answer="A wave of colour."):
    """With a picture for each seed, which also decides its size. The answer is labelled."""
    folder, parts = folder_of(family), []
    for seed in seeds:
        parts += [{"type": "image", "image": _picture(seed)}, {"type": "text", "text": "And?"}]
    question = {"role": "user", "content": parts or "No picture."}
    inputs = dict(stock_inputs(folder, [question, {"role": "assistant", "content": answer}]))
    ids, placed, start = inputs["input_ids"][0], [], 0
    for media in (_media(family, seed) for seed in seeds):
        own = media.inputs["input_ids"][0, media.span]
        start = next(at for at in range(start, len(ids)) if ids[at : at + len(own)].equal(own))
        placed.append(PlacedMedia(start, media))
        start += len(own)
    targets = functional.pad(ids[1:], (0, 1), value=IGNORE)
    targets[: -len(answer) - 2] = IGNORE
    return Record(inputs, targets, placed)


def row_of(*records):
    lengths = [len(each.targets) for each in records]
    firsts = accumulate(lengths, initial=0)
    return Row(
        np.concatenate([each.inputs["input_ids"][0] for each in records]),
        np.concatenate([each.targets for each in records]),
        np.concatenate(list(map(np.arange, lengths))),
        media=[
            PlacedMedia(first + start, media)
            for first, each in zip(firsts, records, strict=False)
            for start, media in each.media
        ],
    )


def stock_logprobs(stock, record):
    """Of the labelled tokens."""
    inputs = {name: each.to(stock.device) for name, each in record.inputs.items()}
    labelled = (record.targets != IGNORE).nonzero()[:, 0].to(stock.device)
    logits, targets = stock(**inputs, use_cache=False).logits[0], record.targets.to(stock.device)
    return -functional.cross_entropy(logits[labelled].float(), targets[labelled], reduction="none")


def stock_backward(stock, records):
    loss = -torch.cat([stock_logprobs(stock, each) for each in records]).mean()
    loss.backward()
    return loss.detach()


def _picture(seed):
    return picture(seed, 16 + 8 * (seed % 4), 16 + 8 * (seed % 3))


@cache
def _media(family, seed):
    folder = folder_of(family)
    inputs = dict(stock_inputs(folder, [{"role": "user", "content": [{"type": "image", "image": _picture(seed)}]}]))
    ids = inputs["input_ids"][0]
    del inputs["attention_mask"]
    marks = (ids == _image_token(folder)).nonzero()[:, 0].tolist()
    span = range(marks[0], marks[-1] + 1)
    by_token = {name: each[0, span] for name, each in inputs.items() if "type_ids" in name}
    sizes = {name: each for name, each in inputs.items() if name in ("image_grid_thw", "image_sizes")}
    return Media(f"picture {seed}", span, lambda: inputs, by_token, sizes)


@cache
def _image_token(folder):
    return AutoConfig.from_pretrained(folder).image_token_id
