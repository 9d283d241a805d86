import re
import subprocess

import pytest

CASES = """
import pytest

@pytest.mark.parametrize("case", range(21))
@pytest.mark.one_case_in(3)
def test_many(case): pass
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeini("[pytest]\nmarkers = one_case_in")
    pytester.makepyfile(test_cases=CASES)

    def run(*arguments):
        printed = pytester.runpytest_inprocess("-p", "tests.support.sampling", "-q", "-rp", *arguments).stdout.str()
        return set(map(int, re.findall(r"PASSED \S+\[(\d+)\]", printed))), re.findall(r"--sample=\w*", printed)

    return run


def commit(message):
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["commit", "--allow-empty", "--message", message]):
        subprocess.run(["git", *settings, *arguments], check=True, capture_output=True, timeout=60)


def test_the_sample_moves_with_the_commit_and_what_is_printed_repeats_it(run):
    samples = []
    for message in "abc":
        commit(message)
        samples.append(run())
    assert [len(cases) for cases, _ in samples] == [7, 7, 7]
    assert len({frozenset(cases) for cases, _ in samples}) > 1
    assert run(*samples[0][1]) == samples[0]


def test_a_single_case_runs_in_some_samples_and_whenever_its_file_is_named(run, pytester):
    pytester.makepyfile(test_cases=CASES.replace("range(21)", "[0]"))
    counts = [len(run(f"--sample={word}")[0]) for word in "abcdefgh"]
    assert set(counts) == {0, 1}
    assert run(f"--sample={'abcdefgh'[counts.index(0)]}", "test_cases.py")[0] == {0}


def test_all_cases_run_on_request_and_so_does_one_that_is_named(run):
    assert run("--all-cases") == (set(range(21)), [])
    assert run("test_cases.py::test_many[4]")[0] == {4}
