"""Saving tuned tiles loses nothing."""

from concurrent.futures import ThreadPoolExecutor

from ascend_attn.tiling import tuned
from ascend_attn.tiling.tiling import Tiling
from tests.kernels.support import small


def entry(heads):
    return {("910B3", small(heads, 1)): Tiling(16, (16,), 16, 16)}


def test_saves_at_the_same_time_all_land(tmp_path):
    path = tmp_path / "tiles.json"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda heads: tuned.save(path, entry(heads)), range(1, 41)))
    assert sorted(geometry.q_heads for _, geometry, _ in tuned.load(path)) == list(range(1, 41))


def test_a_linked_file_keeps_its_link_and_its_permissions(tmp_path):
    link, target = tmp_path / "tiles.json", tmp_path / "fleet" / "tiles.json"
    tuned.save(target, entry(1))
    target.chmod(0o640)
    link.symlink_to(target)
    tuned.save(link, entry(2))
    assert link.is_symlink()
    assert {key[:2]: tiling for key, tiling in tuned.load(target).items()} == entry(1) | entry(2)
    assert target.stat().st_mode & 0o777 == 0o640


def test_each_save_is_seen_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv(tuned.VARIABLE, str(tmp_path / "tiles.json"))
    for heads in range(1, 9):
        tuned.save(tmp_path / "tiles.json", entry(heads))
        assert len(tuned.in_use()) == heads
