"""Compares attn_implementation="faext" with eager attention, for every model type of transformers.

    python -m tests.sweep_transformers               every type
    python -m tests.sweep_transformers llama bert    these types

Prints a line for each type, then the types by their result, as docs/model_types.md lists them.
Fails if a type differs, raises an unclear error, or wrongly says that it never calls faext.
"""

import argparse
import collections
import sys
import textwrap
import warnings

import transformers

from flashattn_ext.integrations.transformers import register

from .support import model_sweep, tiny_models
from .support.model_sweep import Verdict


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", metavar="model_type")
    known = tiny_models.model_types()
    kinds = parser.parse_args().types or known
    if unknown := sorted(set(kinds) - set(known)):
        parser.error(f"transformers {transformers.__version__} has no type {', '.join(unknown)}")

    register()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")  # thousands, about the tiny configs
    by_verdict = collections.defaultdict(list)
    for kind in kinds:
        by_verdict[report(kind)].append(kind)

    built = len(kinds) - len(by_verdict[None])
    print(f"\ntransformers {transformers.__version__}: {built} of {len(kinds)} types build")
    for verdict in (*Verdict, None):
        title = "does not build" if verdict is None else verdict.value
        names = textwrap.fill(", ".join(by_verdict[verdict]), 100, break_on_hyphens=False)
        print(f"\n{len(by_verdict[verdict])}: {title}\n{names}".rstrip())
    faults = (Verdict.MISREPORTS, Verdict.CRASHED, Verdict.DIFFERS)
    return 1 if any(by_verdict[verdict] for verdict in faults) else 0


def report(kind):
    """Prints the type's worst verdict and returns it, or None if the type does not build."""
    try:
        results = model_sweep.sweep(kind)
    except model_sweep.CannotBuild as error:
        print(f"{kind}: does not build ({error})", flush=True)
        return None
    worst = model_sweep.worst(results)
    cases = {name: detail for name, (verdict, detail) in results.items() if verdict is worst}
    print(f"{kind}: {worst.value}, in {len(cases)} of {len(results)} cases", flush=True)
    for detail in filter(None, dict.fromkeys(cases.values())):
        print(f"    {', '.join(name for name in cases if cases[name] == detail)}: {detail}")
    return worst


if __name__ == "__main__":
    sys.exit(main())
