import functools
import os
import shutil
import signal
from pathlib import Path

import pytest

from hyper_parallel.launch.collector import without_collector
from tests.support.collector import forget_survivors

pytest_plugins = ["pytester", "tests.simulator.plugin", "tests.support.old_libraries", "tests.support.sampling"]

# Set before any library reads them. Ranks inherit them.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or the compiler first builds and runs trial programs
os.environ.setdefault("TORCH_WARM_POOL", "0")  # or each rank that compiles keeps an idle process for Triton, of 300 MB
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer that is made
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C ignored


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with without_collector():
        return (yield)


@pytest.fixture(scope="module", autouse=True)
def _quick_collector():
    forget_survivors()


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    """A folder with each tiny family, as `save_pretrained` writes it."""
    from tests.support.models import FAMILIES, tiny_model

    folder = tmp_path_factory.mktemp("models")
    for family in FAMILIES:
        tiny_model(family).save_pretrained(folder / family)
    return folder


@pytest.fixture(params=sorted(path.parent.name for path in Path(__file__).parent.glob("released/*/names.json")))
def release(request, tmp_path):
    """A copy of the files that a release was pinned with."""
    return shutil.copytree(Path(__file__).parent / "released" / request.param, tmp_path / "release")


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The folder of a tiny copy of a published checkpoint. Tests must not change it."""
    from tests.support.published import publish

    @functools.cache
    def published(family, quantised=True, **fields):
        return publish(family, tmp_path_factory.mktemp(family), quantised, **fields)

    return published
