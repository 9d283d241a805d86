"""A loss of one's own: cross-entropy, less a bonus for staying unsure (Pereyra et al., 2017). See own_loss.yaml."""

from hyper_parallel import Objective


class ConfidencePenalty(Objective):
    needs = ("logprobs", "entropy")  # each is [rows, length], and 0 where a token has no label
    weight = 0.1

    def counts(self, batch):
        """Summed over all micro-batches and ranks, they come back as `totals`."""
        return {"tokens": batch.labelled.sum()}

    def loss(self, outputs, batch, totals):
        """This micro-batch's share of the step's loss, and of two metrics. It is the same on every layout."""
        cross_entropy = -outputs.logprobs.sum() / totals["tokens"]
        entropy = outputs.entropy.sum() / totals["tokens"]
        return cross_entropy - self.weight * entropy, {"cross_entropy": cross_entropy, "entropy": entropy}
