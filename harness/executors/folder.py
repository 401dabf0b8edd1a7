"""The temporary folder that holds a pool's files."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from harness.errors import TargetError
from harness.executors.pool import Files


class Folder:
    """A shell removes it when told to, or once our end of a pipe closes. Even SIGKILL closes that."""

    def __init__(self, files: Files) -> None:
        self._remover: subprocess.Popen[bytes] | None = None
        try:
            self.path = Path(tempfile.mkdtemp(prefix="harness-"))
            self._remover = subprocess.Popen(
                ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; rm -rf -- \"$0\"", self.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            for name, content in files.items():
                if isinstance(content, Path):
                    # Not a link, or an edit in the middle of a sweep would reach its later points.
                    shutil.copyfile(content, self.path / name)
                else:
                    (self.path / name).write_bytes(content)
        except OSError as error:
            self.remove()
            raise TargetError(f"cannot copy the input to a temporary folder: {error.strerror}") from None

    def remove(self) -> None:
        if self._remover is not None and self._remover.returncode is None:
            self._remover.communicate(b"\n")
