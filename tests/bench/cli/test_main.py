"""Mistakes get a short message, before any work."""

import subprocess
import sys

import pytest

from ascend_attn_bench.cli import COMMANDS, main


def status(words):
    try:
        return main(words)
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bnech", "invalid choice: 'bnech'"),
        ("bench --jsno x", "unrecognized arguments: --jsno"),
        ("bench --model qwen3-8", "Did you mean qwen3-8b?"),
        ("bench --tp 0", "'0' is not a positive number"),
        ("bench --only decod", "no workload matches 'decod'"),
        ("bench --head-dim 520", "from 1 to 512"),
        ("bench --context 4 --queries 8", "4 tokens cannot hold 8"),
        ("bench --context 999M", "context of at most"),
        ("bench --softcap -1", "softcap"),
        ("bench --json missing/out.json", "'missing' does not exist"),
        ("bench --json .", "is a folder"),
        ("bench --plot out.txt", "must end in one of"),
        ("bench --only write --plot out.png", "none is chosen"),
        ("check --model .", "config.json"),
        ("check --model bert-base --only write", "none of these layers"),
        ("tune --tp 3", "cannot be divided among 3 ranks"),
    ],
)
def test_a_mistake_is_named(line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert status(line.split()) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    assert status([command, "--help"]) == 0
    assert f"usage: ascend-attn {command}" in capsys.readouterr().out


def test_without_torch_there_is_help_and_a_remedy():
    program = "import sys; sys.modules['torch'] = None; import ascend_attn_bench.__main__"

    def run(*words):
        command = [sys.executable, "-c", program, *words]
        return subprocess.run(command, capture_output=True, text=True)

    assert "doctor" in run().stdout
    error = run("bench").stderr
    assert "torch" in error and "run `ascend-attn doctor`" in error and "Traceback" not in error
