"""One `select` cuts all that a batch holds alike."""

import random

import pytest
import torch

from hyper_parallel.batch import Batch
from hyper_parallel.errors import DataError


def random_batch(seed):
    """Each token's id is its document's number times 100, plus its position. Rows are padded on both sides."""
    draw, rows, documents = random.Random(seed), [], []
    for _ in range(draw.randint(1, 3)):
        row = [-1] * draw.choice([0, 2])
        for _ in range(draw.randint(not documents, 3)):
            documents.append([100 * len(documents) + place for place in range(draw.randint(1, 5))])
            row += documents[-1]
        rows.append(row + [-1] * (18 - len(row)))
    ids = torch.tensor(rows)
    inputs = {"input_ids": ids, "attention_mask": ids >= 0, "position_ids": ids % 100, "twice": 2.0 * ids}
    inputs |= {"labels": ids.masked_fill((ids < 0) | (ids % 100 == 0), -100), "number": range(len(documents))}
    return Batch.parse(inputs, ["twice"], ["number"]), documents


@pytest.mark.parametrize("seed", range(20))
def test_any_selection_of_documents_keeps_their_tokens_labels_and_fields(seed):
    batch, documents = random_batch(seed)
    assert batch.sum_by_document(batch.input_ids).tolist() == list(map(sum, documents))
    numbers = random.Random(seed).sample(range(len(documents)), len(documents))
    places = [batch.places_by_document()[number] for number in numbers]
    part = batch.select([torch.cat(places[start : start + 2]) for start in range(0, len(places), 2)])
    assert part.fields["number"].tolist() == numbers
    assert part.sum_by_document(part.fields["twice"]).tolist() == [2 * sum(documents[each]) for each in numbers]
    assert part.labels[part.labelled].tolist() == [token for each in numbers for token in documents[each][1:]]


@pytest.mark.parametrize("seed", range(5))
def test_only_real_tokens_get_a_gradient_from_their_document(seed):
    batch, documents = random_batch(seed)
    values = torch.ones(batch.input_ids.shape, requires_grad=True)
    batch.sum_by_document(values).backward(torch.arange(1.0, len(documents) + 1))
    assert values.grad.equal((batch.input_ids // 100 + 1).float())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weight": torch.ones(2, 3), "reward": [1, 2]}, "weight has shape"),
        ({"reward": [1]}, "has 2 documents"),
        ({"reward": ["good", "bad"]}, "reward must be numbers"),
        ({"reward": [1, None]}, "reward must be numbers"),
        ({"weight": [[1, 2, 3, 4], [1]], "reward": [1, 2]}, "weight must be numbers"),
    ],
)
def test_a_field_of_the_wrong_shape_is_refused(fields, message):
    ids = torch.ones(2, 4, dtype=torch.int64)
    with pytest.raises(DataError, match=message):
        Batch.parse({"input_ids": ids, "labels": ids, "weight": ids, **fields}, ["weight"], ["reward"])


def test_positions_that_are_a_field_still_mark_the_documents():
    ids, positions = torch.ones(1, 4, dtype=torch.int64), torch.tensor([[0, 1, 0, 1]])
    batch = Batch.parse({"input_ids": ids, "labels": ids, "position_ids": positions}, ["position_ids", "labels"])
    assert batch.document_count == 2
    assert batch.fields["position_ids"].equal(positions)
    assert not batch.extras
