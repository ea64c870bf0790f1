"""Kinds of attention that are written as users write their own. See `docs/variants.md`."""
