"""`Guard` and `Conversation` name the SDK version that they need. A stub package stands for the installed SDK."""

import subprocess
import sys

import pytest
from support import build_clean_environment


def run_with_sdk(directory, sdk_source, code):
    """Run `code` in a new interpreter whose `anthropic` module has `sdk_source`."""
    (directory / "anthropic.py").write_text(sdk_source)
    environment = build_clean_environment(directory)
    return subprocess.run([sys.executable, "-c", code], cwd=directory, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("statement", "version"),
    [
        ("from thinkbind import Guard", "0.40.0"),
        ("from thinkbind import Conversation", "1.17.0"),
        ("from thinkbind import AsyncConversation", "0.125.0"),
        ("from thinkbind.client.guard import Guard", "1.0.0b1"),
    ],
)
def test_import_with_an_old_sdk_names_both_versions(tmp_path, statement, version):
    process = run_with_sdk(tmp_path, f"__version__ = {version!r}", statement)
    assert f"need anthropic 2.0.0 or later, but anthropic {version} is installed" in process.stderr.splitlines()[-1]


def test_import_with_a_broken_sdk_names_the_cause(tmp_path):
    process = run_with_sdk(tmp_path, "import absent_dependency", "from thinkbind import Guard")
    assert "cannot be imported (No module named 'absent_dependency')" in process.stderr.splitlines()[-1]


def test_old_sdk_error_is_an_import_error_and_other_exports_still_import(tmp_path):
    code = """
from thinkbind import Dropped, ThinkbindError
try:
    from thinkbind import Guard
except ImportError as error:
    print(isinstance(error, ThinkbindError))
"""
    assert run_with_sdk(tmp_path, "__version__ = '0.40.0'", code).stdout == "True\n"
