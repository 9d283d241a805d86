"""Pairs and judged answers: the forms that people write them in, and their documents."""
