"""The error for what the kernels cannot serve."""


def unsupported(cause: str) -> NotImplementedError:
    return NotImplementedError(
        f'{cause}. Load this model with attn_implementation="sdpa" or "eager".'
    )
