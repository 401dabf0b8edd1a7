"""Dynamo's replay of a workload in its own form, with none of our readers in between. It runs in a spawned process."""

import contextlib
import json
import os


def replay(folder, arguments):
    os.environ.update(DYN_LOG="error", OTEL_EXPORT_ENABLED="0", OTEL_SDK_DISABLED="true", DO_NOT_TRACK="1")
    from dynamo import _core

    run = _core.run_mocker_trace_replay if "trace_files" in arguments else _core.run_mocker_synthetic_trace_replay
    with contextlib.chdir(folder):
        for name in arguments:
            if name.endswith("_engine_args") and "engine" not in arguments[name]:
                arguments[name] = _core.MockEngineArgs.from_json(json.dumps(arguments[name]))
        result = run(**arguments, capture_per_request=True)
    return result.summary, result.per_request
