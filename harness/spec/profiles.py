"""Timing models in files: the NPZ of Dynamo's `planner_profile_data`, and what `harness calibrate` writes."""

from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.inputs import note_read
from harness.spec.documents import Document, locate, read_document, validate
from harness.spec.engine import LinearTiming, ProfileTiming
from harness.spec.limits import MAX_PROFILE_BYTES
from harness.spec.rules import broken_profile_rules


def read_linear(path: Path) -> LinearTiming:
    return validate(LinearTiming, read_document(path, LinearTiming))


def read_profile(path: Path) -> ProfileTiming:
    import numpy

    names = ProfileTiming.model_fields.keys() - {"type"}
    note_read(path)
    try:
        with open(path, "rb") as stream, numpy.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
            assert arrays.zip
            if sum(member.file_size for member in arrays.zip.infolist()) > MAX_PROFILE_BYTES:
                raise InputError(f"{path} is too large: the limit is {MAX_PROFILE_BYTES >> 20} MiB unpacked")
            data = {name: _numbers(arrays[name], name) for name in names if name in arrays}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # zipfile, zlib and numpy each have their own errors for a damaged archive
        raise InputError(f"{path} is not an NPZ file of numbers: {error}") from None
    document = Document({"type": "profile", **data}, str(path))
    profile = validate(ProfileTiming, document)
    if faults := list(broken_profile_rules(profile)):
        raise InputError(*locate(faults, document))
    return profile


def _numbers(array: Any, name: str) -> Any:
    # Items of no width, and rows of no items, take no room in the file however many there are.
    if array.dtype.kind not in "fiu" or array.ndim > 2 or not array.size:
        raise ValueError(f"{name} has the type {array.dtype} and the shape {array.shape}")
    return array.tolist()
