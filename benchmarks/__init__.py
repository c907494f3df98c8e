"""Benchmarks of flashattn_ext. Run `python -m benchmarks --help` from the checkout.

`board`, `reports` and `serving_reports` plan heats: groups of entries that are timed side by side.
`race` checks and times a heat, and the raw figures go to a JSON file. `scoring`, `tables` and
`plot` read only that file, so they need neither a GPU nor torch.
"""
