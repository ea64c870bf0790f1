"""Attention, as stages that know nothing of the loop around them, and a schedule that calls them.

| Stage   | Function                                  | Unit of the core |
|---------|-------------------------------------------|------------------|
| queries | `queries.load_queries`, `describe_rows`   | cube; vector     |
| keys    | `keys.locate_keys`, `load_keys`           | cube             |
| scores  | `scores.multiply`, then `change_scores`   | cube; vector     |
| mask    | `scores.mask_scores`                      | vector           |
| softmax | `softmax.raise_peak`, `weigh`, `add_keys` | vector           |
| values  | `keys.load_values`, `add_values`          | cube             |
| output  | `output.finish_rows`, `store_rows`        | vector           |
"""
