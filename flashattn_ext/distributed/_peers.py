"""A process group as one of its ranks sees it, and all that is sent through it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


class Peers:
    """Ranks count within the group. Tensors may have any strides: what is sent is contiguous."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise ValueError(
                f"group is {group!r}, but torch.distributed is not initialised. Start the program "
                "with torchrun, and call torch.distributed.init_process_group() first."
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"group is {group!r}. Pass a ProcessGroup that this rank belongs to, or None for "
                "all ranks."
            )
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    @property
    def backends(self) -> dict[str, str]:
        """The backend for each type of device that the group serves."""
        pairs = (pair.partition(":") for pair in dist.get_backend_config(self.group).split(","))
        return {device_type: backend for device_type, _, backend in pairs}

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's x."""
        gathered = [x.new_empty(x.shape) for _ in range(self.size)]
        dist.all_gather(gathered, x.contiguous(), self.group)
        return gathered

    def total(self, x: Tensor) -> Tensor:
        """The sum of every rank's x."""
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def exchange(self, x: Tensor) -> Tensor:
        """Sends x[r] to rank r. Element r of the result is what rank r sent here."""
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=self.group)
        return received

    @contextmanager
    def passing(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Sends to the next rank during the block. Afterwards the list has the previous one's."""
        if self.size == 1 or not tensors:
            yield list(tensors)
            return
        device = tensors[0].device
        # gloo's collectives take CUDA tensors, but its sends read only the host's memory.
        through = torch.device("cpu") if self.backends[device.type] == "gloo" else device
        outgoing = [x.contiguous().to(through) for x in tensors]
        incoming = [torch.empty_like(x) for x in outgoing]
        following, previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        # One batch: on NCCL a lone send would wait for a receive queued behind the peer's own send.
        transfers = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, x, group=self.group, group_peer=following) for x in outgoing]
            + [dist.P2POp(dist.irecv, x, group=self.group, group_peer=previous) for x in incoming]
        )
        try:
            yield incoming
        finally:  # the buffers must outlive the transfers, even if the block raises
            for transfer in transfers:
                transfer.wait()
        incoming[:] = [x.to(device) for x in incoming]
