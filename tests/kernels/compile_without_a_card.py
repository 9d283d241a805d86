"""Compiles the package's Triton kernels as its own launch code specialises them, and prints what it found as JSON."""

import json
import re
import sys
from importlib import import_module
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

import hyper_parallel
from hyper_parallel.core.kernels import USUAL_CASES
from hyper_parallel.core.kernels.twins import TRITON_CROSS_ENTROPY, Vocabulary
from hyper_parallel.models.heads.cross_entropy import Chunking, LogitTransform, VocabularyRange, linear_cross_entropy

CPU = torch.device("cpu")
VOCABULARIES = (128256, 50257)  # rows that are aligned, and rows that are not


class AbsentCard:
    """All that Triton asks of its driver before a launch."""

    def __init__(self, capability):
        self._capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self):
        return self._capability  # Triton keeps its binaries by device

    def get_current_stream(self, _device):
        return 0


def all_functions():
    """Each Triton function in the package, under any decorator that wraps it."""
    root = Path(hyper_parallel.__file__).parent
    for path in root.rglob("*.py"):
        if re.search(r"^\s*(import|from) triton", source := path.read_text(), re.MULTILINE):
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
            values = map(unwrapped, vars(import_module(name)).values())
            found = {value for value in values if isinstance(value, JITFunction) and value.__module__ == name}
            assert len(found) == len(re.findall(r"\bjit\b", source)), f"put each @triton.jit at the top level of {name}"
            yield from found


def unwrapped(value):
    is_wrapper = isinstance(value, triton.KernelInterface) and not isinstance(value, JITFunction)
    return unwrapped(value.fn) if is_wrapper else value


def name_of(function):
    return f"{function.__module__}.{function.__name__}"


def with_callees(function):
    yield function
    for name in function.fn.__code__.co_names:
        if isinstance(callee := function.__globals__.get(name), JITFunction):
            yield from with_callees(callee)


def compiled_by(work):
    """What each launch in `work` would have run."""
    binaries, run = [], JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        binary = run(function, *args, warmup=True, **kwargs)
        binaries.append(
            {
                "name": name_of(function),
                "functions": [name_of(each) for each in with_callees(function)],
                "hash": binary.hash,
                "target": re.search(r"\.target sm_(\d+)", binary.asm["ptx"])[1],
                "cubin_bytes": len(binary.asm["cubin"]),
                "wide_loads": binary.asm["ptx"].count("ld.global.v4"),
            }
        )

    JITFunction.run = compile_only
    try:
        work()
    finally:
        JITFunction.run = run
    return binaries


def twin_checks():
    others = [case for case in USUAL_CASES if case[0].name.startswith("triton") and case[0] != TRITON_CROSS_ENTROPY]
    for kernel, case in [*others, *((TRITON_CROSS_ENTROPY, Vocabulary(size)) for size in VOCABULARIES)]:
        list(kernel.compare(CPU, case))


def losses():
    for size in VOCABULARIES:
        for tokens, transform in ((5, LogitTransform()), (16, LogitTransform(1, 30))):
            hidden, weight = (torch.zeros(rows, 8, dtype=torch.bfloat16) for rows in (tokens, size))
            targets = torch.zeros(tokens, dtype=torch.int64)
            linear_cross_entropy(hidden, weight, None, targets, transform, VocabularyRange(), Chunking.in_place(size))


if __name__ == "__main__":
    report = {"functions": sorted({name_of(function) for function in all_functions()})}
    for capability in sys.argv[1:]:
        triton.runtime.driver.set_active(AbsentCard(int(capability)))
        report[capability] = {"checks": compiled_by(twin_checks), "losses": compiled_by(losses)}
    print(json.dumps(report))
