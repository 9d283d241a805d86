"""Finding out what a model is made of and how it behaves, by measuring it and never by its name."""
