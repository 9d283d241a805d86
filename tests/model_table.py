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
from hyper_parallel.verify.stock import load_stock, save_perturbed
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
OUTCOMES = "matches", "refused", "n/a", "unsuited", "not built small", "FAILS", "WRONG"
MATCHES, REFUSED, DENSE, UNSUITED, NOT_BUILT, FAILS, WRONG = OUTCOMES
# What a default config lacks, although its model cannot be built without it.
COMPLETIONS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 10000.0}}},
    "dbrx": {"attn_config": {"rope_theta": 500000, "clip_qkv": 8.0, "kv_n_heads": 4}, "ffn_config": {"moe_top_k": 2}},
    "emu3": {"vocabulary_map": {"<image>": 250}},
}
# Why the stock model fails on rows of text, by a field of its config class.
UNSUITED_BY_FIELD = {
    "backbone_hidden_size": "it drafts tokens for a larger model, whose states and keys it takes in place of text",
    "audio_encoder": "it predicts audio codes from several codebooks, and not text",
    "axial_pos_shape": "in training it takes only rows of one length, the product of axial_pos_shape",
    "num_image_with_embedding": "its loss skips the tokens of an image, so each row needs one",
}
# Name, the row that stands for it, and what its release has beside a causal model's bf16 weights.
FAMILIES = [
    ("Llama 3", "llama", ""),
    ("Llama 4", "llama4", "wrapper"),
    ("Qwen3", "qwen3", ""),
    ("Qwen3-MoE", "qwen3_moe", ""),
    ("Qwen3.5", "qwen3_5", "wrapper, MTP"),
    ("Qwen3.5-MoE", "qwen3_5_moe", "wrapper, MTP"),
    ("Qwen3-VL", "qwen3_vl", "wrapper"),
    ("Qwen3-VL-MoE", "qwen3_vl_moe", "wrapper"),
    ("Gemma 3", "gemma3", "wrapper, from 4B"),
    ("Gemma 4", "gemma4", "wrapper"),
    ("Mistral Small 3.1, Ministral 3", "mistral3", "wrapper; Ministral's Instruct models in fp8"),
    ("Mixtral", "mixtral", ""),
    ("gpt-oss", "gpt_oss", "mxfp4 experts"),
    ("DeepSeek-V3", "deepseek_v3", "fp8, MTP"),
    ("GLM-4.5", "glm4_moe", "MTP"),
    ("Nemotron-H, Nemotron 3", "nemotron_h", "MTP in Nemotron 3 Super"),
    ("Phi-3, Phi-4", "phi3", ""),
]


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
        if outcome := outcome_on(1, save_tiny, model_type=model_type, folder=folder):
            return dict.fromkeys(COLUMNS, outcome)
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
        whole, settings = default_config(model_type, **COMPLETIONS.get(model_type, {})), ModelConfig(path=folder)
        config = without_dropout(shrink_config(whole))
        if lost := kinds_of_layer(whole) - kinds_of_layer(config):
            return NOT_BUILT, f"shrinking loses its {', '.join(sorted(lost))}"
        save_perturbed(config, settings, Path(folder), seed=0)
        stock = load_stock(transformers.AutoConfig.from_pretrained(folder), settings)
        ids = random_tokens(stock, 40)
        stock(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    except Exception as error:
        return why_not_built(model_type, error)
    return None


def why_not_built(model_type, error):
    for field, reason in UNSUITED_BY_FIELD.items():
        if hasattr(transformers.CONFIG_MAPPING[model_type], field):
            return UNSUITED, reason
    if missing := re.search(r"requires the (\S+) library", str(error)):
        return NOT_BUILT, f"it needs the {missing[1]} library, which is not installed"
    return NOT_BUILT, f"{type(error).__name__}: {error}"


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
        f"A tiny version of each of {len(results)} types of model in transformers {transformers.__version__},",
        f"checked as `hyper-parallel verify` checks, on 2 CPU ranks with torch {torch.__version__}.",
        "`make models` writes this page, and `python -m tests.model_table gpt2 llama` only those rows.",
        "",
        "## Common families",
        "",
        *table(["family", "model type", "published with", "works under", "refused"], families(results)),
        "",
        "A *wrapper* holds the language model beside towers for images or sound, and is trained on text. *MTP* is",
        "extra layers that predict several tokens, which transformers does not build. The outcomes are those of the",
        "type's row below, which gives the reason for each refusal. Its weights are not quantised.",
        "",
        "## Every type",
        "",
        "*Matches* means that the loss and every gradient equal the stock model's to 1e-4. `cp` is ring attention.",
        "Under `tp`, parts that cannot be split stay replicated, and `hyper-parallel plan` names them. A model",
        "whose blocks would all stay whole is refused. `codegen` trains with a [generated file](codegen.md), under all",
        "those of `tp`, `sp`, `cp` and `ep` at once that match in its row, on 4 ranks if need be. *n/a* is `ep` on a",
        "model without experts. An *unsuited* model is one that transformers itself cannot train on rows of text.",
        "",
        *table(["outcome", *COLUMNS], [[outcome, *(count[outcome] for count in counts)] for outcome in OUTCOMES]),
        "",
        *table(["model type", *COLUMNS, "why not"], [[f"`{name}`", *cells] for name, cells in results.items()]),
    ]
    return "\n".join(lines) + "\n"


def families(results):
    for name, model_type, published in FAMILIES:
        if model_type in results:
            outcomes = dict(zip(COLUMNS, results[model_type], strict=False))
            works, refused = ([way for way in COLUMNS if outcomes[way] == wanted] for wanted in (MATCHES, REFUSED))
            yield [name, f"`{model_type}`", published, ", ".join(works), ", ".join(refused)]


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
