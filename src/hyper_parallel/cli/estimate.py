"""Say whether a run fits, why, and how fast it is. It needs only the model's config.json, and no device."""

import argparse
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.console import Console

from hyper_parallel.auto_parallel.device_option import find_device
from hyper_parallel.cli.arguments import add_cluster_arguments, check_writable, keyword, location, read_config
from hyper_parallel.cli.files import write_output
from hyper_parallel.cli.output import figures, print_json, stdout_kept_for_json
from hyper_parallel.config.cuda_graphs import GRAPH_KEEPS_ALL_ON_CARD
from hyper_parallel.launch.collector import without_collector
from hyper_parallel.launch.messages import say

if TYPE_CHECKING:
    from hyper_parallel.auto_parallel import Device, Estimate, Estimator
    from hyper_parallel.config import RunConfig

    Answer = tuple[Estimate, dict[str, Any], list[str]]
    """With more keys for its JSON, and more lines for people."""

_ENGINES = ("hyper_parallel", "fsdp2", "megatron", "plain")
_MOST_STAGES_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_arguments(parser)
    parser.add_argument(
        "--engine",
        type=keyword(_ENGINES),
        choices=_ENGINES,
        default=_ENGINES[0],
        help="whose run to price (default: ours)",
    )
    parser.add_argument("--html", type=location, metavar="FILE", help="also write a page with charts")


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments)
    devices = arguments.devices or config.parallel.fewest_ranks
    check_writable("--html", arguments.html)
    with stdout_kept_for_json(arguments.json), without_collector():
        device = find_device(arguments.device, devices, arguments.host_memory)
        from hyper_parallel.auto_parallel.page import render_page
        from hyper_parallel.auto_parallel.run_length import read_data
        from hyper_parallel.auto_parallel.sapp_nd.hours import duration, run_hours

        data = read_data(config) if arguments.read_data else None
        if arguments.longest_row:
            estimate, more, lines = _longest_row(config, devices, device, arguments.engine)
        else:
            estimate, more, lines = _with_advice(config, devices, device, arguments.engine, bool(arguments.html))
        more["hours"] = run_hours(estimate.placement, data)
    if arguments.html:
        write_output("--html", arguments.html, render_page(estimate, lines, more["hours"]))
    if estimate.fits and more["hours"]:
        lines.append(f"The whole run takes {duration(more['hours'])}.")
    elif estimate.fits and config.data.train and not config.data.streaming:
        lines.append("--read-data gives the whole run's time.")
    if arguments.json:
        print_json(estimate.to_dict() | {"advice": None, "with_host_gib": None, "with_lora": None} | more)
        return 0
    _show(estimate)
    for line in lines:
        say(line)
    if arguments.html:
        say(f"The charts are in {arguments.html}.")
    return 0


def _with_advice(config: "RunConfig", devices: int, device: "Device", engine: str, seeks_speed: bool) -> "Answer":
    from hyper_parallel.auto_parallel import Estimator
    from hyper_parallel.auto_parallel.sapp_nd.advice import advise, advise_host, advise_lora

    estimator = Estimator(config, device, engine)
    if (estimate := estimator.estimate(devices)).fits:
        return estimate, {}, _improvements(estimator, estimate) if seeks_speed else []
    ways = {"advice": advise(estimator, estimate.placement), "with_lora": advise_lora(estimator, estimate.placement)}
    lines = [
        f"It would fit with {each}: {each.peak_gib:,.1f} GiB, and {each.step_s:,.3f} s a step."
        for each in filter(None, ways.values())
    ]
    if host_gib := advise_host(estimator, estimate.placement):
        lines.append(f"It would fit with {host_gib:,} GiB on each host. If yours have that, say so with --host-memory.")
    lines = lines or ["No small change makes it fit. Try `hyper-parallel search`, or --longest-row."]
    lines += [GRAPH_KEEPS_ALL_ON_CARD] * (config.train.cuda_graphs is True)
    more = {key: each and asdict(each) for key, each in ways.items()} | {"with_host_gib": host_gib}
    return estimate, more, lines


def _improvements(estimator: "Estimator", estimate: "Estimate") -> list[str]:
    from hyper_parallel.auto_parallel.sapp_nd.advice import advise
    from hyper_parallel.auto_parallel.sapp_nd.speedups import NOTABLE_GAIN, speedups

    if not estimate.has_headroom and (safer := advise(estimator, estimate.placement)):
        return [f"It would have headroom with {safer}: {safer.peak_gib:,.1f} GiB, and {safer.step_s:,.3f} s a step."]
    lines = [
        f"{' '.join(each.overrides)} is {estimate.step_s / each.step_s:.2f} times as fast: "
        f"{each.step_s:,.3f} s a step, in {each.peak_gib:,.1f} GiB."
        for each in speedups(estimator, estimate.placement)
    ]
    return lines or [f"No single change gains {NOTABLE_GAIN - 1:.0%}. `hyper-parallel search` tries several at once."]


def _longest_row(config: "RunConfig", devices: int, device: "Device", engine: str) -> "Answer":
    from hyper_parallel.auto_parallel import longest_row

    found = longest_row(config, devices, device, engine)
    settings = [f"Its settings are: {shlex.join(found.overrides)}"] * bool(found.seq_len)
    return found.estimate, {"longest_row": found.to_dict()}, [str(found), *settings]


def _show(estimate: "Estimate") -> None:
    from hyper_parallel.auto_parallel.sapp_nd.estimator import chosen_values, in_short

    engine = f", by {estimate.engine}" * (estimate.engine != _ENGINES[0])
    cluster = f"{estimate.devices} x {estimate.device}{engine}"
    say(f"{estimate.architecture}, {estimate.parameters:,} parameters, on {cluster}")
    say(f"{estimate.strategy}; {estimate.global_batch} row{'s' * (estimate.global_batch > 1)} a step\n")
    console, fullest = Console(width=120, highlight=False, markup=False), estimate.fullest
    whose = f"stage {fullest.stage}" if len(estimate.stages) > 1 else "a rank"
    table = figures(f"GiB on {whose}", "type", "at the peak", "at most", texts=2)
    for term, (at_peak, most) in estimate.by_term_gib().items():
        if most >= estimate.peak_gib / 2000:
            table.add_row(term, term.type, f"{at_peak:,.2f}", f"{most:,.2f}")
    console.print(table)
    if len(estimate.stages) > 1:
        table = figures("stage", "its peak is in the", "blocks", "GiB", texts=2)
        shown = {*range(_MOST_STAGES_SHOWN - 2), fullest.stage, len(estimate.stages) - 2, len(estimate.stages) - 1}
        for stage in (stage for stage in estimate.stages if stage.stage in shown):
            table.add_row(str(stage.stage), stage.peak_moment, str(stage.blocks), f"{stage.peak_gib:,.2f}")
        console.print("", table)
    if host := estimate.host:
        table = figures(f"GiB on a host, for {host.ranks} rank{'s' * (host.ranks > 1)}", "at the peak", texts=1)
        for name, size in host.by_term_gib.items():
            if size >= host.peak_gib / 2000:
                table.add_row(name, f"{size:,.2f}")
        table.add_row(f"in all, of {host.budget_gib:,.0f}", f"{host.peak_gib:,.2f}")
        console.print("", table)
    say("")
    chosen = in_short(chosen_values(estimate.placement))
    for line in (*(f"auto chose {choice}" for choice in chosen), *map(str, estimate.frozen), *estimate.notes):
        say(line)
    rates = f"{estimate.tokens_per_s:,.0f} tokens a second, {estimate.mfu:.0%} MFU"
    say(f"A step takes {estimate.step_s:,.3f} s: {rates}.")
    say(f"It is {estimate.placement.split}.")
    say(estimate.verdict)
