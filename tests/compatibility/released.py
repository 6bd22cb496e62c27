"""What release 0.1.0 offered, as `released.json` holds it, and the comparison of today's code with that.

The file was written by running this folder's tests on that release with RECORD_RELEASE=1. Add to it only
when there is a new release to hold; never rewrite it to make a test pass.
"""

import json
import os
from pathlib import Path

FILE = Path(__file__).with_name("released.json")
RECORDING = bool(os.environ.get("RECORD_RELEASE"))

# The keys of these objects are data, such as addresses and layer numbers, and not fields.
_MAPS = {"node_load_times", "node_task_seconds", "layers", "placed_layers", "phases", "phase_seconds"}
_KINDS = {bool: "boolean", int: "number", float: "number", str: "text", list: "list", dict: "object"}


def released(key, today):
    """What the release had under `key`."""
    recorded = json.loads(FILE.read_text()) if FILE.exists() else {}
    if RECORDING:
        recorded[key] = json.loads(json.dumps(today))
        sections = [
            f" {json.dumps(name)}: {{\n"
            + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(section.items()))
            + "\n }"
            for name, section in sorted(recorded.items())
        ]
        FILE.write_text("{\n" + ",\n".join(sections) + "\n}\n")
    return recorded[key]


def assert_kept(key, today):
    """Each entry of the release is still there, and equal. There may be more."""
    before, today = released(key, today), json.loads(json.dumps(today))
    assert before
    assert {name: today.get(name, "(gone)") for name in before} == before


def assert_fields(key, document):
    """Each field of the release's JSON is still there, and of the same kind. A null stands for any."""
    today = {}
    for path, kind in _fields(json.loads(json.dumps(document)), ""):
        today[path] = kind or today.get(path)
    before = released(f"json: {key}", today)
    assert before
    kept = {path: kind and (today[path] or kind) for path, kind in before.items() if path in today}
    assert kept == before


def _fields(value, path):
    if path:
        yield path, _KINDS.get(type(value))
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    elif isinstance(value, dict):
        is_map = path.rpartition(".")[2] in _MAPS
        for key, item in value.items():
            if not key.startswith("seconds:"):  # which phases took measurable time varies by run
                yield from _fields(item, f"{path}.{'*' if is_map else key}".lstrip("."))
