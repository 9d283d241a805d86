"""Odds ratio preference optimisation (Hong et al., 2024): fine-tuning that also lowers the rejected answer's odds."""

from dataclasses import replace

import torch
from torch import Tensor

from hyper_parallel.batch import Batch
from hyper_parallel.objectives.base import Outputs, Share, Totals
from hyper_parallel.objectives.preferences.pairs import OnPairs, Sides, logistic, pair_metrics


class ORPO(OnPairs):
    """As in TRL, the cross-entropy covers the chosen answer's prompt too."""

    name = "orpo"
    beta: float

    def relabel(self, batch: Batch) -> Batch:
        is_chosen = batch.repeat_by_token(torch.arange(batch.document_count, device="cpu") % 2 == 0)
        marked = replace(batch, token_fields={**batch.token_fields, "is_answer": batch.labelled})
        return marked.with_labelled(batch.labelled | is_chosen)

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> Share:
        is_answer = batch.fields["is_answer"]
        means = Sides.summed(batch, outputs.logprobs * is_answer).over(Sides.summed(batch, is_answer))
        log_odds = _log_odds(means.chosen) - _log_odds(means.rejected)
        losses, nll = logistic(log_odds), -Sides.summed(batch, outputs.logprobs).chosen.sum() / totals["tokens"]
        metrics = pair_metrics(means.times(self.beta), means, totals, log_odds_chosen=log_odds, log_odds_ratio=-losses)
        return nll + self.beta * losses.sum() / totals["pairs"], metrics | {"nll_loss": nll}


def _log_odds(logprob: Tensor) -> Tensor:
    """Finite also where the probability has been rounded to 1."""
    return logprob - (-logprob.clamp(max=-torch.finfo(logprob.dtype).eps).expm1()).log()
