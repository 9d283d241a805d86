"""The tests that `make test-oldest` skips, and why. With the pinned libraries, none of these is skipped."""

import re
from importlib.metadata import version

import pytest
from packaging.version import Version

SHARES_BY_NUMBER = "shares Gemma 4's keys by the layer's number"
# The library, a release that is known to do, a pattern for the tests' ids, and what an older release does.
NEEDS = [
    ("trl", "1.0", "test_beside_trl|test_preferences_against_trl", "has other losses, so it is no oracle"),
    ("trl", "1.0", "test_published_templates", "ships no chat templates"),
    ("transformers", "5.15", "nemotron_h|zamba2", "has a wrong scan, which is refused"),
    ("transformers", "5.26", r"image.*gemma4(?!_moe)", "is refused with images"),
    (
        "transformers",
        "5.27",
        "image.*(gemma[34]|be_honoured|feels_the_pixels)",
        "lets an image see past the tiny sliding window",
    ),
    ("transformers", "5.26", "wrapped_model_matches.*gemma4.*-sp", "reads the pad token's embedding directly"),
    ("transformers", "5.8", "estimated.*gemma4|what_later_blocks_read|what_crosses_each_cut", SHARES_BY_NUMBER),
    ("transformers", "5.8", r"test_side_inputs.*(split_tensors.*True|\[sp\]|all_axes)", SHARES_BY_NUMBER),
    ("transformers", "5.27", "image.*smolvlm", "needs torchvision for that processor"),
    ("transformers", "5.27", "kimi_linear|[zZ]aya", "lacks that model"),
    ("transformers", "5.27", "also_serves_inside_another_block", "has a Zamba that is refused under tp"),
    ("transformers", "5.27", "(ring|ulysses|cp).*glm_moe_dsa", "is refused under cp"),
    ("transformers", "5.27", "a_routers_near_ties|error_of_a_tenth.*mixtral-cp", "has a balance loss that cp refuses"),
    ("torch", "2.13", "compiled_under_each_axis.*llama-strategy0", "cuts a block's graph under fp8 with sp"),
    ("peft", "0.18.2", "adapters_that_transformers_has_added", "is refused by transformers"),
    ("peft", "0.22", r"test_adapter_names.*w1", "does not follow the old names of fused experts"),
    ("peft", "0.22", "an_input_that_nobody_reads_is_named", "names token_type_ids in its own forward"),
    ("datasets", "5.0", "string_view", "cannot hold that type"),
    ("numpy", "2.0", "a_trainer_goes_on_from_its_checkpoint", "cannot read the random state that numpy 2 stored"),
]


def is_before(library, release):
    return Version(version(library)) < Version(release)


def pytest_ignore_collect(collection_path):
    return (collection_path.name == "test_templates.py" and is_before("trl", "1.0")) or None


def pytest_collection_modifyitems(items):
    for library, release, pattern, reason in NEEDS:
        for item in items if is_before(library, release) else ():
            if re.search(pattern, item.nodeid) and "test_old_releases" not in item.nodeid:
                item.add_marker(pytest.mark.skip(reason=f"{library} {version(library)} {reason}"))
