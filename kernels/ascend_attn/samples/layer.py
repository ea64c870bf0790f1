"""A kind of layer: all that selects its compiled kernels, and made-up values to run them with."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ascend_attn.layers.geometry import Geometry
from ascend_attn.mods import PARAMETERS
from ascend_attn.samples.tensors import normal

_DESCALES = ("k_descale", "v_descale")
_LATENT_DESCALE = "kv_descale"


@dataclass(frozen=True)
class Layer:
    """A geometry, and the options of a call that its plan does not depend on."""

    geometry: Geometry
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    # For a quantised K and V: a "float", or a tensor per "tensor", "head" or "channel"
    scales: tuple[str, str] = ("channel", "channel")
    lse: bool = False
    dtypes: tuple[tuple[str, torch.dtype], ...] = ()  # of the options that are not float32
    score_mod: Any = None
    mask_mod: Any = None

    @classmethod
    def of(cls, geometry: Geometry, **options: Any) -> "Layer":
        """From the keyword arguments of its attention call."""
        names = "alibi_slopes", "sinks", *_DESCALES, _LATENT_DESCALE
        tensors = {name: options[name] for name in names if torch.is_tensor(options.get(name))}
        k_form, v_form = (_form(tensors.get(n, tensors.get(_LATENT_DESCALE))) for n in _DESCALES)
        return cls(
            geometry,
            softcap=options.get("softcap") or 0.0,
            alibi="alibi_slopes" in tensors,
            sinks="sinks" in tensors,
            scales=(k_form, v_form),
            lse=bool(options.get("return_softmax_lse")),
            dtypes=tuple((n, t.dtype) for n, t in tensors.items() if t.dtype != torch.float32),
            score_mod=options.get("score_mod"),
            mask_mod=options.get("mask_mod"),
        )

    def with_mods(self, module: Any) -> "Layer":
        """With the functions that a module defines, under their keywords' names."""
        mods: dict[str, Any] = {name: getattr(module, name, None) for name in PARAMETERS}
        if not any(mods.values()):
            raise ValueError(f"{module.__name__} defines none of {', '.join(PARAMETERS)}")
        if self.geometry.latent:
            raise ValueError(f"a latent (MLA) cache takes none of {', '.join(PARAMETERS)}")
        causal = self.geometry.mask.causal and getattr(module, "CAUSAL", True)
        mask = replace(self.geometry.mask, causal=causal, key_bounds=mods.pop("key_bounds"))
        return replace(self, geometry=replace(self.geometry, mask=mask), **mods)

    @property
    def mods_module(self) -> dict[str, Any]:
        """The globals of the module that its functions come from, if it has any."""
        function = self.score_mod or self.mask_mod or self.geometry.mask.key_bounds
        return function.fn.__globals__ if function else {}

    def mod_tensors(self, lengths: list[tuple[int, int]]) -> list[torch.Tensor]:
        """Those that its module makes up for requests of so many queries and keys."""
        make = self.mods_module.get("sample_tensors")
        return list(make(lengths, self.geometry.q_heads)) if make else []

    def options(self, mean_sink: float = 2.0) -> dict[str, Any]:
        """Made-up slopes, sinks and scales, as keyword arguments for attention."""
        heads, options = self.geometry.q_heads, self.descales()
        if self.softcap:
            options["softcap"] = self.softcap
        if self.alibi:
            options["alibi_slopes"] = 2 ** (-8 * torch.arange(1.0, heads + 1).float() / heads)
        if self.sinks:
            options["sinks"] = mean_sink + normal([2], heads)
        mods = {"score_mod": self.score_mod, "mask_mod": self.mask_mod}
        return self._typed(options) | {name: mod for name, mod in mods.items() if mod}

    def descales(self) -> dict[str, Any]:
        """Those of `options` that the cache write takes too."""
        g, descales = self.geometry, dict[str, Any]()
        names = ([_LATENT_DESCALE] if g.latent else [*_DESCALES]) if g.quantized else []
        for part, (name, dim) in enumerate(zip(names, (g.head_dim, g.v_head_dim), strict=False)):
            every = 0.03 + 0.03 * normal([3, part], g.kv_heads, dim).sigmoid()
            forms = {
                "float": every[0, 0].item(),
                "tensor": every[0, 0],
                "head": every[:, 0].clone(),
            }
            descales[name] = forms.get(self.scales[part], every)
        return self._typed(descales)

    def _typed(self, options: dict[str, Any]) -> dict[str, Any]:
        tensors = ((name, to) for name, to in self.dtypes if torch.is_tensor(options.get(name)))
        return options | {name: options[name].to(to) for name, to in tensors}

    def __str__(self) -> str:
        g = self.geometry
        size = f"{g.q_heads}/{g.kv_heads}x{g.head_dim}"
        scales = " and ".join(dict.fromkeys(self.scales))
        words = {
            f"MLA {size}+{g.rope_dim}" if g.latent else size: True,
            f"v{g.v_head_dim}": g.v_head_dim != g.head_dim,
            dtype_name(g.dtype): g.dtype != torch.bfloat16,
            f"{dtype_name(g.kv_dtype)} KV per {scales}": g.quantized,
            f"page {g.page_size}": g.page_size not in (0, 128),
            "no cache": not g.paged,
            "non-causal": not g.mask.causal,
            **{f"{name} {size}": True for name, size in g.mask.sizes().items()},
            "shard {} of {} by {}".format(*g.mask.shard): g.mask.shard.ranks > 1,
            f"with {Path(self.mods_module.get('__file__', '')).stem}": self.mods_module,
            "softcap": self.softcap,
            "ALiBi": self.alibi,
            "sinks": self.sinks,
            "invariant": g.batch_invariant,
        }
        return " ".join(word for word, applies in words.items() if applies)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _form(descale: torch.Tensor | None) -> str:
    if descale is None:
        return "float"
    return "channel" if descale.dim() == 2 else "tensor" if descale.numel() == 1 else "head"
