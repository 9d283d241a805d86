"""A modeling file as source: reading it, finding where transfers go, and writing them in."""
