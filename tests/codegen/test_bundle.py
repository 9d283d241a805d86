"""`hyper-parallel codegen`, and what training accepts."""

import errno
import inspect
import json
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from hyper_parallel.blueprint import Blueprint
from hyper_parallel.cli import main
from hyper_parallel.codegen import design
from hyper_parallel.codegen.bundle import check, generate
from hyper_parallel.codegen.folder import BundleFolder
from hyper_parallel.codegen.running import Bundle
from hyper_parallel.config import load_config
from hyper_parallel.distributed import Plan
from hyper_parallel.errors import ConfigError, InputError
from tests.support.models import tiny_config
from tests.support.runs import names_in

FILES = ["codegen_meta.json", "modeling_llama.diff", "modeling_llama.py", "ruff.toml"]


def config_of(model, *overrides):
    usual = ["parallel={tp: 2, dp_shard: 1}", "train.precision=fp32"]
    return load_config(None, [f"model.path={model}", *usual, *overrides])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def append(path, text):
    path.write_text(path.read_text() + text)


@pytest.fixture(scope="module")
def llama(saved_models):
    return saved_models / "llama"


@pytest.fixture(scope="module")
def untouched(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    generate(config_of(llama), 2, folder)
    return folder


@pytest.fixture
def bundle(untouched, tmp_path):
    return shutil.copytree(untouched, tmp_path / "bundle")


@pytest.fixture
def codegen(llama, bundle, capfd):
    def run(action, *arguments):
        code = main(["codegen", action, f"model.path={llama}", "parallel.tp=2", "--out", str(bundle), *arguments])
        return code, "".join(capfd.readouterr())

    return run


def test_the_file_keeps_its_licence_passes_ruff_and_differs_only_by_its_diff(untouched, tmp_path):
    original = Path(import_module("transformers.models.llama.modeling_llama").__file__).read_text()
    text, diff = ((untouched / f"modeling_llama.{suffix}").read_text() for suffix in ("py", "diff"))
    assert names_in(untouched) == FILES
    assert text.startswith(original[: original.index("limitations under the License.")])
    for arguments in (["check"], ["check", "--isolated"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *arguments, "--no-cache", untouched], check=True, timeout=60)
    (tmp_path / "modeling_llama.py").write_text(original)
    subprocess.run(["git", "apply", untouched / "modeling_llama.diff"], cwd=tmp_path, check=True, timeout=60)
    assert (tmp_path / "modeling_llama.py").read_text() == text
    changed = [line[1:].strip() for line in diff[diff.index("class LlamaMLP") :].splitlines() if line[0] in "+-"]
    assert [line for line in changed if line and not line.startswith(("#", "tp: "))] == [
        "x = self.tp.all_reduce_in_backward(x)",
        "down_proj = self.tp.all_reduce(down_proj)",
        "hidden_states = self.tp.all_reduce_in_backward(hidden_states)",
        "attn_output = self.tp.all_reduce(attn_output)",
    ]


@pytest.mark.one_case_in(2)
def test_another_process_in_another_place_writes_the_same_bytes(llama, untouched, tmp_path):
    (tmp_path / "moved").mkdir()
    shutil.copy(llama / "config.json", tmp_path / "moved")
    script = "import torch; from hyper_parallel.cli import main; exit(main() or torch.distributed.is_initialized())"
    arguments = ["codegen", "generate", "model.path=moved", "parallel.tp=2", "train.precision=fp32", "--out", "out"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments, "--json"], cwd=tmp_path, capture_output=True, timeout=200
    )
    assert (done.returncode, json.loads(done.stdout)["outcome"]) == (0, "written")
    assert contents(tmp_path / "out") == contents(untouched)


def test_a_fresh_bundle_is_reused_whatever_the_data_the_optimizer_and_the_memory(codegen, bundle):
    times = [path.stat().st_mtime_ns for path in bundle.iterdir()]
    others = ["optimizer.lr=1", "data.seq_len=7", "memory.recompute=full", "parallel.timeout_s=5", "train.steps=3"]
    assert codegen("check", *others) == (0, f"The bundle in {bundle} is fresh.\n")
    assert codegen("generate", *others)[1].startswith("Reused")
    assert times == [path.stat().st_mtime_ns for path in bundle.iterdir()]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (["parallel.sp=true"], "parallel.sp: false in the bundle, and true now"),
        (["--devices", "4"], "parallel.dp_shard: 1 in the bundle, and 2 now"),
        (["model.overrides.rms_norm_eps=0.5"], "the model's rms_norm_eps: 1e-06 in the bundle, and 0.5 now"),
        (["model.lora.r=2"], "model.lora: null in the bundle"),
        (["--replace", "*Norm=tests.codegen.own_layers:Norm"], "--replace: {} in the bundle"),
    ],
)
def test_check_says_what_is_stale(codegen, change, said):
    code, text = codegen("check", *change)
    assert code == 1
    assert f"stale: {said}" in text


def test_another_version_of_a_library_makes_it_stale(codegen, monkeypatch):
    monkeypatch.setattr(
        design, "version", lambda name, real=design.version: "9" if name == "transformers" else real(name)
    )
    code, text = codegen("check", "--json")
    assert (code, [line.partition(":")[0] for line in json.loads(text)["stale"]]) == (
        1,
        ["the version of transformers"],
    )


def test_a_bundle_outlives_new_versions_keys_and_fields(llama, tmp_path):
    """The older version is this one, with some of what it stores taken away."""
    config = config_of(llama, "model.lora.r=2", f"model.generated={tmp_path}")
    generate(config, 2, tmp_path)
    meta = BundleFolder(tmp_path).meta()
    meta.made_for.update({"the version of hyper-parallel": "0.0.1", "the placements": "of fewer fields"})
    del meta.made_for["parallel.pp_schedule"], meta.made_for["model.lora"]["dropout"]
    for _, region in meta.plan["regions"]:
        del region["wide_norms"]
    (tmp_path / "codegen_meta.json").write_text(meta.to_text())
    assert check(config, 2, tmp_path).ok

    meta.made_for.update({"the version of torch": "2.0.0", "the version of transformers": "5.0.0"})
    del meta.made_for["the model's mlp_bias"]
    (tmp_path / "codegen_meta.json").write_text(meta.to_text())
    assert Blueprint.of(config).generated.file.module.__file__ == str(tmp_path / "modeling_llama.py")

    meta.plan["regions"].pop()
    (tmp_path / "codegen_meta.json").write_text(meta.to_text())
    with pytest.raises(ConfigError, match="the placements"):
        Blueprint.of(config)


def test_a_stale_bundle_is_replaced_beside_the_users_files(codegen, bundle, saved_models):
    (bundle / "notes.txt").write_text("mine")
    assert generate(config_of(saved_models / "gpt2"), 2, bundle) == "replaced"
    assert names_in(bundle) == ["codegen_meta.json", "modeling_gpt2.diff", "modeling_gpt2.py", "notes.txt", "ruff.toml"]
    assert codegen("clean")[0] == 0
    assert contents(bundle) == {"notes.txt": b"mine"}
    assert codegen("check") == (1, "missing: codegen_meta.json\n")
    (bundle / "modeling_llama.py").write_text("mine")
    assert (codegen("generate")[0], codegen("clean")[0]) == (2, 0)
    assert contents(bundle) == {"notes.txt": b"mine", "modeling_llama.py": b"mine"}


@pytest.mark.parametrize("name", ["modeling_llama.py", "codegen_meta.json"])
def test_edits_are_reported_and_kept_unless_forced(codegen, bundle, untouched, name):
    (bundle / name).write_text((bundle / name).read_text().replace("Replicate", "Whole"))
    before = contents(bundle)
    assert codegen("check") == (1, f"edited: {name}\n")
    for action in ("generate", "clean"):
        code, text = codegen(action)
        assert (code, contents(bundle)) == (2, before)
        assert name in text and "--force" in text
    assert codegen("generate", "--force", "train.precision=fp32")[0] == 0
    assert contents(bundle) == contents(untouched)
    assert codegen("clean")[0] == 0
    assert not bundle.exists()


def test_a_crash_at_any_point_leaves_the_old_bundle_or_the_new(bundle, llama, tmp_path, monkeypatch):
    class Crash(BaseException):
        pass

    def failing(real):
        def operation(*arguments):
            if len(done) == allowed:
                raise Crash
            done.append(real(*arguments))

        return operation

    generate(config_of(llama, "parallel.sp=true"), 2, tmp_path / "new")
    old, new, seen = contents(bundle), contents(tmp_path / "new"), []
    for allowed in range(2 * len(FILES) + 1):  # noqa: B007
        folder, done = BundleFolder(shutil.copytree(bundle, tmp_path / f"try{len(seen)}")), []
        with monkeypatch.context() as patch, pytest.raises(Crash):
            for name in ("write_bytes", "rename", "replace"):
                patch.setattr(Path, name, failing(getattr(Path, name)))
            folder.write({name: text.decode() for name, text in new.items()})
        seen.append({name: folder.read(name) for name in FILES})
        folder.settle()
        assert contents(folder.path) == seen[-1]
    assert seen == [old] * (len(FILES) + 1) + [new] * len(FILES)


@pytest.mark.parametrize(
    "change", ["parallel.sp=true", "parallel.dp_shard=2", "model.overrides.num_hidden_layers=1", "model.lora.r=2"]
)
def test_a_bundle_for_something_else_is_refused_before_it_is_imported(llama, bundle, change):
    append(bundle / "modeling_llama.py", "raise SystemExit\n")
    with pytest.raises(ConfigError, match=r"made for another model or strategy.*codegen generate"):
        Blueprint.of(config_of(llama, f"model.generated={bundle}", change))


def test_a_bundle_loads_quietly_from_a_folder_of_models(llama, untouched, tmp_path, capfd):
    folder = shutil.copytree(untouched, tmp_path / "models/mine")
    model = Blueprint.of(config_of(llama, f"model.generated={folder}")).model
    assert Path(inspect.getsourcefile(type(model))) == folder.resolve() / "modeling_llama.py"
    assert (capfd.readouterr().out, names_in(folder)) == ("", FILES)


def test_generating_again_keeps_the_users_classes(llama, tmp_path):
    generate(config_of(llama), 2, tmp_path, {"*Norm": "tests.codegen.own_layers:Norm"})
    assert generate(config_of(llama), 2, tmp_path) == "reused"
    assert generate(config_of(llama), 2, tmp_path, {}) == "replaced"


def test_a_missing_or_broken_file_is_named(llama, bundle):
    config, path = config_of(llama, f"model.generated={bundle}"), bundle / "modeling_llama.py"
    append(path, "1 / 0\n")
    with pytest.raises(InputError, match=f"at line {len(path.read_text().splitlines())}: ZeroDivisionError"):
        Blueprint.of(config)
    path.unlink()
    with pytest.raises(ConfigError, match=r"holds no modeling_llama\.py"):
        Bundle(config)
    assert check(config, 2, bundle).missing == [path.name]
    assert generate(config, 2, bundle) == "replaced"


@pytest.mark.parametrize(
    ("pattern", "target", "message"),
    [
        ("*Nrom", "tests.codegen.own_layers:Norm", "matches no class and no module"),
        ("*Norm", "tests.codegen.own_layers:Nrom", "cannot be imported"),
        ("*Norm", "os; print(1):Norm", "needs a class as package.module:Class"),
        ("*Norm", "pathlib:Path", "not a subclass"),
        ("*Norm", "tests.codegen.own_layers:MLP", "is given the arguments of the class that it replaces"),
        ("*MLP", "tests.codegen.own_layers:LargerMLP", r"mlp\.gain is \[1\] in the generated model, and missing"),
        ("*MLP", "tests.codegen.own_layers:SquashedMLP", r"`self\.down_proj\(.*` in MLP\.forward needs a transfer"),
    ],
)
def test_bad_replacements_are_refused(llama, tmp_path, pattern, target, message):
    with pytest.raises(InputError, match=message):
        generate(config_of(llama), 2, tmp_path / "bundle", {pattern: target})
    assert not (tmp_path / "bundle").exists()


def test_an_adapters_name_that_matches_nothing_is_refused(llama, tmp_path):
    with pytest.raises(ConfigError, match="names vproj"):
        generate(config_of(llama, "model.lora.target_modules=[q_proj,vproj]"), 2, tmp_path)


def test_a_failed_write_names_the_folder_and_the_cause(llama, tmp_path, monkeypatch):
    def write_bytes(*_):
        raise OSError(errno.EFBIG, "File too large")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(ConfigError, match=f"{tmp_path} cannot be used.*File too large"):
        generate(config_of(llama), 2, tmp_path)
    assert names_in(tmp_path) == []


def test_text_from_a_config_never_reaches_the_code(llama, untouched, tmp_path):
    text = '"""\nprint("from the config")\n"""'
    tiny_config("llama", architectures=[text], note=text).save_pretrained(folder := tmp_path / "a\nprint(1) #")
    generate(config_of(llama).with_values({"model.path": str(folder)}), 2, tmp_path / "bundle")
    assert contents(tmp_path / "bundle")["modeling_llama.py"] == contents(untouched)["modeling_llama.py"]
    assert any(line.startswith("the model's note:") for line in check(config_of(llama), 2, tmp_path / "bundle").stale)


def test_format_1_is_still_read_checked_and_cleaned(llama, tmp_path):
    (folder := BundleFolder(tmp_path / "bundle")).path.mkdir()
    shutil.copy(Path(__file__).parent / "format_1.json", folder.path / "codegen_meta.json")
    (folder.path / "ruff.toml").write_text('line-length = 119\nlint.ignore = ["RUF100"]\n')
    meta = folder.meta()
    assert (meta.format_version, meta.modeling_file, meta.made_for["parallel.tp"]) == (1, "modeling_llama.py", 2)
    assert Plan.model_validate(meta.plan).parameters["model.layers.0.mlp.up_proj.weight"].role == "column"
    findings = check(config_of(llama), 2, folder.path)
    assert "the model's num_hidden_layers: 1 in the bundle, and 2 now" in findings.stale
    assert (findings.edited, findings.missing) == ([], ["modeling_llama.py", "modeling_llama.diff"])
    assert folder.clean() == ["ruff.toml", "codegen_meta.json"]

    folder.path.mkdir()
    (folder.path / "codegen_meta.json").write_text('{"format_version": 2}')
    with pytest.raises(ConfigError, match="has format 2, and this version reads up to 1"):
        generate(config_of(llama), 2, folder.path, force=True)
