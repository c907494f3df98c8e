"""How a call is checked and timed.

implementations.py  this library and its peers, behind one interface
sdpa_backends.py    SDPA's backends, on ragged batches and queries at the end of their keys too
other_calls.py      calls of this library that do more than return attention, or less
masks.py            a mask or bias in the form that each of them takes
reference.py        the check that a result must pass before its time counts
timing.py           the clocks: CUDA graphs between events, or the host's
neighbours.py       kernels that occupy SMs while a call is timed
measurement.py      checks and times a group of workloads side by side
bandwidth.py        the copy rate, with which decode is compared
run.py              plans a whole run, runs it and saves the results
"""
