"""A `command:` target that plays a prepared run, so that it starts in milliseconds."""

import json
import sys
from pathlib import Path

json.load(sys.stdin)
script = Path(sys.argv[1])
run = json.loads(script.read_text())
script.with_suffix(".played").touch()
for line in run["lines"]:
    print(json.dumps(line), flush=True)
sys.stderr.write(run["errors"])
sys.exit(run["status"])
