"""All knowledge of transformers and peft: building a model, finding its parts, and computing its loss."""
