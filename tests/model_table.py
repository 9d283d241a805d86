"""Verify a tiny version of every causal language model in the installed transformers, and write docs/models.md.

python -m tests.model_table             # all of them
python -m tests.model_table gpt2 llama  # only these rows
"""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hyper_parallel.codegen.bundle import generate
from hyper_parallel.config import ModelConfig, load_config
from hyper_parallel.errors import InputError
from hyper_parallel.models.building.shrink import default_config, shrink_config, without_dropout
from hyper_parallel.models.structure import find_blocks, random_tokens
from hyper_parallel.verify.reference import load_stock, save_perturbed
from hyper_parallel.verify.trial import verify
from tests import conftest  # noqa: F401  (it keeps the ranks on loopback)
from tests.support.ranks import run_on_ranks

PAGE = Path(__file__).parent.parent / "docs/models.md"
STRATEGIES = {
    "sharding": "{}",
    "tp": "{tp: 2}",
    "sp": "{tp: 2, sp: true}",
    "cp": "{cp: 2, cp_mode: ring}",
    "ep": "{ep: 2}",
    "pp": "{pp: 2}",
}
COLUMNS = [*STRATEGIES, "codegen"]
OUTCOMES = "matches", "refused", "n/a", "not built small", "FAILS", "WRONG"
MATCHES, REFUSED, DENSE, NOT_BUILT, FAILS, WRONG = OUTCOMES


def main(chosen):
    rows = rows_of(PAGE.read_text()) if chosen else {}
    for model_type in chosen or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        row = try_model(model_type)
        print(model_type, row, flush=True)
        rows[model_type] = [*(outcome for outcome, _ in row.values()), reasons(row)]
    PAGE.write_text(page(rows))
    return any(outcome in (FAILS, WRONG) for cells in rows.values() for outcome in cells)


def rows_of(text):
    return {name: cells.split(" | ") for name, cells in re.findall(r"^\| `(.+?)` \| (.*) \|$", text, re.MULTILINE)}


def try_model(model_type):
    with tempfile.TemporaryDirectory() as folder:
        if reason := outcome_on(1, save_tiny, model_type=model_type, folder=folder):
            return dict.fromkeys(COLUMNS, (NOT_BUILT, reason[1]))
        is_dense = not has_experts(transformers.AutoConfig.from_pretrained(folder))
        row = {
            name: (DENSE, "") if name == "ep" and is_dense else outcome_on(2, check, folder=folder, strategy=value)
            for name, value in STRATEGIES.items()
        }
        return row | {"codegen": try_generated(folder, {name for name in row if row[name][0] == MATCHES})}


def on_meta(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def has_experts(config):
    """Also such as `ep` cannot split."""
    return any(re.search("expert|moe", name, re.IGNORECASE) for name, _ in on_meta(config).named_parameters())


def kinds_of_layer(config):
    return {type(part).__name__ for block in find_blocks(on_meta(config)).values() for part in block.modules()}


def try_generated(folder, matching):
    """With all those axes at once that match on their own."""
    degrees = {axis: 2 for axis in ("tp", "cp", "ep") if axis in matching}
    strategy = json.dumps(degrees | {"sp": "sp" in matching})
    ranks = 4 if "tp" in degrees and len(degrees) > 1 else 2
    refusal = outcome_on(1, write_bundle, folder=folder, strategy=strategy, devices=ranks)
    return refusal or outcome_on(ranks, check, folder=folder, strategy=strategy, generated=f"{folder}/bundle")


def outcome_on(ranks, function, **arguments):
    try:
        return run_on_ranks(ranks, function, **arguments)[0]
    except pytest.fail.Exception as failure:
        return FAILS, str(failure).strip().splitlines()[-1]


def save_tiny(model_type, folder):
    """Why stock transformers cannot save, load and train it, if so."""
    warnings.simplefilter("ignore")
    try:
        whole, settings = default_config(model_type), ModelConfig(path=folder)
        config = without_dropout(shrink_config(whole))
        if lost := kinds_of_layer(whole) - kinds_of_layer(config):
            return NOT_BUILT, f"shrinking loses its {', '.join(sorted(lost))}"
        save_perturbed(config, settings, Path(folder), seed=0)
        stock = load_stock(transformers.AutoConfig.from_pretrained(folder), settings)
        ids = random_tokens(stock, 40)
        stock(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    except Exception as error:
        return NOT_BUILT, f"{type(error).__name__}: {error}"
    return None


def config_of(folder, strategy, *overrides):
    warnings.simplefilter("ignore")
    logging.disable()
    return load_config(
        None, [f"model.path={folder}", f"parallel={strategy}", "data.seq_len=40", "output.export=false", *overrides]
    )


def write_bundle(folder, strategy, devices):
    try:
        generate(config_of(folder, strategy, "train.precision=fp32"), devices, f"{folder}/bundle")
    except InputError as refusal:
        return REFUSED, str(refusal)
    linted = subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--no-cache", "bundle"], cwd=folder, check=False, capture_output=True
    )
    return (FAILS, "the generated file does not pass ruff") if linted.returncode else None


def check(folder, strategy, generated="null"):
    try:
        verdict = verify(config_of(folder, strategy, f"model.generated={generated}"))
    except InputError as refusal:
        return REFUSED, str(refusal)
    if verdict is None or verdict["ok"]:
        return MATCHES, ""
    return (
        WRONG,
        f"loss by {verdict['loss_error']:.1e}, {verdict['worst_parameter']} by {verdict['gradient_error']:.1e}",
    )


def page(results):
    counts = [Counter(cells[column] for cells in results.values()) for column in range(len(COLUMNS))]
    lines = [
        "# Models",
        "",
        f"A tiny version of each of the {len(results)} causal language models in transformers "
        f"{transformers.__version__}, checked as",
        f"`hyper-parallel verify` checks, on 2 CPU ranks with torch {torch.__version__}.",
        "`make models` writes this page, and `python -m tests.model_table gpt2 llama` only those rows.",
        "",
        "*Matches* means that the loss and every gradient equal the stock model's to 1e-4. `cp` is ring attention.",
        "Under `tp`, parts that cannot be split stay replicated, and `hyper-parallel plan` names them. A model",
        "whose blocks would all stay whole is refused. `codegen` trains with a [generated file](codegen.md), under all",
        "those of `tp`, `sp`, `cp` and `ep` at once that match in its row, on 4 ranks if need be. *n/a* is `ep` on a",
        "model without experts.",
        "",
        *table(["outcome", *COLUMNS], [[outcome, *(count[outcome] for count in counts)] for outcome in OUTCOMES]),
        "",
        *table(["model type", *COLUMNS, "why not"], [[f"`{name}`", *cells] for name, cells in results.items()]),
    ]
    return "\n".join(lines) + "\n"


def table(headings, rows):
    return [f"| {' | '.join(map(str, row))} |" for row in (headings, ["---"] * len(headings), *rows)]


def reasons(row):
    """Each message's cause, once, without its way out or the paths and errors quoted in it."""
    causes = {}
    for name, (_, message) in row.items():
        text = " ".join(message.split())
        cause = re.split(
            r"\. (?:Use|Set|Check|Train)| \(\w*(?:Error|Exception)", text.partition("because ")[2] or text
        )[0]
        if cause:
            causes.setdefault(re.sub(r"\S*/\S+/\S+|[|<>`]", "", cause)[:140], []).append(name)
    return "; ".join(
        cause if len(names) == len(row) else f"{', '.join(names)}: {cause}" for cause, names in causes.items()
    )


if __name__ == "__main__":
    from tests import model_table  # under its own name, so that the ranks can import its functions

    sys.exit(model_table.main(sys.argv[1:]))
