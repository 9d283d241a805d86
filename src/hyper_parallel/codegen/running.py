"""Training with a bundle."""

import copy
import inspect
import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.codegen.design import (
    LIBRARY_VERSIONS,
    PLACEMENTS,
    Design,
    differences,
    signature_of_settings,
    with_stored_ring,
)
from hyper_parallel.codegen.folder import BundleFolder
from hyper_parallel.codegen.meta import META_FILE, Signature, digest
from hyper_parallel.codegen.rewriting.edits import FIRST_OF_STAGE, LAST_OF_STAGE
from hyper_parallel.codegen.rewriting.source import ModelingFile
from hyper_parallel.config import RunConfig
from hyper_parallel.core.communication.agreement import gather_json
from hyper_parallel.core.wrap import Order, instead, wrap
from hyper_parallel.distributed import Plan
from hyper_parallel.distributed.connect import Peers, replace_layer_forwards
from hyper_parallel.distributed.context_parallel.apply import ContextRanks
from hyper_parallel.errors import ConfigError, InputError, ModelError
from hyper_parallel.models.analysis.unused_parts import with_unused_parts_of
from hyper_parallel.models.building.build import load_model_config

logger = logging.getLogger(__name__)

_DATA_DEGREES = ("parallel.dp_replicate", "parallel.dp_shard", "parallel.ep")


@dataclass(frozen=True)
class Generated:
    """Pass `plan` and `connect` to `parallelize`, with a copy of `model` that has its adapters."""

    model: Any
    """On the meta device."""
    plan: Plan
    file: ModelingFile
    variants: dict[str, str]
    file_digest: str

    def connect(self, model: nn.Module, plan: Plan, peers: Peers) -> None:
        """The file's own calls then make all transfers, so there are no hooks."""
        if len(set(gather_json(self.file_digest, dist.group.WORLD))) > 1:
            raise ConfigError("The ranks have different files under model.generated. Give all hosts the same bundle.")
        ranks = {"tp": peers.tp, "cp": ContextRanks(model) if plan.strategy.cp > 1 else None}
        for name, module in model.named_modules():
            if any(map(self.file.defines, type(module).__mro__)):
                vars(module).update({axis: each for axis, each in ranks.items() if each and not hasattr(module, axis)})
                if plan.strategy.sp:  # a block's class may also serve inside another block
                    vars(module).update({FIRST_OF_STAGE: False, LAST_OF_STAGE: False})
            if name in self.variants:
                vars(module)["variant"] = self.variants[name]
        for stage in peers.stages if plan.strategy.sp else ():
            for name in stage:
                flags = {FIRST_OF_STAGE: name == stage[0], LAST_OF_STAGE: name == stage[-1]}
                vars(model.get_submodule(name)).update(flags)
        for experts, routed in peers.ep.items():
            # Past transformers' decorator, which would choose a kernel that needs all the experts.
            forward = MethodType(inspect.unwrap(type(experts).forward), experts)
            vars(experts)["ep"] = routed
            wrap(experts, torch.compiler.disable(instead(forward)), Order.SHARD)
        if peers.tp:
            replace_layer_forwards(model, plan, peers.tp, self._own_version)

    def _own_version(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not hasattr(self.file.module, function.__name__):
            raise ModelError(f"{self.file.module.__file__} has lost the function {function.__name__}. Put it back.")
        return getattr(self.file.module, function.__name__)


class Bundle:
    """The one that `model.generated` names. It is refused unless it was made for `config`.

    Args:
        config: With its degrees resolved.
        has_fewer_data_ranks: For a check on fewer ranks than the run will have.
    """

    def __init__(self, config: RunConfig, has_fewer_data_ranks: bool = False) -> None:
        assert config.model.generated is not None
        folder, self._setting = BundleFolder(config.model.generated), config.model.setting("generated")
        with folder.locked():
            meta = folder.meta()
            content = folder.read(meta.modeling_file) if meta else None
        if meta is None or content is None:
            name = meta.modeling_file if meta else META_FILE
            raise ConfigError(
                f"{self._setting} holds no {name}. Write a bundle with `hyper-parallel codegen generate`."
            )
        self._meta, self._content, self._path = meta, content, folder.path / meta.modeling_file
        self.file_digest, self.architecture = digest(content), meta.plan["architecture"]
        self.is_edited = self.file_digest != meta.files[meta.modeling_file]
        signature = signature_of_settings(config, load_model_config(config.model), config.parallel.fewest_ranks)
        self._refuse_other(signature, ignored=_DATA_DEGREES if has_fewer_data_ranks else ())

    def load(self, config: RunConfig, stock: Any, is_stand_in: bool = False) -> Generated:
        """`stock` is on the meta device. A stand-in, such as a shrunk model, only has to need the same transfers."""
        config, planned = with_stored_ring(config, self._meta), copy.deepcopy(stock)
        if self._meta.planned_in == "bfloat16":
            planned.bfloat16()
        design = Design.of(
            config, planned, config.parallel.fewest_ranks, self._meta.replacements, is_stand_in, self._meta
        )
        self._refuse_other(design.signature, ignored=(PLACEMENTS,) if is_stand_in else ())
        plan, own_digest = design.plan, self.file_digest
        if plan.strategy.sp and not all(map(plan.needs_whole_call, plan.recurrent_mixers)):
            # Its mixers all-gather their tokens in their own forward, which then cannot run on each document.
            plan = _with_behaviour(plan, attends_by_document=False, why_not_by_document="its mixers gather for sp")
        if self.is_edited:
            plan = _without_shortcuts(plan)
            logger.warning("%s was edited, and runs as it stands. `hyper-parallel verify` checks it.", self._path)
        try:
            file = ModelingFile.imported(self._content.decode(), self._path)
            model = with_unused_parts_of(stock, file.build_like(stock, design.original))
            return Generated(model, plan, file, design.edits.variants, own_digest)
        except InputError:
            raise
        except Exception as error:  # the user's own edits
            lines = [
                each.lineno
                for each in traceback.extract_tb(error.__traceback__)
                if Path(each.filename) == self._path.resolve()
            ]
            where = f", at line {lines[-1]}" if lines else ""
            raise ModelError(f"{self._path} cannot be loaded{where}: {type(error).__name__}: {error}") from None

    def _refuse_other(self, signature: Signature, ignored: tuple[str, ...]) -> None:
        """A library's version counts only by what it changes: the model's file, the placements or the transfers."""
        if found := differences(self._meta, signature, (*ignored, *LIBRARY_VERSIONS)):
            raise ConfigError(
                f"{self._setting} was made for another model or strategy ({'; '.join(found)}). "
                "Run `hyper-parallel codegen generate` for this one."
            )


def _without_shortcuts(plan: Plan) -> Plan:
    """A pipeline cannot probe the edited model. So its own attention runs, on documents apart, and its own logits."""
    return _with_behaviour(plan, transform=None, attends_by_document=False, separates_documents=False)


def _with_behaviour(plan: Plan, **changes: Any) -> Plan:
    if plan.pipeline is None:
        return plan
    return plan.model_copy(update={"pipeline": replace(plan.pipeline, traits=replace(plan.pipeline.traits, **changes))})
