"""Which of a model's linear layers feed which, from one run of its proxy model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from torch import nn
from torch.autograd.graph import Node

from hyper_parallel.core.graph import leaves_among, upstream
from hyper_parallel.core.modules import enclosing
from hyper_parallel.core.nested import map_tensors, tensors_in
from hyper_parallel.errors import ModelError
from hyper_parallel.models.analysis.proxy import ProxyModel, keeping_no_tensors, recorded
from hyper_parallel.models.forward import run_model

TRACED_TOKENS = 6
_MODEL_OUTPUT = ""


@dataclass(frozen=True)
class PossibleRegion:
    """Linear layers whose outputs go nowhere but into `row`. They may be a region."""

    owner: str
    row: str
    sources: frozenset[str]
    """The layers in `owner` whose outputs reach `row` without passing another."""
    private: frozenset[str]
    """Those of them that reach nothing else."""


class Dataflow:
    def __init__(self, proxy: ProxyModel) -> None:
        self.proxy, self.input_ids = proxy, proxy.tokens(TRACED_TOKENS)
        modules = dict(proxy.model.named_modules())
        self._nodes: defaultdict[str, list[tuple[Node | None, Node | None]]] = defaultdict(list)
        """Of the input and the output, for each call of a linear layer."""
        with recorded(modules.items()) as self.calls, keeping_no_tensors(), ExitStack() as hooks:
            for name, block in proxy.blocks.items():
                hooks.enter_context(block.register_forward_hook(partial(self._forget_values, name)))
            self.output = run_model(proxy.model, input_ids=self.input_ids)
        if modules != dict(proxy.model.named_modules()):
            raise ModelError("it replaces its own layers as it runs")
        called = [name for name in self.calls if name in proxy.projections]
        self._note_nodes(called)
        producer = {output: name for name in called for _, output in self._nodes[name]}
        sinks = {name: [hidden for hidden, _ in self._nodes[name]] for name in called}
        results = tensors_in([self.output.logits, getattr(self.output, "aux_loss", None)])
        sinks[_MODEL_OUTPUT] = [each.grad_fn for each in results]
        # A block's inputs stand for all that follows them. Else each layer would feed every later one.
        entries = {
            name: {each.grad_fn for call in self.calls.get(name, ()) for each in tensors_in((call.args, call.kwargs))}
            - {None}
            for name in proxy.blocks
        }
        stops = set(producer).union(*entries.values())

        self.sources: dict[str, set[str]] = {}
        self.consumers: defaultdict[str, set[str]] = defaultdict(set)
        for sink, starts in sinks.items():
            reached = upstream(starts, stop_at=stops)
            self.sources[sink] = {producer[node] for node in reached if node in producer}
            for source in self.sources[sink]:
                self.consumers[source].add(sink)
        for name, nodes in entries.items():
            behind = (earlier for node in nodes if node and node not in producer for earlier, _ in node.next_functions)
            for node in (*nodes, *upstream(behind, stop_at=stops)):
                if node in producer:
                    self.consumers[producer[node]].add(name)
        self._used_outside_stand_ins = leaves_among(upstream(sinks[_MODEL_OUTPUT]))
        self._slots = Counter(param for _, param in proxy.model.named_parameters(remove_duplicate=False))

    def is_self_contained(self, name: str) -> bool:
        """Whether this layer runs once, and nothing else uses its weights."""
        params = set(self.proxy.model.get_submodule(name).parameters())
        is_read_directly = name in self.proxy.projections and params & self._used_outside_stand_ins
        return len(self.calls.get(name, ())) == 1 and not is_read_directly and all(self._slots[p] == 1 for p in params)

    def is_used_once(self, param_name: str) -> bool:
        return self._slots[self.proxy.model.get_parameter(param_name)] == 1

    def candidates(self) -> Iterator[PossibleRegion]:
        """The last layer first, so that in a chain the longest region is tried first."""
        for row in reversed(self.sources):
            block = enclosing(row, self.proxy.blocks)
            private = {
                p for p in self.sources[row] if self.consumers[p] == {row} and block and p.startswith(f"{block}.")
            }
            if private:
                owner = row
                while owner not in self.calls or not all(name.startswith(f"{owner}.") for name in private):
                    owner = owner.rpartition(".")[0]
                sources = {source for source in self.sources[row] if source.startswith(f"{owner}.")}
                yield PossibleRegion(owner, row, frozenset(sources), frozenset(private))

    def _note_nodes(self, names: Iterable[str]) -> None:
        for name in names:
            for call in self.calls.get(name, [])[len(self._nodes[name]) :]:
                self._nodes[name].append((call.hidden.grad_fn, call.output.grad_fn))

    def _forget_values(self, prefix: str, block: nn.Module, *_: object) -> None:
        """The wide tensors inside a block's parts are most of a trace's memory, and only their shapes are read."""
        inner = [
            name
            for parent_name, parent in block.named_modules(prefix=prefix)
            if parent is not block and parent_name in self.calls
            for own, module in parent.named_children()
            if (name := f"{parent_name}.{own}") in self.proxy.projections or not any(True for _ in module.children())
        ]
        self._note_nodes(name for name in inner if name in self.proxy.projections)
        for call in (call for name in inner for call in self.calls.get(name, ())):
            call.args, call.kwargs, call.output = (), {}, map_tensors(self.proxy.noise_like, call.output)
