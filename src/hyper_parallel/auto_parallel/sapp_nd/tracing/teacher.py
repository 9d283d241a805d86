"""A teacher's head within the trace of the policy's."""

import torch
from torch import Tensor

from hyper_parallel.auto_parallel.sapp_nd.tracing.recorder import Recorder
from hyper_parallel.auto_parallel.sapp_nd.tracing.tape import Tape, WorkKind
from hyper_parallel.models.heads.chunks import logits_of
from hyper_parallel.models.heads.divergence import CACHED_LOGITS, Divergence, Teacher


class TracedTeacher:
    """Its hidden states and its weight are from outside the tape, since the step holds them."""

    def __init__(self, divergence: Divergence, width: int, recorder: Recorder) -> None:
        self._divergence, self._width, self._recorder = divergence, width, recorder
        self._chunks: list[tuple[Tape, int, float]] = []

    def beside(self, tokens: int, vocabulary: int, dtype: torch.dtype, in_chunks: bool = False) -> Teacher:
        """`vocabulary` is this rank's part."""
        with self._recorder.writing_to(Tape(())):
            hidden, weight = (torch.empty(n, self._width, dtype=dtype, device="meta") for n in (tokens, vocabulary))
        tape = self._recorder.tape
        tape.buffer_of(weight).is_fixed = True

        def logits(chunk: slice, _columns: slice) -> Tensor:
            taught = logits_of(hidden[chunk], weight, None)
            if in_chunks:
                self._chunks.append((tape, len(tape.operations), max(1, CACHED_LOGITS // vocabulary) / len(taught)))
            return taught

        return Teacher(self._divergence, logits)

    def work_within_cache(self) -> None:
        """A CPU makes the passes between a chunk's products on a few tokens at a time, too many to trace one by one."""
        for tape, start, share in self._chunks:
            later = enumerate(tape.operations[start:], start)
            end = next((index for index, each in later if each.work is WorkKind.PRODUCT), len(tape.operations))
            for buffer in (each for each in tape.buffers if start <= each.born and each.died <= end):
                buffer.nbytes = int(buffer.nbytes * min(share, 1))
