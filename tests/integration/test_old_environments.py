"""thinkbind in new virtual environments that hold an old SDK and an old pytest. pip needs a package registry."""

import os
import subprocess
import sys
import venv

import pytest
from support import ROOT, build_clean_environment

pytestmark = pytest.mark.integration

REQUIREMENTS = {
    "anthropic0-pytest7.4.4-pluggy1.0": ["anthropic<1", "pytest==7.4.4", "pluggy==1.0.0"],
    # The SDK depends on anyio, whose own pytest plugin crashes pytest 6 in current versions, also without thinkbind.
    "anthropic1-pytest6.2.5": ["anthropic==1.*", "pytest==6.2.5", "anyio==4.12.*"],
}
FIXTURE_SUITE = """
import contextlib
import anthropic

def run_conversation(*systems):
    client = anthropic.Anthropic()
    messages = []
    for system in systems:
        messages.append({"role": "user", "content": "Go on."})
        reply = client.messages.create(model="claude-fable-5-1", max_tokens=1000, system=system, messages=messages)
        messages.append({"role": "assistant", "content": reply.content})

def test_refused(thinkbind):
    run_conversation("a", "b")

def test_swallowed(thinkbind):
    with contextlib.suppress(anthropic.BadRequestError):
        run_conversation("a", "b")

def test_clean(thinkbind):
    run_conversation("a", "a")
"""


def install_packages(directory, *requirements):
    """Install with the user's pip configuration, and return the `name==version` lines of the whole environment."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pip = [directory / "bin/python", "-m", "pip"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *requirements], env=variables, check=True)
    return set(subprocess.check_output([*pip, "freeze"], env=variables, text=True).splitlines())


@pytest.fixture(scope="module", params=REQUIREMENTS)
def environment(request, tmp_path_factory):
    """The directory of a virtual environment, and its packages before and after thinkbind was installed."""
    if sys.version_info >= (3, 14):
        pytest.skip("these pytest versions do not run on Python 3.14")
    directory = tmp_path_factory.mktemp("venv")
    venv.create(directory, with_pip=True, symlinks=True)
    before = install_packages(directory, *REQUIREMENTS[request.param])
    after = install_packages(directory, ROOT)
    return directory, before, after


@pytest.fixture
def run_program(environment, tmp_path):
    """A function that runs a program of the virtual environment in `tmp_path`."""

    def run_program(name, *arguments):
        command = [environment[0] / "bin" / name, *arguments]
        variables = build_clean_environment(tmp_path)
        return subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return run_program


def test_installation_changes_no_installed_package(environment):
    _, before, after = environment
    assert before < after


def test_unrelated_test_passes(run_program, tmp_path):
    (tmp_path / "test_unrelated.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
    result = run_program("pytest")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "thinkbind-" in result.stdout, "the plugin was not loaded"
    assert "1 passed" in result.stdout


def test_fixture_fails_only_the_tests_with_an_edit(run_program, tmp_path):
    (tmp_path / "test_agent.py").write_text(FIXTURE_SUITE)
    result = run_program("pytest", "-rp")
    assert "2 failed, 1 passed" in result.stdout, result.stdout + result.stderr
    assert "PASSED test_agent.py::test_clean" in result.stdout
    assert result.stdout.count("error[system_rerendered]") == 2
    assert "sent by: test_agent.py:10 in run_conversation" in result.stdout


def test_demo_exits_0(run_program):
    result = run_program("thinkbind", "demo")
    assert result.returncode == 0, result.stdout + result.stderr
