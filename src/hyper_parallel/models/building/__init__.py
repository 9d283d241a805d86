"""Making a model: from its files on the Hub to its modules, adapters and first values, or to a tiny one like it."""
