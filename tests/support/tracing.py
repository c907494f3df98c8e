"""Which of our ops a call dispatches, and with what."""

from torch.utils._python_dispatch import TorchDispatchMode


class RecordedOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "flashattn_ext":
            self.calls.append((op, args, kwargs))
        return op(*args, **kwargs or {})
