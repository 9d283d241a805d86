"""Which of a model's linear layers feed which, from one run of its hollow copy."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from hyper_parallel.core.nested import tensors_in
from hyper_parallel.errors import ModelError
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.hollow import HollowModel, keeping_no_tensors, leaves_among, recorded, upstream

TRACED_TOKENS = 6
_MODEL_OUTPUT = ""


@dataclass(frozen=True)
class Candidate:
    """Linear layers whose outputs go nowhere but into `row`. They may be a region."""

    owner: str
    row: str
    sources: frozenset[str]
    """The layers in `owner` whose outputs reach `row` without passing another."""
    private: frozenset[str]
    """Those of them that reach nothing else."""


class Dataflow:
    def __init__(self, hollow: HollowModel) -> None:
        self.hollow, self.input_ids = hollow, hollow.tokens(TRACED_TOKENS)
        modules = dict(hollow.model.named_modules())
        with recorded(modules.items()) as self.calls, keeping_no_tensors():
            self.output = run_model(hollow.model, input_ids=self.input_ids)
        if modules != dict(hollow.model.named_modules()):
            raise ModelError("it replaces its own layers as it runs")
        called = {name: self.calls[name] for name in self.calls if name in hollow.projections}
        producer = {call.output.grad_fn: name for name, calls in called.items() for call in calls}
        sinks = {name: [call.hidden for call in calls] for name, calls in called.items()}
        sinks[_MODEL_OUTPUT] = tensors_in([self.output.logits, getattr(self.output, "aux_loss", None)])

        self.sources: dict[str, set[str]] = {}
        self.consumers: defaultdict[str, set[str]] = defaultdict(set)
        for sink, tensors in sinks.items():
            reached = upstream((tensor.grad_fn for tensor in tensors), stop_at=producer)
            self.sources[sink] = {producer[node] for node in reached if node in producer}
            for source in self.sources[sink]:
                self.consumers[source].add(sink)
        self._used_outside_stand_ins = leaves_among(upstream(tensor.grad_fn for tensor in sinks[_MODEL_OUTPUT]))
        self._slots = Counter(param for _, param in hollow.model.named_parameters(remove_duplicate=False))

    def is_self_contained(self, name: str) -> bool:
        """Whether this layer runs once, and nothing else uses its weights."""
        params = set(self.hollow.model.get_submodule(name).parameters())
        is_read_directly = name in self.hollow.projections and params & self._used_outside_stand_ins
        return len(self.calls.get(name, ())) == 1 and not is_read_directly and all(self._slots[p] == 1 for p in params)

    def is_used_once(self, param_name: str) -> bool:
        return self._slots[self.hollow.model.get_parameter(param_name)] == 1

    def candidates(self) -> Iterator[Candidate]:
        """The last layer first, so that in a chain the longest region is tried first."""
        for row in reversed(self.sources):
            block = next((f"{name}." for name in self.hollow.blocks if row.startswith(f"{name}.")), None)
            private = {p for p in self.sources[row] if self.consumers[p] == {row} and block and p.startswith(block)}
            if private:
                owner = row
                while owner not in self.calls or not all(name.startswith(f"{owner}.") for name in private):
                    owner = owner.rpartition(".")[0]
                sources = {source for source in self.sources[row] if source.startswith(f"{owner}.")}
                yield Candidate(owner, row, frozenset(sources), frozenset(private))
