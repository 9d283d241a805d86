"""The files of transformers and peft: reading slices of them, and writing them a tensor at a time."""
