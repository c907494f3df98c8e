"""Makes a bad call raise on every rank. A rank that raised alone would leave the others waiting."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ._peers import Peers

Facts = dict[str, object]

# A fixed size lets one collective carry the reports, however much the calls differ.
REPORT_BYTES = 4096
ERROR_CHARACTERS = REPORT_BYTES // 13  # JSON takes up to 12 bytes for a character


@contextmanager
def agreement(function: str, peers: Peers, tensor: object) -> Iterator[Facts]:
    """The block checks this rank's arguments, and notes the facts that all ranks must share.

    Leaving it raises on every rank if it raised on any, or if a fact differs. `tensor` is the
    call's first argument, as yet unchecked.
    """
    device = _report_device(peers, tensor)
    facts: Facts = {"the function": function}
    try:
        yield facts
    except Exception as error:
        _gather_reports({"error": str(error)[:ERROR_CHARACTERS]}, peers, device)
        raise
    _compare(_gather_reports(facts, peers, device))


def tensor_facts(name: str, x: Tensor | None) -> Facts:
    return {
        f"{name}'s shape": None if x is None else tuple(x.shape),
        f"{name}'s dtype": None if x is None else x.dtype,
        f"{name}'s device type": None if x is None else x.device.type,
        # Backward communicates too, so a rank that recorded no graph would be missed there.
        f"{name}.requires_grad (False under no_grad)": (
            x is not None and x.requires_grad and torch.is_grad_enabled()
        ),
    }


def check_served(name: str, x: Tensor, peers: Peers) -> None:
    if x.device.type not in peers.backends:
        raise ValueError(
            f"{name} is on {x.device}, but the group's backends are {peers.backends}. "
            f"Move {name} to a device that they serve, or pass another group."
        )


def _report_device(peers: Peers, tensor: object) -> torch.device:
    """The group decides the type, as the tensors of a bad call may be anywhere."""
    if "cpu" in peers.backends:
        return torch.device("cpu")  # reading the reports then waits for no GPU
    if isinstance(tensor, Tensor) and tensor.device.type in peers.backends:
        return tensor.device
    return torch.device(next(iter(peers.backends)))


def _gather_reports(facts: Facts, peers: Peers, device: torch.device) -> list[dict[str, str]]:
    report = {name: str(value) for name, value in facts.items()}
    if peers.size == 1:
        return [report]
    encoded = bytearray(json.dumps(report).ljust(REPORT_BYTES), "ascii")
    gathered = peers.gather(torch.frombuffer(encoded, dtype=torch.uint8).to(device))
    return [json.loads(row.tobytes()) for row in torch.stack(gathered).cpu().numpy()]


def _compare(reports: list[dict[str, str]]) -> None:
    for rank, report in enumerate(reports):
        if "error" in report:
            raise ValueError(f"The call on rank {rank} was refused: {report['error']}")
    for rank, report in enumerate(reports):
        for name, expected in reports[0].items():
            if report.get(name) != expected:
                raise ValueError(
                    f"{name} is {report.get(name)} on rank {rank}, but {expected} on rank 0. "
                    "Make it the same on every rank of the group."
                )
