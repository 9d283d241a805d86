"""The images of a run, and what the towers take for them."""
