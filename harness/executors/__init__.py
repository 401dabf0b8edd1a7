"""Running many independent calls, on this machine's cores or on a Dask cluster. Each runs in a child process."""

from importlib.util import find_spec

from harness.errors import MissingTargetError
from harness.executors.local import LocalPool, cores
from harness.executors.pool import Files, Pool


def open_pool(jobs: int | None = None, cluster: str | None = None, files: Files | None = None) -> Pool:
    """`files` go once to each machine. A call finds them under `child.files_folder()`."""
    if cluster is None:
        return LocalPool(jobs or cores(), files or {})
    if find_spec("distributed") is None:
        raise MissingTargetError('--cluster needs Dask: pip install "replay-harness[dask]"')
    from harness.executors.dask import DaskPool

    return DaskPool(cluster, files or {})
