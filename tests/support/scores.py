"""Edits a Call's q and k so that its scores look like those of trained models."""

import math

import torch


def with_sink(call, key, lead):
    """One key's score leads the others' mean by about `lead` nats, in every row."""
    call.q[..., 0] = 8 + 0.3 * call.q[..., 0]
    call.k[..., 0] = 0
    call.k[:, key, :, 0] = lead * math.sqrt(call.q.shape[-1]) / 8
    return call


def with_copying_head(call, generator):
    """Each query of a square call resembles one earlier key."""
    tokens = call.q.shape[1]
    shares = torch.rand(tokens, device=call.q.device, generator=generator)
    earlier = (shares * torch.arange(1, tokens + 1, device=call.q.device)).long()
    call.q.copy_(0.3 * call.q + 1.5 * call.k[:, earlier])
    return call
