"""Say whether a run fits, why, and how fast it is. It needs only the model's config.json, and no device."""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console

from hyper_parallel.auto_parallel.device_option import find_device
from hyper_parallel.cli.arguments import add_cluster_arguments, check_writable, keyword, location, read_config
from hyper_parallel.cli.files import write_output
from hyper_parallel.cli.output import figures, print_json, stdout_kept_for_json
from hyper_parallel.launch.collector import without_collector
from hyper_parallel.launch.messages import say

if TYPE_CHECKING:
    from hyper_parallel.auto_parallel import Estimate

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
        device = find_device(arguments.device, devices)
        from hyper_parallel.auto_parallel import Estimator
        from hyper_parallel.auto_parallel.page import render_page
        from hyper_parallel.auto_parallel.sapp_nd.advice import advise, advise_lora

        estimator = Estimator(config, device, arguments.engine)
        estimate = estimator.estimate(devices)
        advice = None if estimate.fits else advise(estimator, estimate.placement)
        with_lora = None if estimate.fits else advise_lora(estimator, estimate.placement)
    if arguments.html:
        write_output("--html", arguments.html, render_page(estimate))
    if arguments.json:
        print_json(
            estimate.to_dict() | {"advice": advice and asdict(advice), "with_lora": with_lora and asdict(with_lora)}
        )
        return 0
    _show(estimate)
    for each in filter(None, (advice, with_lora)):
        say(f"It would fit with {each}: {each.peak_gib:,.1f} GiB, and {each.step_s:,.3f} s a step.")
    if not (estimate.fits or advice or with_lora):
        say("No small change makes it fit. Try `hyper-parallel search`, or a shorter data.seq_len.")
    if arguments.html:
        say(f"The charts are in {arguments.html}.")
    return 0


def _show(estimate: "Estimate") -> None:
    engine = f", by {estimate.engine}" * (estimate.engine != _ENGINES[0])
    cluster = f"{estimate.devices} x {estimate.device}{engine}"
    say(f"{estimate.architecture}, {estimate.parameters:,} parameters, on {cluster}")
    say(f"{estimate.strategy}; {estimate.global_batch} rows a step\n")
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
    say("")
    for line in (*(f"auto chose {choice}" for choice in estimate.chosen), *map(str, estimate.frozen), *estimate.notes):
        say(line)
    idle = f", with the pipeline idle for {estimate.bubble_rate:.1%}" * (len(estimate.stages) > 1)
    rates = f"{estimate.tokens_per_s:,.0f} tokens a second, {estimate.mfu:.0%} MFU"
    say(f"A step takes {estimate.step_s:,.3f} s: {rates}{idle}.")
    say(estimate.verdict)
