"""Tokenize and pack the data into the cache that training reads, with no device."""

import argparse
import sys

from hyper_parallel.cli.arguments import add_config_arguments, add_json_argument, positive_integer, read_config
from hyper_parallel.cli.output import print_json, stdout_kept_for_json
from hyper_parallel.errors import ConfigError
from hyper_parallel.launch.collector import without_collector
from hyper_parallel.launch.messages import say, show_messages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--workers", type=positive_integer, metavar="N", help="processes that tokenize (default: one for each core)"
    )
    parser.add_argument(
        "--show", type=positive_integer, metavar="N", help="print the run's first N rows, with labelled tokens marked"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments)
    if config.data.streaming and not arguments.show:
        raise ConfigError("data.streaming=true has no cache to prepare. Turn it off, or look at rows with --show N.")
    with stdout_kept_for_json(arguments.json):
        with without_collector():
            from hyper_parallel.data import load_processor, load_tokenizer, prepare_data
            from hyper_parallel.data.cache.folders import cache_root
            from hyper_parallel.data.prepare import COUNTED_AS
            from hyper_parallel.data.show import CLOSE, OPEN, first_rows, marked_text
            from hyper_parallel.models.building.build import load_model_config
            from hyper_parallel.models.building.stored_adapter import with_model_settled
            from hyper_parallel.objectives import objective_for
            from hyper_parallel.objectives.base import check_declarations, data_needs

        show_messages(rank=0)
        config, objective = with_model_settled(config), objective_for(config.objective)
        check_declarations(objective)
        vocab_size = load_model_config(config.model).get_text_config(decoder=True).vocab_size
        tokenizer = load_tokenizer(config.model, config.data)
        data = prepare_data(
            config.data,
            tokenizer,
            vocab_size=vocab_size,
            seed=config.train.seed,
            workers=arguments.workers,
            processor=load_processor(config.model, config.data, tokenizer),
            towers=config.model.towers,
            **data_needs(objective),
        )
        shown = [marked_text(row, tokenizer, objective.records) for row in first_rows(data, arguments.show or 0)]

    noun = COUNTED_AS.get(objective.records)
    sources, evaluation = (
        {
            name: {"rows": len(rows), "tokens": rows.tokens, "labelled_tokens": rows.labelled_tokens}
            | ({noun: rows.records} if noun else {})
            for name, rows in sets.items()
        }
        for sets in (data.training, data.evaluation)
    )
    cache = cache_root(config.data.cache_dir)
    if arguments.json:
        keys = ("rows", "tokens", "labelled_tokens", *filter(None, [noun]))
        totals = {key: sum(source[key] for source in sources.values()) if sources else None for key in keys}
        details = {"sources": sources, "evaluation": evaluation, "notes": data.notes, "shown": shown}
        print_json(totals | data.media_counts | details | {"cache_dir": str(cache)})
        return 0

    lines = [f"Labelled tokens stand between {OPEN} and {CLOSE}."] if shown else []
    lines += [f"\n--- row {number} ---\n{text}\n" for number, text in enumerate(shown, start=1)]
    lines += [f"Data: {data.summary}", *data.notes]
    lines += [
        f"Evaluation on {name}: {f'{each[noun]:,} {noun}, ' if noun else ''}{each['tokens']:,} tokens in "
        f"{each['rows']:,} rows."
        for name, each in evaluation.items()
    ]
    lines += [f"The cache is in {cache}."] if sources else []
    say("\n".join(lines), sys.stdout)
    return 0
