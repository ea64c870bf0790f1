"""The pipelined schedule: the cube and the vector units each run a loop that is written for them.

Both loops walk the same *rounds*: runs of key tiles that share one softmax. In each *turn* of a
loop, every stage works on another round. So neither side waits while the other has work, and a new
piece starts while the last one is still on its way.

| In turn  | Units  | Stage of round t                            | Then sets  |
|----------|--------|---------------------------------------------|------------|
| t - LEAD | vector | gather its queries or cast its keys, if any | STAGED     |
| t        | cube   | scores = queries x keys                     | MULTIPLIED |
| t        | vector | weights = softmax of the scores             | WEIGHED    |
| t + LAG  | cube   | result = weights x values                   | MULTIPLIED |
| t + LAG  | vector | add the result in, and store a whole piece  |            |

A loop that has nothing to do runs zero times, and has no `if` around it: at the end of an `if`, the
compiler would wait for all its loads.
"""
