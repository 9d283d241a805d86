"""Show where a model's parameters live under a strategy. It needs only the model's config.json."""

import argparse
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from hyper_parallel.cli.arguments import add_config_arguments, add_devices_argument, add_json_argument, read_config
from hyper_parallel.cli.output import figures, print_json, stdout_kept_for_json
from hyper_parallel.launch.collector import without_collector
from hyper_parallel.launch.messages import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_devices_argument(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments)
    with stdout_kept_for_json(arguments.json), without_collector():
        from hyper_parallel.blueprint import plan_for

        plan = plan_for(config, arguments.devices or config.parallel.fewest_ranks)
    as_data = plan.model_dump(mode="json")
    if arguments.json:
        print_json(as_data)
        return 0
    say(f"{plan.architecture} on {plan.world_size} devices: {plan.summary}\n")
    console = Console(width=200, highlight=False)
    columns = ["on tp", *["on ep"] * (plan.strategy.ep > 1)]
    console.print(
        _table(("parameter", "shape", "role", *columns), _parameter_lines(as_data["parameters"], len(columns)))
    )
    if plan.pipeline:
        console.print("", _table(("stage", "on rank", "blocks", "and also"), _stage_lines(as_data)))
    if plan.strategy.tp > 1:
        console.print("", _table(("boundary", "input on tp", "output on tp"), _boundary_lines(as_data["modules"])))
    if kept := _activation_lines(as_data["activations"]["blocks"]):
        console.print("", _table(("block", "recompute", "swap"), kept))
    shards = int(plan.strategy.dp_shard) * plan.strategy.cp
    experts = f", and its experts over {shards // plan.strategy.ep}" * (plan.strategy.ep > 1)
    say("\n".join([f"\nEach rank's part is sharded over {shards} ranks{experts}.", *plan.notes]))
    return 0


def _parameter_lines(parameters: Mapping[str, Any], axes: int) -> dict[str, tuple[str, ...]]:
    def line(planned: Mapping[str, Any]) -> tuple[str, ...]:
        on_tp = planned["placements"]["tp"] + ", gradient summed" * planned["has_partial_gradient"]
        role = planned["role"] + ", frozen" * (not planned["trainable"])
        return " x ".join(map(str, planned["shape"])), role, *(on_tp, planned["placements"]["ep"])[:axes]

    return {name: line(planned) for name, planned in parameters.items()}


def _stage_lines(plan: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    lines: dict[str, tuple[str, ...]] = {}
    for number, stage in enumerate(plan["pipeline"]["cuts"]["stages"]):
        others = (n for n, each in plan["parameters"].items() if not each["unit"] and number in each["stages"])
        modules = list(dict.fromkeys(".".join(name.split(".")[:-1][:4]) or name for name in others))
        blocks = _ranges(list(range(stage["start"], stage["end"]))).strip("{}")
        lines[str(number)] = str(stage["rank"]), blocks, ", ".join(modules)
    return lines


def _activation_lines(blocks: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    def text(recompute: str | list[str]) -> str:
        return recompute if isinstance(recompute, str) else ", ".join(recompute)

    lines: dict[str, tuple[str, ...]] = {name: (text(each["recompute"]), each["swap"]) for name, each in blocks.items()}
    return lines if set(lines.values()) - {("none", "none")} else {}


def _boundary_lines(modules: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    def change(spec: Mapping[str, Any], end: str) -> str:
        source, target = (next(iter(spec[f"{end}_{side}"].values()))["tp"] for side in ("src", "dst"))
        return source if source == target else f"{source} -> {target}"

    lines = {name: (change(spec, "in"), change(spec, "out")) for name, spec in modules.items()}
    return {name: line for name, line in lines.items() if "->" in "".join(line)}


def _table(headings: tuple[str, ...], lines: Mapping[str, tuple[str, ...]]) -> Table:
    """Lines that differ only in their block's number are one."""
    numbers: dict[tuple[str, str, tuple[str, ...]], list[int]] = {}
    for name, line in lines.items():
        parts = name.split(".")
        place = next((index for index, part in enumerate(parts) if part.isdecimal()), len(parts))
        found = numbers.setdefault((".".join(parts[:place]), ".".join(parts[place + 1 :]), line), [])
        found += map(int, parts[place : place + 1])
    table = figures(*headings, texts=len(headings))
    for (before, after, line), blocks in numbers.items():
        table.add_row(".".join(filter(None, (before, _ranges(blocks), after))), *line)
    return table


def _ranges(numbers: list[int]) -> str:
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    text = ",".join(
        str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)
    )
    return f"{{{text}}}" if len(numbers) > 1 else text
