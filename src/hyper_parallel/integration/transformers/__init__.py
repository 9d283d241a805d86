"""transformers' trainers with a `strategy`. A script changes one import."""

from hyper_parallel.integration.transformers.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]
