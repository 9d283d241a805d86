"""Runs a sample of the cases of each test that is marked `one_case_in`. Every commit draws another."""

import random
import subprocess
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="also run the cases that one_case_in leaves out")
    parser.addoption("--sample", help="which cases one_case_in keeps: any word (default: the commit)")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # a commit may be made while the workers start
        config.option.sample = config.workerinput["sample"]
    elif config.option.sample is None:
        config.option.sample = commit_of(config.rootpath)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["sample"] = node.config.option.sample


def pytest_collection_modifyitems(config, items):
    cases = defaultdict(list)
    for item in () if config.option.all_cases else items:
        if marker := item.get_closest_marker("one_case_in"):
            cases[item.nodeid.partition("[")[0], marker.args[0]].append(item)
    left_out, fewest = set(), int(bool(config.option.file_or_dir or config.option.keyword))
    for (test, one_in), own in cases.items():
        left_out |= set(own) - set(sample_of(own, one_in, f"{config.option.sample} {test}", fewest))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(terminalreporter, config):
    if not config.option.all_cases:
        terminalreporter.write_line(f"To run the same sample of cases again: --sample={config.option.sample}")


def sample_of(cases, one_in, seed, fewest):
    """At random, since every n-th case of a cross product may have the same value on one of its axes.

    Their number is rounded at random too, so a slow test with a single case runs at one commit in `one_in`.
    """
    draws = random.Random(seed)
    return draws.sample(cases, max(fewest, int(len(cases) / one_in + draws.random())))


def commit_of(folder):
    """Empty outside a clone."""
    done = subprocess.run("git rev-parse --short HEAD", shell=True, cwd=folder, capture_output=True, text=True)
    return done.stdout.strip()
