"""Rank the strategies that fit. Keys that the config sets stay as they are."""

import argparse
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console

from hyper_parallel.auto_parallel.device_option import find_device
from hyper_parallel.cli.arguments import add_cluster_arguments, check_writable, location, positive_integer, read_config
from hyper_parallel.cli.files import write_output
from hyper_parallel.cli.output import figures, print_json, stdout_kept_for_json
from hyper_parallel.config.yaml_text import format_yaml
from hyper_parallel.launch.collector import without_collector
from hyper_parallel.launch.messages import say

if TYPE_CHECKING:
    from hyper_parallel.auto_parallel import Ranking

_NO_NUMBER = "More devices do not help. Leave more keys unset, or shorten data.seq_len."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_arguments(parser)
    parser.add_argument("--top", type=positive_integer, default=10, metavar="N", help="how many to list (default: 10)")
    parser.add_argument("--write", type=location, metavar="FILE", help="save the config with the best, for `train`")


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments)
    devices = arguments.devices or config.parallel.fewest_ranks
    check_writable("--write", arguments.write)
    with stdout_kept_for_json(arguments.json), without_collector():
        device = find_device(arguments.device, devices)
        from hyper_parallel.auto_parallel import search

        ranking = search(config, devices, device, arguments.top)
    if arguments.write and ranking.candidates:
        best = read_config(argparse.Namespace(settings=[*arguments.settings, *ranking.candidates[0].overrides]))
        write_output("--write", arguments.write, format_yaml(best.model_dump(mode="json", exclude_unset=True)))
    for note in () if arguments.json else ranking.notes:
        say(note)
    if arguments.json:
        print_json(asdict(ranking))
    elif ranking.candidates:
        _show(ranking)
        if arguments.write:
            say(f"Its config is in {arguments.write}, for {devices} ranks.")
    else:
        more = f"{ranking.devices_needed} devices would do." if ranking.devices_needed else _NO_NUMBER
        say(f"Nothing fits in {ranking.budget_gib:,.4g} GiB on {devices} x {device.name}. {more}")
    return 0 if ranking.candidates else 1


def _show(ranking: "Ranking") -> None:
    say(
        f"The fastest that fit in {ranking.budget_gib:,.4g} GiB with headroom, at {ranking.global_batch} rows a step:\n"
    )
    table = figures("", "strategy", "GiB", "s a step", "tokens/s", texts=2)
    for number, each in enumerate(ranking.candidates, 1):
        table.add_row(
            str(number), each.summary, f"{each.peak_gib:,.2f}", f"{each.step_s:,.3f}", f"{each.tokens_per_s:,.0f}"
        )
    Console(width=200, highlight=False, markup=False).print(table)
    say(f"\nThe first is: {shlex.join(ranking.candidates[0].overrides)}")
