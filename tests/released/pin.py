"""Pins the release that is imported: `make pin`. It writes a folder for its version, whose content never changes again.

For a case that is added later, run it with `--add` and that release's `src` first on `PYTHONPATH`.
"""

import io
import json
import shlex
import shutil
import sys
import tempfile
import tomllib
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM

import hyper_parallel
import tests.conftest  # noqa: F401  (the environment of the tests)
from hyper_parallel.cli import main
from tests.released import cases, modeling_own, surface
from tests.support.data import byte_tokenizer, chat
from tests.support.models import VOCABULARY, perturbed, tiny_config, tiny_model
from tests.support.runs import write_records

_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_SMALL = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}


def write_inputs(folder):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder / "llama")
    tiny_model("llama", vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=[1, 2], **_SMALL).save_pretrained(
        folder / "llama"
    )
    tiny_config("mixtral", num_local_experts=4).save_pretrained(folder / "mixtral")
    modeling_own.OwnConfig.register_for_auto_class()
    modeling_own.OwnForCausalLM.register_for_auto_class(AutoModelForCausalLM)
    own = modeling_own.OwnConfig(vocab_size=VOCABULARY, hidden_size=16, num_attention_heads=4, num_hidden_layers=1)
    perturbed(lambda: modeling_own.OwnForCausalLM(own)).save_pretrained(folder / "own")

    sums = [(f"{number} + {number**2}?", f"It is {number + number**2}.") for number in range(20)]
    chats = [{"messages": chat(*pair, *["Sure?", "Yes."] * (index % 3 == 0))} for index, pair in enumerate(sums)]
    write_records(folder / "chats.jsonl", chats)
    write_records(folder / "ids.jsonl")
    (folder / "pairs.csv").write_text("prompt,completion\n" + "".join(f"{ask}, {answer}\n" for ask, answer in sums))


def write_first_files(folder):
    with cases.working_in(folder):
        assert main(["codegen", "generate", *shlex.split(cases.BUNDLED), "--out", "bundle"]) == 0
        with redirect_stdout(io.StringIO()) as printed:
            assert main(["plan", *shlex.split(cases.PLANNED), "--json"]) == 0
    (folder / "plan.json").write_text(json.dumps(json.loads(printed.getvalue())) + "\n")


def write_missing_runs(folder, stopped):
    if not (folder / "finished").exists():
        cases.train_in(folder, *cases.FINISHED)
    for name, (ranks, settings) in stopped.items():
        if not (folder / f"stopped-{name}").exists():
            cases.train_in(folder, ranks, f"{settings} output.dir=stopped-{name} train.max_minutes=1e-9")
    if not (folder / "trainer").exists():
        cases.trainer_losses(folder, "saved")
        shutil.copytree(folder / "saved/checkpoint-1", folder / "trainer")
        (folder / "trainer/training_args.bin").unlink()  # a pickle of this host's settings, which no resume reads
        shutil.rmtree(folder / "saved")


def results_of(folder, scratch, stopped):
    """For each file, how to get each of its entries."""

    def copy():
        return shutil.copytree(folder, Path(tempfile.mkdtemp(dir=scratch)), dirs_exist_ok=True)

    def outcome_of(command):
        with redirect_stdout(io.StringIO()) as printed:
            return cases.outcome_of(command, copy(), printed.getvalue)

    def numbers_of(run):
        return cases.numbers_in(cases.train_in(copy(), *run))

    def each(get, arguments):
        return {name: partial(get, argument) for name, argument in arguments.items()}

    return {
        "names": each(lambda known: known, surface.public_names()),
        "paths": each(lambda known: known, surface.modules()),
        "flags": each(lambda known: known, surface.flags()),
        "config": each(lambda known: known, surface.config_keys()),
        "commands": each(outcome_of, cases.COMMANDS),
        "seeded": each(numbers_of, cases.SEEDED),
        "unbroken": each(numbers_of, stopped) | {"trainer": lambda: cases.trainer_losses(copy(), "saved")},
        "exported": each(lambda name: cases.exported_loss(copy(), name), {name: name for name in stopped}),
        "metrics": {"on a card": lambda: cases.metrics_on_a_card(copy())},
    }


def pin(adds):
    project = tomllib.loads((Path(hyper_parallel.__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = Path(__file__).parent / (version := project["version"])
    if target.exists() and not adds:
        raise SystemExit(f"{target} is pinned already. Raise the version in pyproject.toml first.")
    stopped = {name: run for name, run in cases.STOPPED.items() if cases.LAST_STARTED_BY.get(name, version) == version}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        (folder := Path(tempfile.gettempdir(), "release")).mkdir()  # not a random name, since adapters store it
        stack.callback(shutil.rmtree, folder)
        if adds:
            shutil.copytree(target, folder, dirs_exist_ok=True)
        else:
            write_inputs(folder)
            write_first_files(folder)
        write_missing_runs(folder, stopped)
        shutil.rmtree(folder / "modules", ignore_errors=True)
        for name, getters in results_of(folder, scratch, stopped).items():
            entries = cases.pinned(folder, name) if (folder / f"{name}.json").exists() else {}
            entries |= {key: get() for key, get in getters.items() if key not in entries}
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
            (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns(".lock"), dirs_exist_ok=True)  # it names a host


if __name__ == "__main__":
    pin(adds=sys.argv[1:] == ["--add"])
