"""Write the parallel model as source code, check such a bundle, or remove it. It needs only config.json."""

import argparse
from dataclasses import asdict
from typing import Any

from hyper_parallel.cli.arguments import add_config_arguments, add_devices_argument, add_json_argument, read_config
from hyper_parallel.cli.output import print_json, stdout_kept_for_json
from hyper_parallel.codegen.folder import BundleFolder
from hyper_parallel.config import RunConfig
from hyper_parallel.errors import ConfigError
from hyper_parallel.launch.messages import say

Answer = tuple[dict[str, Any], str]
"""For programs, and for people."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("generate", "check", "clean"))
    add_config_arguments(parser)
    add_devices_argument(parser)
    parser.add_argument("--out", metavar="DIR", help="the bundle's folder (default: model.generated)")
    parser.add_argument(
        "--replace",
        action="append",
        type=_replacement,
        metavar="NAME=MODULE:CLASS",
        help="build your own class in place of the classes or modules with this name or glob; may be repeated",
    )
    parser.add_argument("--force", action="store_true", help="overwrite or remove files that were edited")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    action = arguments.action
    for option, idle_in in (("force", "check"), ("replace", "clean")):
        if getattr(arguments, option) and action == idle_in:
            raise ConfigError(f"--{option} has no effect on `codegen {action}`. Leave it out.")
    config = None if action == "clean" and arguments.out else read_config(arguments)
    if not (out := arguments.out or (config and config.model.generated)):
        raise ConfigError("Name the bundle's folder, with --out DIR or model.generated.")
    with stdout_kept_for_json(arguments.json):
        if config is None or action == "clean":
            answer, text = _clean(out, arguments.force)
        else:
            from hyper_parallel.auto_parallel.sapp_nd.images.found import with_towers_settled
            from hyper_parallel.objectives import objective_for

            objective_for(config.objective)  # a bundle serves any, but it must exist
            config, _ = with_towers_settled(config)  # they shape no code, but the audit plan and what may be trained
            answer, text = (_generate if action == "generate" else _check)(config, out, arguments)
    if arguments.json:
        print_json(answer)
    else:
        say(text)
    return 0 if answer.get("ok", True) else 1


def _generate(config: RunConfig, out: str, arguments: argparse.Namespace) -> Answer:
    from hyper_parallel.codegen.bundle import generate

    devices = arguments.devices or config.parallel.fewest_ranks
    outcome = generate(config, devices, out, dict(arguments.replace) if arguments.replace else None, arguments.force)
    meta = BundleFolder(out).meta()
    assert meta is not None
    done = {"written": "Wrote", "replaced": "Replaced", "reused": "Reused the fresh"}[outcome]
    lines = [f"{done} bundle in {out}: {', '.join(meta.files)}.", *meta.plan["notes"]]
    answer = {"outcome": outcome, "out": out, "files": list(meta.files), "signature": meta.signature}
    return answer, "\n".join([*lines, f"Train with model.generated={out}, on {devices} ranks."])


def _check(config: RunConfig, out: str, arguments: argparse.Namespace) -> Answer:
    from hyper_parallel.codegen.bundle import check

    replacements = dict(arguments.replace) if arguments.replace else None
    findings = check(config, arguments.devices or config.parallel.fewest_ranks, out, replacements)
    lines = [f"{kind}: {each}" for kind, found in asdict(findings).items() for each in found]
    return {"ok": findings.ok, **asdict(findings)}, "\n".join(lines) or f"The bundle in {out} is fresh."


def _clean(out: str, force: bool) -> Answer:
    removed = BundleFolder(out).clean(force)
    return {"removed": removed}, f"Removed {', '.join(removed)} from {out}." if removed else f"{out} holds no bundle."


def _replacement(text: str) -> tuple[str, str]:
    pattern, _, target = text.rpartition("=")
    if not pattern or ":" not in target:
        raise argparse.ArgumentTypeError(f"{text!r} is not like '*RMSNorm=my_layers:MyNorm'")
    return pattern, target
