"""What the package imports: no POSIX-only module at import time, no undeclared package, no private part of the SDK."""

import ast
import re
import subprocess
import sys
from importlib.metadata import packages_distributions

from support import ROOT, build_clean_environment

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SOURCE_DIRECTORY = ROOT / "src"
SOURCE_FILES = sorted(SOURCE_DIRECTORY.rglob("*.py"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
STANDARD_LIBRARY = sys.stdlib_module_names | {"tomllib", "compression"}  # new in Python 3.11 and 3.14
# The modules are hidden from thinkbind only. The standard library and the dependencies guard their own imports
# with `sys.platform`, which does not say "win32" here.
IMPORT_WITHOUT_POSIX_MODULES = """
import builtins, importlib, sys

original_import = builtins.__import__

def import_unless_posix_only(name, globals=None, *arguments, **keywords):
    importer = (globals or {}).get("__name__", "")
    if name in ("fcntl", "termios", "resource", "pwd", "grp") and importer.startswith("thinkbind"):
        raise ModuleNotFoundError(f"{importer} imports {name}", name=name)
    return original_import(name, globals, *arguments, **keywords)

builtins.__import__ = import_unless_posix_only
for module_name in sys.argv[1:]:
    importlib.import_module(module_name)
"""


def get_module_name(file):
    return ".".join(file.relative_to(SOURCE_DIRECTORY).with_suffix("").parts).removesuffix(".__init__")


def list_imports():
    """Return (importing module, imported dotted name) for each absolute import in the source, at any depth."""
    imports = []
    for file in SOURCE_FILES:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imports += [(get_module_name(file), alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imports += [(get_module_name(file), f"{node.module}.{alias.name}") for alias in node.names]
    return imports


def parse_distribution_names(requirements):
    """Return the normalized distribution names of requirement strings."""
    return {re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower() for requirement in requirements}


def import_without_posix_modules(directory, module_names):
    command = [sys.executable, "-c", IMPORT_WITHOUT_POSIX_MODULES, *module_names]
    environment = build_clean_environment(directory)
    return subprocess.run(command, env=environment, cwd=directory, capture_output=True, text=True, timeout=300)


def test_every_module_imports_without_posix_only_modules(tmp_path):
    # The demo's agents are scripts, which send requests when they are imported.
    module_names = [name for name in map(get_module_name, SOURCE_FILES) if not name.startswith("thinkbind.demo.")]
    assert "thinkbind.client.conversation" in module_names
    result = import_without_posix_modules(tmp_path, module_names)
    assert result.returncode == 0, result.stderr


def test_import_of_a_posix_only_module_is_detected(tmp_path):
    (tmp_path / "thinkbind_example.py").write_text("import fcntl")
    assert "thinkbind_example imports fcntl" in import_without_posix_modules(tmp_path, ["thinkbind_example"]).stderr


def test_every_imported_package_is_declared():
    extras = [names for extra, names in PROJECT["optional-dependencies"].items() if extra != "dev"]
    declared = parse_distribution_names(PROJECT["dependencies"]).union(*map(parse_distribution_names, extras))
    distributions = packages_distributions()
    undeclared = set()
    for importer, name in list_imports():
        package = name.partition(".")[0]
        # Only pytest loads the plugin, so pytest is no dependency.
        is_plugin_host = package == "pytest" and importer.startswith("thinkbind.pytest_plugin")
        if package in STANDARD_LIBRARY or package == "thinkbind" or is_plugin_host:
            continue
        # A backport for another Python version is not installed, and is matched by its import name.
        if not declared & parse_distribution_names([*distributions.get(package, [package]), name]):
            undeclared.add((importer, package))
    assert undeclared == set()


def test_no_private_module_of_the_sdk_is_imported():
    sdk_imports = [(importer, name) for importer, name in list_imports() if name.partition(".")[0] == "anthropic"]
    assert sdk_imports
    assert [(importer, name) for importer, name in sdk_imports if re.search(r"\._(?!_)", name)] == []


def test_the_sdk_dependency_has_no_version_bound():
    assert "anthropic" in PROJECT["dependencies"]


def test_run_and_check_do_not_import_the_sdk(cli, tmp_path):
    (tmp_path / "anthropic.py").write_text("raise SystemExit('the SDK was imported')")
    variables = {"PYTHONPATH": str(tmp_path)}
    agent = [sys.executable, "-S", ROOT / "tests/run/agents/tiny.py"]
    for arguments in (["run", "--record", "log.jsonl", "--", *agent], ["check", "log.jsonl"]):
        result = cli(*arguments, env=variables)
        assert (result.returncode, result.stderr) == (0, "")
