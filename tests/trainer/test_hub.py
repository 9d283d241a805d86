"""Models and data sets from the Hub, against a mock that counts requests."""

import json
import shutil
import socket
from unittest import mock

import pytest
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, dynamic_module_utils

from hyper_parallel.checkpoint.huggingface.safetensors_files import open_stored_tensors
from hyper_parallel.config import DataConfig, ModelConfig, load_config
from hyper_parallel.data import load_tokenizer, prepare_data, prepare_on_ranks
from hyper_parallel.data.fetch import fetch_on_ranks
from hyper_parallel.errors import DataError, ModelError
from hyper_parallel.models.building import hub as hub_module
from hyper_parallel.models.building.build import load_model_config
from tests.support.data import byte_tokenizer, ids_of, training_rows
from tests.support.hub import SILENCE, as_new_process, running_hub
from tests.support.logs import warnings_heard
from tests.support.models import tiny_model
from tests.support.ranks import run_on_ranks
from tests.support.runs import outcome_of, results_of, settings, write_records
from tests.support.steps import blueprint_of

MODEL, DATA = "some/model", "some/set"
TEMPLATE = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    """Two folders, which differ in the config, the weights, the tokenizer and the generation config."""
    folders = [tmp_path_factory.mktemp("commit") for _ in range(2)]
    for number, folder in enumerate(folders):
        model, tokenizer = tiny_model("llama", vocab_size=260, intermediate_size=40 + number), byte_tokenizer()
        model.generation_config = GenerationConfig(max_length=100 + number)
        model.save_pretrained(folder, max_shard_size="20KB")
        tokenizer.chat_template = TEMPLATE + " " * number
        tokenizer.save_pretrained(folder)
        (folder / "pytorch_model.bin").write_text("of no use")
    return folders


@pytest.fixture
def hub(commits):
    with running_hub() as hub:
        hub.push(MODEL, commits[0])
        yield hub


def push_records(hub, folder, *records, branch="main"):
    (folder / "set").mkdir(exist_ok=True)
    write_records(folder / "set/train.jsonl", [{"input_ids": ids} for ids in records])
    return hub.push(DATA, folder / "set", "datasets", branch)


def load_everything(name=MODEL):
    model = ModelConfig(path=name)
    return load_model_config(model), load_tokenizer(model, DataConfig()), open_stored_tensors(name)


def rows_of(source=DATA, **data):
    return ids_of(
        training_rows(prepare_data(DataConfig(train=source, packing=False, **data), None, vocab_size=9, seed=0))
    )


def on_hosts(hub, homes, work, *arguments, **options):
    """Each rank is a new process, with its cache in one of the `homes`."""
    return run_on_ranks(len(homes), _as_rank, url=hub.url, homes=homes, work=work, arguments=arguments, options=options)


def _as_rank(url, homes, work, arguments, options):
    with as_new_process(url, homes[dist.get_rank()], f"rank {dist.get_rank()}", **options):
        return work(*arguments)


def askers_of(requests):
    return sorted({request.asker for request in requests})


def test_a_run_asks_once_and_keeps_its_commit_while_the_repository_moves(hub, commits, tmp_path):
    def push_after_the_first_request(_request):
        if len(hub.requests) == 2:
            hub.push(MODEL, commits[1])

    def run(model, name):
        (tmp_path / name).mkdir()
        write_records(tmp_path / name / "train.jsonl")
        outcomes = on_hosts(hub, homes, outcome_of, settings(model, tmp_path / name, "train.steps=1"))
        assert outcomes == [(None, [])] * 4
        return results_of(tmp_path / name)

    homes, hub.failure = [tmp_path / "a", tmp_path / "a", tmp_path / "b", tmp_path / "b"], push_after_the_first_request
    assert run(MODEL, "first") == run(commits[0], "local")
    assert GenerationConfig.from_pretrained(tmp_path / "first/run/model").max_length == 100
    assert AutoTokenizer.from_pretrained(tmp_path / "first/run/model").chat_template == TEMPLATE
    question, *downloads = hub.take_requests()
    assert question == ("rank 0", "GET", f"/api/models/{MODEL}/revision/main")
    needed = [path.name for path in commits[0].iterdir() if path.suffix != ".bin"]
    assert sorted(each.path.rpartition("/")[2] for each in downloads if each.method == "GET") == sorted(needed * 2)
    assert len(askers_of(each for each in downloads if each.asker in ("rank 2", "rank 3"))) == 1

    hub.push(MODEL, commits[0])
    run(MODEL, "again")
    assert hub.take_requests() == [question]
    assert not list(tmp_path.glob("?/hub/.locks/hyper-parallel-*"))


def test_a_run_with_adapters_and_a_borrowed_template_asks_once_for_each_model(hub, commits, tmp_path):
    hub.push("some/lender", commits[1])
    chats = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}] * 2
    write_records(tmp_path / "train.jsonl", chats)
    overrides = settings(MODEL, tmp_path, "model.lora.r=2", "data.chat_template=some/lender", "output.save_every=1")
    assert [error for error, _ in on_hosts(hub, [tmp_path] * 2, outcome_of, overrides)] == [None, None]
    requests = hub.take_requests()
    assert [(each.asker, each.path) for each in requests if "/api/" in each.path] == [
        ("rank 0", f"/api/models/{name}/revision/main") for name in (MODEL, "some/lender")
    ]
    assert not any("lender" in each.path and "safetensors" in each.path for each in requests)
    assert json.loads((tmp_path / "run/model/adapter_config.json").read_text())["base_model_name_or_path"] == MODEL


def build_with_own_code(modules):
    overrides = [f"model.path={MODEL}", "model.trust_remote_code=true"]
    with mock.patch.object(dynamic_module_utils, "HF_MODULES_CACHE", str(modules / str(dist.get_rank()))):
        config = load_config(None, overrides)
        fetch_on_ranks(config)
        load_tokenizer(config.model, config.data)
        return type(blueprint_of(MODEL, *overrides).model).__name__


@pytest.mark.parametrize("lender", ["", "some/code--"])
def test_a_models_own_code_comes_with_it(hub, commits, tmp_path, lender):
    folder = shutil.copytree(commits[0], tmp_path / "model")
    (folder / "own.py").write_text("from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n")
    hub.push("some/code", folder)
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"auto_map": {"AutoModelForCausalLM": f"{lender}own.Own"}}))
    hub.push(MODEL, folder)
    for _ in range(2):
        hub.take_requests()
        assert on_hosts(hub, [tmp_path] * 2, build_with_own_code, tmp_path / "modules") == ["Own"] * 2
    assert [each.asker for each in hub.requests] == ["rank 0"] * (2 if lender else 1)


FAILURES = [
    (401, "answered 401.*hf auth login"),
    ((403, "GatedRepo"), "answered 403.*gated"),
    (403, "answered 403.*permissions"),
    (404, "answered 404.*Check the name"),
    (429, "answered 429.*rate limit"),
    (503, "answered 503.*Try again later"),
]


@pytest.mark.parametrize(("failure", "cause"), FAILURES)
@pytest.mark.parametrize("failing", ["", "model-00002", "chat_template"])
def test_an_error_keeps_its_cause(hub, tmp_path, failing, failure, cause):
    hub.failure = lambda request: failing in request.path and failure
    with as_new_process(hub.url, tmp_path), pytest.raises(ModelError, match=f"{failing}.*{cause}"):
        load_everything()


def test_no_connection_and_offline_mode_are_named(hub, tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with as_new_process(url, tmp_path), pytest.raises(ModelError, match=f"{url} .ConnectError.*HF_HUB_OFFLINE=1"):
            load_everything()
    with as_new_process(hub.url, tmp_path, offline=True), pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        load_everything()
    assert not hub.requests


def test_a_download_to_a_full_disk_is_not_taken_for_a_missing_file(hub, tmp_path):
    with (
        as_new_process(hub.url, tmp_path),
        mock.patch.object(hub_module, "hf_hub_download", side_effect=OSError(28, "No space left on device")),
        pytest.raises(ModelError, match=r"Cannot download model\.safetensors.* of some/model\. No space left"),
    ):
        open_stored_tensors(MODEL)


def test_a_passing_failure_is_retried(hub, tmp_path):
    hub.failure = lambda request: len(hub.requests) < 3 and 503
    with as_new_process(hub.url, tmp_path):
        assert load_everything()[0].intermediate_size == 40


def test_every_rank_ends_with_the_cause(hub, tmp_path):
    hub.failure = lambda request: request.asker == "rank 1" and "model-00002" in request.path and 429
    write_records(tmp_path / "train.jsonl")
    outcomes = on_hosts(hub, [tmp_path / "a", tmp_path / "b"], outcome_of, settings(MODEL, tmp_path))
    assert all(isinstance(error, ModelError) and "answered 429" in str(error) for error, _ in outcomes)


@pytest.mark.parametrize(("failure", "cause"), [(SILENCE, "ReadTimeout"), (401, "401"), (429, "429"), (503, "503")])
def test_a_full_cache_is_used_after_one_request_that_fails(hub, tmp_path, failure, cause):
    push_records(hub, tmp_path, [1, 2])
    with as_new_process(hub.url, tmp_path):
        expected = load_everything()[2].keys(), rows_of()
    hub.requests, hub.failure = [], lambda request: failure
    with as_new_process(hub.url, tmp_path, timeout_s=0.5 if failure == SILENCE else 30), warnings_heard() as heard:
        assert (load_everything()[2].keys(), rows_of()) == expected
    assert len(hub.requests) == 2
    assert [cause in each and "is read from the cache" in each for each in heard] == [True, True]


def test_offline_mode_reads_what_transformers_has_cached_and_the_other_way_round(hub, tmp_path):
    with as_new_process(hub.url, tmp_path / "theirs"):
        AutoModelForCausalLM.from_pretrained(MODEL)
    with as_new_process(hub.url, tmp_path / "ours"):
        expected = load_everything()[2].keys()
    hub.take_requests()
    with as_new_process(hub.url, tmp_path / "theirs", offline=True), warnings_heard() as heard:
        assert open_stored_tensors(MODEL).keys() == expected
    with as_new_process(hub.url, tmp_path / "ours", offline=True):
        assert AutoModelForCausalLM.from_pretrained(MODEL).config.intermediate_size == 40
    assert (hub.requests, heard) == ([], [])


def test_weights_that_are_only_not_cached_are_not_said_to_be_missing(hub, tmp_path):
    with as_new_process(hub.url, tmp_path):
        load_model_config(ModelConfig(path=MODEL))
    hub.failure = lambda request: 429
    with as_new_process(hub.url, tmp_path):
        with pytest.raises(ModelError, match=r"model\.safetensors of some/model is not in .*answered 429"):
            load_everything()
        hub.failure = lambda request: None
        assert load_everything()[1].chat_template == TEMPLATE


def test_a_new_commit_replaces_the_cached_one_only_with_its_weights(hub, commits, tmp_path):
    def width_offline():
        with as_new_process(hub.url, tmp_path, offline=True):
            return load_everything()[0].intermediate_size

    with as_new_process(hub.url, tmp_path):
        load_everything()
    hub.push(MODEL, commits[1])
    with as_new_process(hub.url, tmp_path):
        assert load_model_config(ModelConfig(path=MODEL)).intermediate_size == 41
    assert width_offline() == 40
    with as_new_process(hub.url, tmp_path):
        load_everything()
    assert width_offline() == 41


def rows_on_ranks(is_streamed):
    sources = {
        "train": {"path": DATA, "split": "train" if is_streamed else "train[1:]"},
        "eval": {"path": DATA, "split": "train"},
    }
    data = DataConfig(**sources, packing=False, shuffle=False, streaming=is_streamed)
    return ids_of(next(prepare_on_ranks(data, None, vocab_size=9, seed=0).steps(1)).rows)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_ranks_read_one_commit_of_a_data_set(hub, tmp_path, is_streamed):
    def push_after_the_first_request(_request):
        if len(hub.requests) == 2:
            push_records(hub, tmp_path, [5, 6], [7, 8])

    push_records(hub, tmp_path, [1, 2], [3, 4])
    homes, hub.failure = [tmp_path / "a", tmp_path / "a", tmp_path / "b", tmp_path / "b"], push_after_the_first_request
    assert on_hosts(hub, homes, rows_on_ranks, is_streamed) == [[[1, 2] if is_streamed else [3, 4]]] * 4
    question, *others = hub.take_requests()
    assert question == ("rank 0", "GET", f"/api/datasets/{DATA}/revision/main")
    # Every rank reads a stream's records itself.
    assert len(askers_of(each for each in others if not is_streamed or "README" in each.path)) == 2


def test_a_data_set_is_never_taken_from_another_revision(hub, tmp_path):
    first = push_records(hub, tmp_path, [1, 2], branch="v1")
    push_records(hub, tmp_path, [3, 4])
    with as_new_process(hub.url, tmp_path):
        assert rows_of({"path": DATA, "revision": "v1"}) == [[1, 2]]
        with pytest.raises(DataError, match=r"at revision v2.*404"):
            rows_of({"path": DATA, "revision": "v2"})
        hub.failure = lambda request: "/resolve/" in request.path and 503
        with pytest.raises(DataError, match="the cache holds another commit"):
            rows_of()
    with as_new_process(hub.url, tmp_path, offline=True):
        assert rows_of({"path": DATA, "revision": first}) == [[1, 2]]
        with pytest.raises(DataError, match=r"not of revision 000.*HF_HUB_OFFLINE is set"):
            rows_of({"path": DATA, "revision": "0" * 40})


@pytest.mark.parametrize(("failure", "cause"), FAILURES)
@pytest.mark.parametrize("failing", ["", "train.jsonl"])
def test_a_data_sets_error_keeps_its_cause(hub, tmp_path, failing, failure, cause):
    push_records(hub, tmp_path, [1, 2])
    hub.failure = lambda request: failing in request.path and failure
    with as_new_process(hub.url, tmp_path), pytest.raises(DataError, match=f"(?s)Cannot read some/set.*{cause}"):
        rows_of()


def test_an_adapter_on_the_hub_brings_its_base_and_each_is_asked_for_once(hub, commits, tmp_path):
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(commits[0]), LoraConfig(r=2))
    adapted.peft_config["default"].base_model_name_or_path = MODEL
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    hub.push("some/adapter", tmp_path / "adapter")
    write_records(tmp_path / "train.jsonl")
    homes, overrides = [tmp_path / "first", tmp_path / "second"], settings("some/adapter", tmp_path, "train.steps=1")
    assert [error for error, _ in on_hosts(hub, homes, outcome_of, overrides)] == [None, None]
    assert json.loads((tmp_path / "run/model/adapter_config.json").read_text())["base_model_name_or_path"] == MODEL
    assert f"base_model: {MODEL}" in (tmp_path / "run/model/README.md").read_text()
    assert sum("/revision/" in str(each) for each in hub.requests) == 2


def test_a_format_that_cannot_be_read_is_refused_before_its_weights_are_downloaded(hub, commits, tmp_path):
    source = shutil.copytree(commits[0], tmp_path / "source")
    fields = json.loads((source / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    (source / "config.json").write_text(json.dumps(fields))
    hub.push("some/awq", source)
    write_records(tmp_path / "train.jsonl")
    ((error, _),) = on_hosts(hub, [tmp_path / "home"], outcome_of, settings("some/awq", tmp_path))
    assert "AWQ" in str(error)
    assert [path.name for path in tmp_path.glob("home/**/snapshots/*/*")] == ["config.json"]
