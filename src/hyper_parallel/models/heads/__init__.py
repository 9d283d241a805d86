"""From hidden states to a few numbers a token, without the full logits."""
