"""Runs a server's launcher with a planted bug: `python server_bugs.py CHOICE_FILE LAUNCHER`.

Each server reads the file as it starts, so one import of the engine serves every bug.
"""

import os
import runpy
import sys
from importlib import import_module
from pathlib import Path


def vllm_leak():
    """An aborted request keeps a reference to one of its blocks."""
    manager = import_module("vllm.v1.core.kv_cache_manager").KVCacheManager
    free = manager.free

    def leaky(self, request, *arguments, **options):
        if request.status.name == "FINISHED_ABORTED":
            for block in self.get_blocks(request.request_id).blocks[0][-1:]:
                block.ref_cnt += 1
        return free(self, request, *arguments, **options)

    manager.free = leaky


def vllm_wrong_transfer():
    """The source names its first block in place of its second."""
    scheduler = import_module("vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler")
    finished = scheduler.NixlPullConnectorScheduler.request_finished

    def confused(self, request, blocks):
        holds, parameters = finished(self, request, blocks)
        if parameters and len(ids := list(parameters["remote_block_ids"][0])) > 2:
            parameters["remote_block_ids"] = ([ids[0], ids[0], *ids[2:]],)
        return holds, parameters

    scheduler.NixlPullConnectorScheduler.request_finished = confused


def vllm_one_block_short():
    """The pool has one block fewer than the server says."""
    pool = import_module("vllm.v1.core.block_pool").BlockPool
    build = pool.__init__

    def smaller(self, num_gpu_blocks, *arguments, **options):
        build(self, num_gpu_blocks - 1, *arguments, **options)

    pool.__init__ = smaller


def sglang_leak():
    """The page that is freed last is lost, once. SGLang's own check for that is off, as it may be in production."""
    os.environ["SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE"] = "0"
    scheduler = import_module("sglang.srt.managers.scheduler").Scheduler
    abort = scheduler.abort_request

    def leaky(self, *arguments, **options):
        self.token_to_kv_pool_allocator.alloc(self.page_size)
        scheduler.abort_request = abort
        return abort(self, *arguments, **options)

    scheduler.abort_request = leaky


def sglang_wrong_transfer():
    """The source sends its first page in place of its second."""
    sender = import_module("sglang.srt.disaggregation.nixl.conn").NixlKVSender
    send = sender.send

    def confused(self, pages, *arguments, **options):
        if len(pages) > 2:
            pages = pages.copy()
            pages[1] = pages[0]
        return send(self, pages, *arguments, **options)

    sender.send = confused


if __name__ == "__main__":
    choice, script, ours = Path(sys.argv[1]), sys.argv[2], os.getpid()
    bugs = dict(globals())

    def plant():
        if os.getppid() == ours and (name := choice.read_text()):
            bugs[name]()

    os.register_at_fork(after_in_child=plant)
    sys.path[0], sys.argv = os.path.dirname(script), [script]
    runpy.run_path(script, run_name="__main__")
