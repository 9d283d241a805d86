"""From records to batches: sources, chat templates, packing, the token cache and the order of rows."""

from hyper_parallel.core.communication.patience import outside_timeout
from hyper_parallel.data.batching.rows import IGNORE, Row, Rows, collate
from hyper_parallel.data.batching.steps import Position, Step, Steps
from hyper_parallel.data.end_tokens import frozen_end_token_warning
from hyper_parallel.data.media.processor import MediaProcessor, load_processor
from hyper_parallel.data.prepare import PreparedData, differences, prepare_data
from hyper_parallel.data.sample import sample_rows
from hyper_parallel.data.stored import store_field, stored_field
from hyper_parallel.data.together import prepare_on_ranks
from hyper_parallel.data.tokenizer import load_tokenizer

__all__ = [
    "IGNORE",
    "MediaProcessor",
    "Position",
    "PreparedData",
    "Row",
    "Rows",
    "Step",
    "Steps",
    "collate",
    "differences",
    "frozen_end_token_warning",
    "load_processor",
    "load_tokenizer",
    "outside_timeout",
    "prepare_data",
    "prepare_on_ranks",
    "sample_rows",
    "store_field",
    "stored_field",
]
