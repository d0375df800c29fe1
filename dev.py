"""Run thinkbind, its tests or its linters from a fresh clone. Every command creates or updates `.venv` if needed.

python3 dev.py test [PYTEST OPTIONS]            run all tests except the integration tests
python3 dev.py test --quick [PYTEST OPTIONS]    run the quick subset
python3 dev.py lint                             run ruff, mypy and import-linter
python3 dev.py ARGUMENTS...                     run thinkbind ARGUMENTS...
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
LINT_COMMANDS = [
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy"],
    ["lint-imports", "--no-logo"],
]


def install_project(extras: str) -> None:
    """Install thinkbind with `extras` into `.venv`, unless pyproject.toml is unchanged since the last install."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = VENV / f"installed{extras}"
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Setting up {VENV} ...", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True, symlinks=True)
    if subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}{extras}"], stdout=sys.stderr):
        sys.exit("dev.py: pip could not install thinkbind; its messages are above")
    stamp.write_text(digest)


def run_tests(options: list[str]) -> None:
    """Replace this process with pytest. `--quick` deselects the slow tests; other `options` go to pytest."""
    install_project("[dev]")
    selection = ["-m", "not slow and not integration"] if "--quick" in options else []
    pytest_options = [option for option in options if option != "--quick"]
    os.chdir(ROOT)
    os.execv(PYTHON, [PYTHON, "-m", "pytest", "-n", "auto", *selection, *pytest_options])


def run_linters() -> None:
    """Run every command in `LINT_COMMANDS`, then exit with status 1 if any of them failed."""
    install_project("[dev]")
    failed = []
    for program, *arguments in LINT_COMMANDS:
        if subprocess.call([VENV / "bin" / program, *arguments], cwd=ROOT):
            failed.append(" ".join([program, *arguments]))
    if failed:
        sys.exit(f"dev.py: these checks failed: {'; '.join(failed)}")


def main(arguments: list[str]) -> None:
    """Run the command that `arguments` names."""
    if arguments[:1] == ["test"]:
        run_tests(arguments[1:])
    elif arguments == ["lint"]:
        run_linters()
    elif arguments[:1] == ["lint"]:
        sys.exit(f"dev.py: lint takes no arguments, but got {arguments[1]!r}")
    else:
        install_project("")
        os.execv(PYTHON, [PYTHON, "-m", "thinkbind", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
