"""Takes the keys' mean off before they are quantised, so that e4m3 keeps more of what differs.

csrc/kernels/auxiliary/key_mean.cu has the reasons for the details.
"""

import torch
from torch import Tensor

from ..._core.problem import Problem
from .geometry import sequence_groups
from .scores import grouped_matmul

SAMPLES = 128


def take_key_mean_off(problem: Problem) -> tuple[Problem, Tensor]:
    """The problem with keys in float32 and less their mean, and each query's product with it."""
    k = problem.k.to(torch.float32, copy=True)
    offsets = k.new_zeros(problem.lse_shape)
    with torch.autocast(k.device.type, enabled=False):
        for queries, keys in sequence_groups(problem):
            mean = _large_mean(keys.view(k)).bfloat16().float()
            keys.view(k).sub_(mean)
            products = grouped_matmul(queries.view(problem.q).float(), mean.mT)
            queries.view_lse(offsets)[:] = products
    return problem._replace(k=k), offsets


def _large_mean(keys: Tensor) -> Tensor:
    """The mean over the tokens of (sequences, heads, tokens, channels), or 0 where it is small."""
    length = keys.shape[2]
    samples = min(length, SAMPLES)
    if samples <= 1:
        return keys.new_zeros((*keys.shape[:2], 1, keys.shape[3]))
    rows = torch.arange(samples, device=keys.device) * length // samples
    sample = keys[:, :, rows].nan_to_num_(0, 0, 0)
    mean = sample.mean(2, keepdim=True)
    square_of_mean = mean.square().sum(3, keepdim=True)
    variance = sample.square().sum(3, keepdim=True).mean(2, keepdim=True) - square_of_mean
    return mean.where(square_of_mean > variance * (1 / 8 + 8 / samples), 0)
