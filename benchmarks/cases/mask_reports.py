"""The report mask-costs: what masks take to use and to build, and the slower kinds of bias."""

from collections.abc import Iterator
from dataclasses import replace

from ..measure.measurement import Measurement, Timed, Workload
from .candidates import Candidates
from .comparisons import Comparison, comparison_measurement
from .problem import Bias, Mask, MaskForm, Problem
from .suites import load_cases

SECTION = "mask-costs"
CAUSAL = Problem((8192,) * 4, 16, 16, 128, causal=True)
MILLION_TOKENS = 2**20


def mask_costs(candidates: Candidates) -> Iterator[Measurement]:
    def workloads(suite: str, pattern: str) -> list[Workload]:
        (case,) = load_cases(suite, pattern)
        return candidates.workloads(case.problem)

    for head_dim in (128, 64):
        for causal in candidates.workloads(replace(CAUSAL, head_dim=head_dim)):
            yield _causal_as_mask(causal, "all")
            yield _causal_as_mask(causal.vary(backward=True), "backward")
    for blocks in workloads("masks", "forward blocks"):
        yield _constructor(blocks, "blocks")
    for documents in workloads("masks", "forward documents"):
        yield _constructor(documents, "ranges")
        yield _million_tokens(_in_form(documents, "ranges"))
    for kind in ("documents", "neighbours"):
        for workload in workloads("masks", f"forward {kind}"):
            yield _create_block_mask(workload, kind)
    for step in ("forward", "train"):
        for workload in workloads("biases", f"{step} t5 4x2048"):
            yield _biases(workload, step)


def _causal_as_mask(causal: Workload, timed: Timed) -> Measurement:
    name = f"{'backward' if timed == 'backward' else 'forward'} d{causal.problem.head_dim}"
    causal = replace(causal, timed=timed)
    forms: dict[str, MaskForm] = {"create_block_mask": "mask_mod", "from_ranges": "ranges"}
    comparisons = [
        Comparison(
            f"{name}: causal by {function} / causal=True",
            causal.vary(causal=False, mask=Mask("causal", form)),
            [causal],
        )
        for function, form in forms.items()
    ]
    return comparison_measurement(SECTION, name, comparisons)


def _constructor(workload: Workload, form: MaskForm) -> Measurement:
    """On the eager clock, since a constructor that does little on the GPU is bound by the host."""
    forward = _in_form(workload, form)
    comparison = Comparison(
        f"from_{form} / its forward call", replace(forward, timed="mask"), [forward]
    )
    return comparison_measurement(SECTION, f"from_{form}", [comparison], "eager")


def _million_tokens(short: Workload) -> Measurement:
    long = short.vary(lengths=(MILLION_TOKENS,))
    name = f"documents n{MILLION_TOKENS} / n{short.problem.lengths[0]}"
    long_mask, short_mask = (replace(each, timed="mask") for each in (long, short))
    comparisons = [
        Comparison(f"forward, {name}", long, [short]),
        Comparison(f"memory of forward, {name}", long, [short], "MiB"),
        Comparison(f"memory of from_ranges, {name}", long_mask, [short_mask], "MiB"),
    ]
    return comparison_measurement(SECTION, name, comparisons)


def _create_block_mask(workload: Workload, kind: str) -> Measurement:
    ours = replace(workload, timed="mask")
    flex = _in_form(ours, "flex")
    name = f"{kind}: create_block_mask / Flex's"
    comparisons = [
        Comparison(name, ours, [flex]),
        Comparison(f"memory, {name}", ours, [flex], "MiB"),
    ]
    return comparison_measurement(SECTION, name, comparisons, "eager")


def _biases(biased: Workload, step: str) -> Measurement:
    comparisons = [
        Comparison(f"{step}: bias / none", biased, [biased.vary(bias=None)]),
        Comparison(
            f"{step}: float32 bias / 16-bit", biased.vary(bias=Bias(float32=True)), [biased]
        ),
        Comparison(f"{step}: bias with dropout 0.1 / without", biased.vary(dropout=0.1), [biased]),
    ]
    return comparison_measurement(SECTION, f"{step} bias", comparisons)


def _in_form(workload: Workload, form: MaskForm) -> Workload:
    mask = workload.problem.mask
    return workload.vary(mask=mask and replace(mask, form=form))
