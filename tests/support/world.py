"""Processes that form one gloo group on the loopback interface, and run function after function."""

import datetime
import multiprocessing
import os
import time
import traceback

import torch
import torch.distributed as dist

# A rank gives up on its peers before the test gives up on it, so that its traceback is seen.
PEER_TIMEOUT = datetime.timedelta(seconds=30)
REPLY_SECONDS = 90

# Paid for once, not by every rank. torch imports the second at the first backward pass.
SLOW_IMPORTS = ["torch", "torch.fx.experimental.symbolic_shapes", "pytest"]


class World:
    """Starts at first use, and again after a failure, which may have left messages under way."""

    def __init__(self, size, new_folder):
        self.size = size
        self._new_folder = new_folder
        self._processes, self._pipes = [], []

    def run(self, function, *args, **kwargs):
        """Calls the function on every rank, and fails if any raises or does not return in time."""
        __tracebackhide__ = True
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((function, args, kwargs))
            deadline = time.monotonic() + REPLY_SECONDS
            replies = [
                pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else "no reply"
                for pipe in self._pipes
            ]
            failures = [f"rank {rank}: {reply}" for rank, reply in enumerate(replies) if reply]
            assert not failures, "\n".join(failures)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join(REPLY_SECONDS)
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        store = (self._new_folder() / "store").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.size, store, theirs), daemon=True
            )
            process.start()
            theirs.close()  # so that a rank's death shows at once, as the end of its pipe
            self._processes.append(process)
            self._pipes.append(ours)


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, PEER_TIMEOUT, world_size=size, rank=rank)
    while True:
        function, args, kwargs = pipe.recv()
        try:
            function(*args, **kwargs)
        except BaseException:  # pytest's failures are no Exceptions
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
