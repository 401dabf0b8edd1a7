"""Compiles the replayer's core with mypyc when a wheel is built, if this machine can.

HARNESS_COMPILE=0 builds plain Python, and HARNESS_COMPILE=1 makes a failure to compile an error. An editable install is
always plain.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# It runs in a child, because mypyc and setuptools end the process on an error.
_SETUP = """
import sys
from mypyc.build import mypycify
from setuptools import setup

checks = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
extensions = mypycify([*checks, *sys.argv[1:]], opt_level="3", debug_level="0", group_name="harness._core")
for extension in extensions:
    # A fused multiply-add rounds once where Python rounds twice, and times must agree to the last bit.
    extension.extra_compile_args.append("/fp:strict" if sys.platform == "win32" else "-ffp-contract=off")
    if sys.platform == "linux":
        # Calls within the core then go straight to their functions.
        extension.extra_compile_args += ["-fvisibility=hidden", "-fno-plt"]
setup(ext_modules=extensions, packages=[], script_args=["--quiet", "build_ext", "--build-lib", "compiled"])
"""


class CompileCore(BuildHookInterface[Any]):
    _folder: Path | None = None

    def dependencies(self) -> list[str]:
        return self.config["compiler"] if self._wanted() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" or not self._wanted():
            return
        root, folder = Path(self.root), Path(tempfile.mkdtemp(prefix="harness-build-"))
        self._folder = folder
        shutil.copytree(root / "harness", folder / "harness", ignore=shutil.ignore_patterns("__pycache__"))
        paths = (path for pattern in self.config["modules"] for path in sorted(folder.glob(pattern)))
        modules = [str(path.relative_to(folder)) for path in paths if path.name != "__init__.py"]
        command = [sys.executable, "-c", _SETUP, *modules]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            shutil.rmtree(folder)
            problem = f"could not compile the replayer's core:\n{done.stdout[-4000:]}"
            if os.environ.get("HARNESS_COMPILE") == "1":
                raise RuntimeError(problem)
            self.app.display_warning(f"{problem}\nBuilding plain Python, which is slower and gives the same results.")
            return
        for path in (folder / "compiled").rglob("*"):
            if path.name.endswith(tuple(EXTENSION_SUFFIXES)):
                build_data["force_include"][str(path)] = path.relative_to(folder / "compiled").as_posix()
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _wanted(self) -> bool:
        setting = os.environ.get("HARNESS_COMPILE", "")
        if setting not in ("", "0", "1"):
            raise ValueError(f"HARNESS_COMPILE must be 0 or 1, not {setting!r}")
        return setting == "1" or (not setting and sys.implementation.name == "cpython")
