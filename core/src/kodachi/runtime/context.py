"""The execution context that is passed to every fit and prediction."""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager

import attrs
import numpy as np

from kodachi.arrays import Bytes
from kodachi.errors import CancelledError, copy_caller_context
from kodachi.runtime.executors import run_on_executor, validate_executor
from kodachi.runtime.progress import track_progress
from kodachi.runtime.threads import POLL_INTERVAL_SECONDS, get_thread_count, map_in_order
from kodachi.settings import whole


@attrs.frozen(eq=False)
class Context:
    """The random seed, thread pool, progress reporting and cancellation of a fit or prediction.

    Args:
        seed: The random seed, at least 0.
        threads: The maximum number of threads. Defaults to `get_thread_count()`.
        stop_flag: A one-element array that is set to 1 on cancellation. A long-running kernel
            polls it and returns early.
        executor: A `concurrent.futures.Executor` or a Dask client, for `distribute`.
        pool_size: The maximum number of threads of all nested maps together. Defaults to
            `threads`, and is inherited by a copy that gives a subtask fewer `threads`.

    Examples:
        >>> kd.Context(seed=0, threads=2).map(abs, [-1, 2, -3])
        [1, 2, 3]
    """

    seed: int = attrs.field(default=0, validator=whole(0))
    threads: int = attrs.field(factory=get_thread_count, validator=whole(1))
    stop_flag: Bytes = attrs.field(factory=lambda: np.zeros(1, np.uint8), repr=False)
    executor: object | None = attrs.field(default=None, validator=validate_executor)
    pool_size: int = attrs.field(
        default=attrs.Factory(lambda self: self.threads, takes_self=True), kw_only=True, repr=False
    )

    def rng(self) -> np.random.Generator:
        """Return a new random generator seeded with `seed`."""
        return np.random.default_rng(self.seed)

    def child(self, index: int) -> Context:
        """Return a context for a subtask, with an independent seed and the same `stop_flag`.

        Args:
            index: The index of the subtask, which determines its seed together with `seed`.
        """
        (seed,) = np.random.SeedSequence([self.seed, index]).generate_state(1, np.uint64)
        return attrs.evolve(self, seed=int(seed) >> 1)

    def map[ItemT, ResultT](
        self, function: Callable[[ItemT], ResultT], items: Iterable[ItemT]
    ) -> list[ResultT]:
        """Apply a function to each item on the shared thread pool. Calls may be nested.

        Args:
            function: Called with one item.
            items: The inputs.

        Returns:
            The results, in the order of `items`.

        Raises:
            CancelledError: If the context is cancelled before every item has started.
        """

        def run_item(item: ItemT) -> ResultT:
            self.raise_if_cancelled()
            return function(item)

        items = list(items)
        if self.threads == 1 or len(items) < 2:
            return [run_item(item) for item in items]
        pool_size = max(self.pool_size, self.threads)
        return map_in_order(run_item, items, self.threads, pool_size, self.cancel)

    def map_blocks[ResultT](
        self, function: Callable[[int, int], ResultT], length: int, block_size: int
    ) -> list[ResultT]:
        """Apply a function to fixed-size index ranges, which do not depend on the thread count.

        Args:
            function: Called with the `start` and `stop` of one block.
            length: The total number of indices.
            block_size: The number of indices in each block but the last.

        Returns:
            The results, in block order.
        """
        starts = range(0, length, block_size)
        return self.map(lambda start: function(start, min(start + block_size, length)), starts)

    def distribute[SharedT, ItemT, ResultT](
        self,
        function: Callable[[SharedT, ItemT, Context], ResultT],
        shared: SharedT,
        items: Iterable[ItemT],
        on_result: Callable[[ItemT, ResultT], None],
    ) -> None:
        """Apply a function to each item on `executor`, or on the thread pool if there is none.

        Args:
            function: A module-level function, called with `shared`, one item and a context. On an
                executor, that context has one thread.
            shared: Data common to all items. It is sent to each worker once.
            items: The inputs.
            on_result: Called with each item and its result on completion, in this process and on
                any thread. Results are not retained.
        """
        inputs = list(items)
        remaining = set(range(len(inputs)))

        def record_result(index: int, result: ResultT) -> None:
            remaining.discard(index)
            on_result(inputs[index], result)

        def run_locally(index: int) -> None:
            record_result(index, function(shared, inputs[index], local_context))

        local_context = self
        if self.executor is not None and inputs:
            local_context = attrs.evolve(self, executor=None)
            worker_context = attrs.evolve(local_context, threads=1, pool_size=1)
            job = functools.partial(_call_with_item, function, shared, worker_context)
            run_on_executor(self.executor, job, inputs, record_result, self.raise_if_cancelled)
        self.map(run_locally, sorted(remaining))

    def progress(
        self, label: str, total: int | None = None
    ) -> AbstractContextManager[Callable[[int], None]]:
        """Report progress: `with context.progress("trees", 100) as advance:`, then `advance(1)`.

        Args:
            label: The text before the count.
            total: The total number of steps, if known.

        Returns:
            A context manager that yields a function to call with each number of completed steps.
        """
        return track_progress(label, total)

    def cancel(self) -> None:
        """Request cancellation of this context and of all contexts that share its `stop_flag`."""
        self.stop_flag[0] = 1

    def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if cancellation was requested."""
        if self.stop_flag[0]:
            raise CancelledError("The operation was cancelled.")

    def run_interruptibly[ResultT](self, function: Callable[[], ResultT]) -> ResultT:
        """Call a function so that Ctrl-C cancels it.

        Python handles signals only on the main thread and only between kernel calls, so the
        function runs on a background thread while the main thread waits.

        Args:
            function: Called without arguments.

        Returns:
            The result of `function`.
        """
        if threading.current_thread() is not threading.main_thread():
            return function()
        executor = _get_background_executor(os.getpid())
        try:
            future = executor.submit(copy_caller_context().run, function)
            while wait([future], POLL_INTERVAL_SECONDS).not_done:
                pass
            return future.result()
        except KeyboardInterrupt:
            self.cancel()
            _get_background_executor.cache_clear()  # the next call must not queue behind this one
            executor.shutdown(wait=False)
            raise


@functools.cache
def _get_background_executor(process_id: int) -> ThreadPoolExecutor:
    """Return a reusable thread. Starting a new one adds a third to the time of a small fit."""
    return ThreadPoolExecutor(1, thread_name_prefix="kodachi")


def _call_with_item[SharedT, ItemT, ResultT](
    function: Callable[[SharedT, ItemT, Context], ResultT],
    shared: SharedT,
    context: Context,
    item: ItemT,
) -> ResultT:
    return function(shared, item, context)
