"""Benchmarks of flashattn_ext. Run `python -m benchmarks --help` from the checkout.

cases/    what is timed: the shapes, their inputs, and what each is compared with
measure/  how it is timed: the implementations, the check of their results, and the clocks
report/   how it is shown: the results file, and the ratios, tables and plots made from it

The code uses these terms:

problem      the shapes and options of one attention call
peer         another library's attention, such as cuDNN's
case         a named problem, with the rates that were recorded for the peers
suite        a list of cases, on which our rate is compared with the peers' rates
report       a list of comparisons between two calls, such as with and without softcap
section      a suite or a report; each becomes one table
workload     one implementation running one problem in one dtype
measurement  the workloads that are timed side by side, because their times are compared
burst        an untimed warm-up of one workload, followed at once by its timed repetitions
"""
