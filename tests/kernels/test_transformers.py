"""Models of transformers give the same results with our attention as with their own."""

import pytest
import torch

from tests.kernels.support import DEVICE

transformers = pytest.importorskip("transformers")

import ascend_attn.transformers  # noqa: E402
from tests.backend.cpu.models import SIZES, TOLERANCE  # noqa: E402

pytestmark = pytest.mark.usefixtures("automatic")
FAMILIES = {
    "Llama": {},
    "Gemma2": {"sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "GptOss": {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def pair(architecture, **config):
    kind, models = getattr(transformers, architecture), []
    for name in "eager", "ascend_attn":
        torch.manual_seed(0)
        sizes = SIZES | config | {"head_dim": 16, "attn_implementation": name}
        models.append(kind(kind.config_class(**sizes)).eval().to(DEVICE))
    return models


def padded(side):
    mask = (torch.arange(19) < torch.tensor([[19], [6]] if side else [[19], [19]])).long()
    tokens = torch.randint(4, 90, (2, 19), generator=torch.Generator().manual_seed(0))
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": tokens.to(DEVICE), "attention_mask": mask.to(DEVICE)}


@pytest.mark.parametrize(
    ("family", "side", "cache"),
    [
        ("Llama", None, "static"),
        ("Llama", "right", "dynamic"),  # the padding then lies among the keys
        ("Gemma2", "left", "dynamic"),
        ("GptOss", "left", "static"),
    ],
)
def test_generation(family, side, cache):
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    expected, actual = (
        model.generate(**padded(side), **options).logits
        for model in pair(f"{family}ForCausalLM", **FAMILIES[family])
    )
    skip = side == "right"  # that row's first logits are those of a padding token
    torch.testing.assert_close(actual[skip:], expected[skip:], atol=TOLERANCE, rtol=0)


def test_an_encoder():
    batch = padded("right")
    expected, actual = (model(**batch).last_hidden_state for model in pair("BertModel"))
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


def test_what_it_cannot_do_is_named():
    q = torch.zeros(1, 2, 4, 16, device=DEVICE)
    falling = torch.eye(4, dtype=torch.bool, device=DEVICE).flip(0)[None, None]
    for mask, options, cause in (
        (falling, {}, "one run of keys"),
        (falling.float(), {}, "bias"),
        (None, {"dropout": 0.1}, "dropout"),
    ):
        with pytest.raises(ValueError, match=cause):
            ascend_attn.transformers.attention(None, q, q, q, mask, **options)
