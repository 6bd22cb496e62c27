"""The results as gpu.json and gpu.md."""

import json
import textwrap

DOUBLE = (
    "**This ran on the test double of CuPy, and not on a GPU.** It shows only that the command works. The "
    "group ran on gloo. The peers and the tests that need a CUDA build of torch did not run. No times are "
    "given, as they would be those of the double."
)


def passed(results):
    """A missed target is a finding, and no failure."""
    return not any(step["problem"] for step in results["steps"].values())


def save(folder, results):
    kept = {key: value for key, value in results.items() if key != "benchmark_tables"}
    if results["double"] and "benchmark" in kept:
        kept["benchmark"] = {name: _without_times(case) for name, case in kept["benchmark"].items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "gpu.json").write_text(json.dumps(kept | {"passed": passed(results)}, indent=1) + "\n")
    (folder / "gpu.md").write_text(markdown(results))


def markdown(results):
    card = "the test double" if results["double"] else results["card"] or "a machine with no usable GPU"
    blocks = [f"# dask-weights on {card}", *[DOUBLE] * results["double"]]
    verdict = "No step failed" if passed(results) else "**A step failed**"
    rows = [
        (name, f"failed: {step['problem']}" if step["problem"] else "passed", f"{step['seconds']:.0f}")
        for name, step in results["steps"].items()
    ]
    blocks += [f"{verdict}, in {results['seconds']:.0f} s.", _table(("Step", "Outcome", "Seconds"), rows)]
    if machine := results.get("machine"):
        rows = [(key, ", ".join(value) if key == "gpus" else value) for key, value in machine.items()]
        blocks += ["## Machine", _table(("Part", "Found"), rows)]
    if tests := results.get("tests"):
        counts = ", ".join(f"{tests[kind]} {kind}" for kind in ("passed", "failed", "skipped"))
        blocks += ["## Tests", f"{counts}.", _table(("Required", "Outcome"), tests["required"].items())]
        if rows := [
            (name, it["outcome"], str(it["reason"])[:300]) for name, it in tests["not_passed"].items()
        ]:
            blocks.append(_table(("Test", "Outcome", "Reason"), rows))
    if cases := results.get("benchmark"):
        rows = [(name, *loader) for name, case in cases.items() for loader in _statuses(case)]
        tables = (
            _table(("Case", "Loader", "Bytes"), rows) if results["double"] else results["benchmark_tables"]
        )
        blocks += ["## Benchmark", tables.rstrip()]
    for name, step in results["steps"].items():
        if step.get("log"):
            blocks += [f"## The end of the log of {name}", textwrap.indent(step["log"], "    ")]
    return "\n\n".join(blocks) + "\n"


def _statuses(case):
    return [(entrant["name"], entrant["status"]) for entrant in case["entrants"]]


def _without_times(case):
    return {"title": case["title"], "error": case["error"], "loaders": _statuses(case)}


def _table(header, rows):
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in [header, *rows]]
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], ["---"] * len(header), *cells[1:]])
