"""Pairs as one row without padding, in which both documents of a pair share their first tokens."""

from dataclasses import replace

import torch

from hyper_parallel.batch.batch import IGNORE, Batch


def why_not_foldable(pairs: Batch) -> str | None:
    if pairs.extras:
        return f"a micro-batch has {', '.join(pairs.extras)}"
    if (pairs.targets[~pairs.is_real] != IGNORE).any():
        return "a row has padding that must predict a label"
    positions = pairs.positions.flatten()
    if not all(positions[each].equal(torch.arange(len(each), device="cpu")) for each in pairs.places_by_document()):
        return "a document's positions do not count its tokens from 0. Pad on the right, or give position_ids"
    return None


def fold(pairs: Batch, longest: int | None = None) -> Batch:
    """A second document loses the tokens that the first has too, up to the first with a target. It keeps its positions.

    A pair with a document of over `longest` tokens shares nothing.
    """
    documents, ids, targets = pairs.places_by_document(), pairs.input_ids.flatten(), pairs.targets.flatten()
    kept, twins = [], torch.full_like(ids, -1)
    for first, second in zip(documents[::2], documents[1::2], strict=True):
        shorter, longer = sorted((len(first), len(second)))
        most = shorter - 1 if longer <= (longest or longer) else 0  # with one more, the two would be one document
        is_same = (ids[first[:most]] == ids[second[:most]]) & (targets[second[:most]] == IGNORE)
        if pairs.media:  # two images may have the same placeholders
            is_same &= pairs.media.places.flatten()[first[:most]] == pairs.media.places.flatten()[second[:most]]
        shared = int(is_same.cumprod(0).sum())
        twins[first[:shared]] = second[:shared]
        kept += [first, second[shared:]]
    places = torch.cat(kept)
    return replace(pairs.select([places]), twins=twins[places][None], came_with_positions=True)


def traced_back(part: Batch, folded: Batch) -> Batch:
    """`part` was selected from `folded`. The result has its places in the batch that was folded."""
    assert part.places is not None and folded.places is not None and folded.twins is not None
    places, twins = (each[0, part.places].masked_fill(part.places < 0, -1) for each in (folded.places, folded.twins))
    return replace(part, places=places, twins=twins, source_shape=folded.source_shape)
