"""Runtime services: threads, executors, seeds, progress, cancellation and atomic writes."""

from kodachi.runtime.blas import limit_blas_threads
from kodachi.runtime.context import Context
from kodachi.runtime.executors import connect_cluster
from kodachi.runtime.files import write_atomically
from kodachi.runtime.threads import get_thread_count

__all__ = [
    "Context",
    "connect_cluster",
    "get_thread_count",
    "limit_blas_threads",
    "write_atomically",
]
