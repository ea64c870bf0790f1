"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

from ascend_attn import reference
from ascend_attn.runtime import device_type

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_library_examples_give_the_reference_result():
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S))
    names = {}
    with torch.device(device_type()):
        exec(code, names)
    tensors = names["q"], names["k_cache"], names["v_cache"]
    expected = reference.paged_attention(*tensors, **names["batch"])
    assert expected.abs().sum() > 0
    torch.testing.assert_close(names["out"], expected, atol=1e-4, rtol=1e-4)


def test_the_worked_batch_prints_what_the_page_shows(capsys):
    page = (ROOT / "docs/architecture.md").read_text()
    code, shown = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", page, re.S).groups()
    with torch.device(device_type()):
        exec(code, {})
    assert capsys.readouterr().out == shown


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
