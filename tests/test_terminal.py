"""What users' files hold is shown on a terminal, and never obeyed by it."""

import json
import logging

import pytest
from rich.console import Console
from transformers import LlamaConfig

from hyper_parallel.cli import main
from hyper_parallel.cli.output import figures
from hyper_parallel.launch.messages import show_messages
from tests.support.data import byte_tokenizer

HIDING, SHOWN = "a\x1b[8m\rb\x9b\x08\u202ec", r"a\x1b[8m\rb\x9b\x08\u202ec"


@pytest.fixture(autouse=True)
def _own_logger(monkeypatch):
    logger = logging.getLogger("hyper_parallel")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))


@pytest.fixture
def settings(tmp_path):
    LlamaConfig(vocab_size=300, num_hidden_layers=1).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    return [f"model.path={tmp_path / 'model'}", f"data.train={tmp_path / 'data'}"]


def write_record(tmp_path, name, record):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_text(json.dumps(record))


def test_shown_rows_spell_out_control_codes_and_keep_all_other_text(tmp_path, settings, capfd):
    write_record(tmp_path, "a.jsonl", {"prompt": HIDING, "completion": "\té\n👩\u200d🔬"})
    assert main(["prepare", *settings, "--show", "1"]) == 0
    assert f"{SHOWN}⟦\té\n👩\u200d🔬</s>⟧" in capfd.readouterr().out


def test_an_error_spells_out_control_codes(tmp_path, settings, capfd):
    write_record(tmp_path, f"{HIDING}.jsonl", {"body": "a"})
    assert main(["prepare", *settings]) == 2
    assert f"{SHOWN}.jsonl" in capfd.readouterr().err


def test_the_log_spells_out_control_codes(capfd):
    show_messages(rank=0)
    logging.getLogger("hyper_parallel.data").warning("%s", HIDING)
    assert capfd.readouterr().err == f"warning: {SHOWN}\n"


def test_a_table_spells_out_control_codes_and_markup(capfd):
    table = figures("name", texts=1)
    table.add_row(f"[conceal]{HIDING}")
    Console(width=200).print(table)
    assert f"[conceal]{SHOWN}" in capfd.readouterr().out
