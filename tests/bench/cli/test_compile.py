"""`ascend-attn compile`, as a user runs it."""

import re

import pytest

from ascend_attn_bench.cli import compile as command
from ascend_attn_bench.cli import main
from tests.bench.compiler.sample_kernels import attention, copy

SHAPE = ["--model", "qwen3-8b", "--tp", "2"]  # other tests compile it too


def test_it_shows_the_buffers_of_a_model_and_saves_its_programs(capsys, tmp_path):
    assert main(["compile", *SHAPE, "--chip", "910b3", "--dump", str(tmp_path / "new")]) == 0
    shown = capsys.readouterr().out
    cells = r"16/4x128 +910B3 +attend_kernel +ok +(\d+) of 192 +(\d+) +(\d+) +(\d+)\n"
    row = re.search(cells, shown)
    assert 0 < int(row[4]) <= int(row[1]) <= 192
    assert 0 < int(row[2]) <= 512
    variants = len(list((tmp_path / "new").glob("*.mlir")))
    assert f"{variants} of {variants} kernel variants passed" in shown
    assert "write_kernel" in shown


def test_any_finding_fails_it_and_the_other_kernels_are_still_shown(capsys, monkeypatch):
    launches = [attention(rows=256), attention(rows=15), attention(no_such_option=1), copy()]
    monkeypatch.setattr(command, "variants_of", lambda *_, **__: launches)
    assert main(["compile", *SHAPE, "--chip", "910B3"]) == 1
    shown = capsys.readouterr().out
    for kind in ("overflow: ub needs", "idle vector unit", "rejected"):
        assert f"FAILED _attend for 16/4x128 on 910B3: {kind}" in shown
    assert "1 of 4 kernel variants passed" in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--chip", "310P"], "unknown chip '310P': choose one of 910B2"),
        (["--chip", "A3", "--kv-dtype", "fp8"], "A3 has no FP8"),
        (["--model", "qwen2.5-7b", "--tp", "8"], "cannot be divided among 8 ranks"),
        (["--head-dim", "520"], "from 1 to 512"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, message, capsys, tmp_path):
    assert main(["compile", *flags, "--dump", str(tmp_path / "new")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
