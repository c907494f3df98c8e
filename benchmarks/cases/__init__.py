"""What is timed.

problem.py          the shapes and options of a call, and its FLOPs and bytes
inputs.py           seeded tensors for a problem
mask_rules.py       the masks, as functions of a query and a key
suites.py           the cases of each suite
held_out.py         the shapes that were kept out of tuning
candidates.py       the implementations in a run, and the measurement of a case
comparisons.py      the measurement behind a report's rows
reports.py          the reports on training and dense calls
mask_reports.py     the report on masks and biases
serving_reports.py  the reports on KV caches and FP8
known_cliffs.py     the report on single calls that are easily made slow
random_shapes.py    seeded random problems
random_report.py    the report that times them against SDPA
"""
