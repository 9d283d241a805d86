"""Where the tokens of a row meet, and how its documents are kept apart there."""
