"""`ascend-attn doctor` on installations that are broken in the usual ways."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from ascend_attn.tiling import pipelined, tuned
from ascend_attn_bench.cli import main
from ascend_attn_bench.doctor import installation, probes
from ascend_attn_bench.workloads.models import model_layers

ROOT = Path(__file__).parents[3]


def install(site, package, version, files=None):
    """Add a distribution whose RECORD lists `files`, given as name and text."""
    record = ""
    for name, text in (files or {}).items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
        record += f"{name},,{len(text)}\n"
    info = site / f"{package.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    (info / "RECORD").write_text(record)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A healthy Ascend host, as far as metadata and the environment show."""
    install(tmp_path, "torch-npu", "2.13.0")
    install(tmp_path, "triton", "3.6.0")
    install(tmp_path, "triton-ascend", "3.6.0", {"triton/runtime/jit.py": "ascend"})
    (tmp_path / "bisheng").touch(mode=0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ASCEND_ATTN_BACKEND", " Triton ")
    for name in ("VLLM_PLUGINS", "TRITON_NPU_COMPILER_PATH"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_a_healthy_host_has_triton_under_triton_ascend(host):
    assert list(installation.problems()) == []


@pytest.mark.parametrize("damage", [lambda file: file.write_text("upstream"), Path.unlink])
def test_triton_installed_or_removed_afterwards(host, damage):
    damage(host / "triton/runtime/jit.py")
    [problem] = installation.problems()
    assert "triton/runtime/jit.py" in problem.cause
    assert "--force-reinstall --no-deps triton-ascend===3.6.0" in problem.remedy


def test_an_unsupported_vllm_ascend(host):
    install(host, "vllm-ascend", "0.23.0.post1")
    [problem] = installation.problems()
    assert "0.23.0.post1" in problem.cause
    assert problem.remedy.startswith("Install vllm-ascend 0.35")


@pytest.mark.parametrize(
    ("variable", "value", "cause", "remedy"),
    [
        ("ASCEND_HOME_PATH", "", "not sourced", "set_env.sh"),
        ("ASCEND_HOME_PATH", "/no/cann", "'/no/cann' is not a folder", "set_env.sh"),
        ("PATH", "", "bisheng", "set_env.sh"),
        ("VLLM_PLUGINS", "ascend", "omits ascend_attn", "Add ascend_attn"),
        ("VLLM_PLUGINS", "ascend, ascend_attn", "omits ascend_attn", "no spaces"),
        ("VLLM_PLUGINS", "ascend_attn", "omits ascend,", "Add ascend to"),
        ("ASCEND_ATTN_BACKEND", "trition", "'trition'", "'triton'"),
    ],
)
def test_a_wrong_environment(host, monkeypatch, variable, value, cause, remedy):
    monkeypatch.setenv(variable, value)
    [problem] = installation.problems()
    assert cause in problem.cause
    assert remedy in problem.remedy


@pytest.mark.parametrize(
    ("torch", "report"),
    [
        (None, "No module named 'torch'"),
        ("raise OSError('libhccl.so: cannot open')", "libhccl.so: cannot open"),
        ("import os; os.kill(os.getpid(), 9)", "crashed (Killed)"),
    ],
)
def test_torch_missing_or_broken(tmp_path, torch, report):
    install(tmp_path, "ascend-attn", "0.1.0")
    install(tmp_path, "vllm", "0.35.0")
    if torch:
        install(tmp_path, "torch", "2.13.0", {"torch/__init__.py": torch})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    path = [tmp_path, ROOT / "bench", ROOT / "backend", ROOT / "kernels"]
    doctor = "from ascend_attn_bench.cli import main; raise SystemExit(main(['doctor']))"
    result = subprocess.run(
        [tmp_path / "bare/bin/python", "-c", doctor],
        env={"PYTHONPATH": os.pathsep.join(map(str, path))},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (1, "")
    assert "does not load" in result.stdout
    assert result.stdout.count(report) == 2  # once for the kernels, once for vLLM


def test_an_import_that_hangs(tmp_path, monkeypatch):
    install(tmp_path, "torch", "2.13.0", {"torch/__init__.py": "import time; time.sleep(60)"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(probes, "SECONDS", 1)
    assert probes.ask("device") == probes.Reply("no answer in 1 seconds")


def test_this_installation_and_a_model_with_tuned_tiles(tmp_path, monkeypatch, capsys):
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 8, "dtype": "float16"}
    transformers.Qwen3Config(**sizes, architectures=["Qwen3ForCausalLM"]).save_pretrained(tmp_path)
    [layer] = model_layers(str(tmp_path), tp=2)  # as `tune` reads it
    monkeypatch.setenv(tuned.VARIABLE, str(tmp_path / "tiles.json"))
    tiling = replace(pipelined.built_in(layer.geometry), span=2)
    tuned.save(tuned.default_path(), {("910B3", layer.geometry): tiling})
    monkeypatch.setenv("ASCEND_ATTN_BACKEND", "triton")
    for name in ("VLLM_PLUGINS", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    status = main(["doctor", "--model", str(tmp_path), "--tp", "2"])
    report = capsys.readouterr().out
    assert status == 0, report
    assert "2 layers      taken: 16/4x128 float16, with tuned tiles" in report
    assert "backend         ascend_attn_vllm." in report


def test_a_refused_layer_is_a_problem(host, capsys, monkeypatch):
    replies = {"layers": '[["2 layers", "refused", "head size 520"]]'}
    answer = lambda question, *_: probes.Reply(replies.get(question, "ascend_attn_vllm.X"), True)  # noqa: E731
    monkeypatch.setattr(probes, "ask", answer)
    assert main(["doctor", "--model", str(host)]) == 1
    assert "refused: head size 520" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--tp 2", "--dtype half", "--model qwen3-8b"])
def test_flags_with_no_real_model_are_a_quick_error(flags, capsys):
    assert main(["doctor", *flags.split()]) == 2
    assert "model" in capsys.readouterr().err


def test_another_build_of_the_compiler_is_named(host, capsys, monkeypatch):
    monkeypatch.setattr(probes, "ask", lambda _: probes.Reply("ascend_attn_vllm.Backend", True))
    assert main(["doctor"]) == 0
    assert "triton-ascend is 3.6.0, but" in capsys.readouterr().out


def test_the_compiler_that_the_gate_runs_gets_no_note(monkeypatch):
    assert f'"triton-ascend=={installation.COMPILER}"' in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr(installation, "version", lambda _: installation.COMPILER)
    assert list(installation.notes()) == []
