"""Where a reward model's score is read."""

from hyper_parallel.batch import Batch


def pooled_before(pad_token_id: int, batch: Batch) -> Batch:
    """The stock `...ForSequenceClassification` scores a text at its last token that is not the padding token.

    That is often also EOS, with which the text ends. A document whose only label is on it gets the label there.
    """
    ids, labelled = batch.input_ids.flatten(), batch.labelled.flatten().clone()
    if not (labelled & (ids == pad_token_id)).any():
        return batch
    for places in batch.places_by_document():
        own = places[labelled[places]]
        if len(own) == 1:
            labelled[own] = False
            labelled[places[(places <= own) & (ids[places] != pad_token_id)][-1:]] = True
    return batch.with_labelled(labelled.view_as(batch.input_ids))
