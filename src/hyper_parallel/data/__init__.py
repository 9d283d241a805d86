"""From records to batches: sources, chat templates, packing, the token cache and the order of rows."""

from hyper_parallel.data.order import StepOrder
from hyper_parallel.data.prepare import PreparedData, prepare_data
from hyper_parallel.data.rows import IGNORE, Row, Rows, collate
from hyper_parallel.data.tokenizer import load_tokenizer

__all__ = ["IGNORE", "PreparedData", "Row", "Rows", "StepOrder", "collate", "load_tokenizer", "prepare_data"]
