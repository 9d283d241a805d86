"""The token cache: each source's documents, and the rows that they make."""
