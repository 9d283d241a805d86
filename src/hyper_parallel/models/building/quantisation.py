"""Which weights of a stock model are quantised, and how: by `model.quantize`, or by its config."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from hyper_parallel.models.projections import is_fused_experts
from hyper_parallel.models.quant.formats import Fp4, Fp8, Mxfp4, Nf4, WeightFormat
from hyper_parallel.models.structure import value_head
from hyper_parallel.models.transformers_private import is_never_quantised

_EXPERT_STACKS = ("gate_up_proj", "up_proj", "down_proj")

ONE_SCALE_BLOCK = (32, 32)
"""For a matrix that is stored with one scale, or one for each row. Any cut would do, and these scales cost 0.4%."""


def formats_asked(stock: Any, name: str) -> dict[str, WeightFormat]:
    """The layers that transformers would quantise, and the fused experts too."""
    return dict(_fitting(stock, Nf4() if name == "nf4" else Fp8()))


def formats_in_config(stock: Any) -> dict[str, WeightFormat]:
    """What its files should hold. Where there are files, they decide."""
    fields: Mapping[str, Any] = getattr(stock.config, "quantization_config", None) or {}
    format: WeightFormat
    match fields.get("quant_method"):
        case "fp8":
            rows, columns = fields.get("weight_block_size") or ONE_SCALE_BLOCK
            format = Fp8(block=(rows, columns))
        case "mxfp4":
            format = Mxfp4()
        case "bitsandbytes":
            format = Nf4() if fields.get("bnb_4bit_quant_type") == "nf4" else Fp4()
        case _:
            return {}
    spared = fields.get("modules_to_not_convert") or fields.get("llm_int8_skip_modules") or ()
    is_spared = re.compile("|".join(rf"(^|\.){re.escape(each)}\.".replace(r"\*", "[^.]*") for each in spared) or "$^")
    ranks = {Mxfp4: (3,), Fp8: (2, 3)}.get(type(format), (2,))  # transformers has no 4-bit experts of bitsandbytes
    return {
        name: own
        for name, own in _fitting(stock, format)
        if stock.get_parameter(name).ndim in ranks and not is_spared.search(name)
    }


def quantisable_weights(stock: Any) -> dict[str, bool]:
    """The weights that modules can hold as codes, and whether each is `[..., inputs, outputs]`."""
    heads = [each for each in (stock.get_output_embeddings(), value_head(stock)) if each is not None]
    uses: dict[nn.Parameter, int] = dict.fromkeys((param for head in heads for param in head.parameters()), 1)
    for _, param in stock.named_parameters(remove_duplicate=False):
        uses[param] = uses.get(param, 0) + 1
    found: dict[str, bool] = {}
    for prefix, module in stock.named_modules():
        if is_fused_experts(module):
            found |= {f"{prefix}.{slot}": module.is_transposed for slot in _EXPERT_STACKS if hasattr(module, slot)}
        elif isinstance(module, nn.Linear | Conv1D):
            found[f"{prefix}.weight"] = isinstance(module, Conv1D)
    return {name: is_transposed for name, is_transposed in found.items() if uses[stock.get_parameter(name)] == 1}


def _fitting(stock: Any, format: WeightFormat) -> Iterator[tuple[str, WeightFormat]]:
    for name, is_transposed in quantisable_weights(stock).items():
        module, weight = stock.get_submodule(name.rpartition(".")[0]), stock.get_parameter(name)
        own = replace(format, is_transposed=is_transposed)
        outputs, inputs = own.oriented(weight).shape[-2:]
        is_subclass = isinstance(module, nn.Linear) and type(module) is not nn.Linear  # such as a router
        if not (is_subclass or is_never_quantised(stock, name) or inputs % own.values_in_byte):
            yield name, own.fitted(outputs, inputs)
