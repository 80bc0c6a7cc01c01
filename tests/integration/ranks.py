"""Two gloo ranks on the loopback interface, which outlive a test since they are slow to start."""

import datetime
import gc
import multiprocessing
import os
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import distributed as dist

SIZE = 2


def _join(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    if dist.is_initialized():
        dist.destroy_process_group()
    timeout = datetime.timedelta(seconds=60)  # which turns a deadlock into a failure
    dist.init_process_group("gloo", store.as_uri(), timeout, SIZE, rank)


def _call(function, arguments):
    torch.manual_seed(0)
    gc.freeze()  # or each new optimizer's collection walks all that torch has imported
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "PrimalDual.step found")
        try:
            function(*arguments)
        except BaseException:
            dist.destroy_process_group()  # so that the other rank need not wait for the timeout
            return traceback.format_exc()  # since not every exception can be pickled
    return None


class Ranks:
    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, context) for _ in range(SIZE)]
        self._folder, self._groups, self._sound = folder, 0, False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pool in self._pools:
            pool.shutdown()

    def run(self, function, *arguments):
        """Calls a module's top-level function on each rank, and raises what they raise."""
        if not self._sound:
            self._groups += 1
            store = self._folder / f"store-{self._groups}"
            for joined in [pool.submit(_join, store, i) for i, pool in enumerate(self._pools)]:
                joined.result()
        calls = [pool.submit(_call, function, arguments) for pool in self._pools]
        errors = [error for call in calls if (error := call.result()) is not None]
        self._sound = not errors
        if errors:
            raise AssertionError("\n".join(errors))


def assert_same_on_all_ranks(tensors):
    own = torch.cat([tensor.detach().double().flatten() for tensor in tensors])
    gathered = [torch.empty_like(own) for _ in range(SIZE)]
    dist.all_gather(gathered, own)
    assert torch.equal(*gathered)
