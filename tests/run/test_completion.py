"""Shell completion, set up in real shells with the commands of docs/run.md."""

import os
import re
import shutil
import subprocess

import pytest
from support import ROOT, build_clean_environment

SETUP_COMMANDS = dict(re.findall(r"^\| (bash|zsh|fish) \|.*\| `(.*)` \|$", (ROOT / "docs/run.md").read_text(), re.M))
# Each script runs the setup command, and prints the candidates for the command line in $LINE, one on each line.
SCRIPTS = {
    # Readline completes file names itself, once the completion function has called `compopt -o default`.
    "bash": """
        SETUP
        compopt() { [ "$2" = default ] && compgen -f -- "${COMP_WORDS[COMP_CWORD]}"; }
        COMP_WORDS=($LINE)
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $(complete -p thinkbind | grep -o '_thinkbind[a-z_]*') thinkbind
        printf '%s\\n' "${COMPREPLY[@]}"
    """,
    # zsh completes only in its line editor, so this types the line, a tab and a return into an interactive zsh.
    "zsh": """
        cat > .zshrc <<'END'
            autoload -U compinit && compinit -u
            SETUP
            save_word() { print -r -- ${${=BUFFER}[-1]} > completed; kill -KILL $$ }
            zle -N accept-line save_word
            PS1=ready
END
        zmodload zsh/zpty
        zpty editor zsh -d -i
        zpty -r editor output '*ready*'
        zpty -w editor "$LINE"$'\\t'
        zpty -r editor > /dev/null
        cat completed
    """,
    "fish": "SETUP; complete --do-complete $LINE | cut -f1",
}


@pytest.mark.parametrize("shell", SCRIPTS)
@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("thinkbind ch", "check"),
        ("thinkbind keys ro", "rotate"),
        ("thinkbind run --kee", "--keep-going"),
        ("thinkbind check --format ju", "junit"),
        ("thinkbind check --allow tail", "tail_kept"),
        ("thinkbind explain tail", "tail_kept"),
        ("thinkbind check age", "agent.jsonl"),
        ("thinkbind run -- cat age", "agent.jsonl"),
    ],
)
def test_shell_completes_the_last_word(tmp_path, shell, command_line, expected):
    if shutil.which(shell) is None:
        pytest.skip(f"{shell} is not on PATH")
    (tmp_path / "agent.jsonl").touch()
    script = SCRIPTS[shell].replace("SETUP", SETUP_COMMANDS[shell].replace(r"\|", "|"))
    environment = build_clean_environment(tmp_path, LINE=command_line, TERM="xterm")
    result = subprocess.run(
        [shell, "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert result.stdout.split() == [expected], result.stderr


@pytest.mark.parametrize("shell", SCRIPTS)
def test_completion_script_is_printed_without_the_shell(cli, shell):
    result = cli(env={"_THINKBIND_COMPLETE": f"{shell}_source"})
    assert result.returncode == 0
    assert f"_THINKBIND_COMPLETE={shell}_complete" in result.stdout


def test_unknown_shell_is_a_usage_error(cli):
    result = cli(env={"_THINKBIND_COMPLETE": "csh_source"})
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "_THINKBIND_COMPLETE=csh_source: expected bash_source" in result.stderr


def test_closed_pipe_during_completion_exits_141(cli):
    reader, writer = os.pipe()
    os.close(reader)
    variables = {"_THINKBIND_COMPLETE": "zsh_source"}
    result = cli(env=variables, capture_output=False, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")
