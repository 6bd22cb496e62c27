"""The release's names, signatures, members, flags and settings are all still declared."""

import enum
import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import click
import dask.config

import dask_weights as dw
from dask_weights import testing
from dask_weights.cli import weights
from tests.compatibility.released import assert_kept, released

# Only the package can call these, as each needs an object of a private class.
INTERNAL = {"DistributedModel", "Shard", "ShardRef", "Storage.open_range", "Storage.gather"}
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__bool__", "__len__", "__iter__"}
PROTOCOLS |= {"__getitem__", "__contains__", "_repr_html_"}


def public():
    names = {name: getattr(dw, name) for name in dw.__all__}
    return names | {f"testing.{name}": getattr(testing, name) for name in testing.__all__}


def members(kind):
    """Those that our own classes declare, not those of `tuple` or `Exception`."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("dask_weights")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def parameters(function):
    """Each as it is written in a signature, a default only if it is plain data."""

    def written(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | tuple | None):
            parameter = parameter.replace(default=...)
        return str(parameter.replace(annotation=parameter.empty))

    found = inspect.signature(function).parameters.values()
    return {
        "positional": [written(p) for p in found if p.kind < p.KEYWORD_ONLY],
        "keywords": [written(p) for p in found if p.kind >= p.KEYWORD_ONLY],
    }


def callables():
    for name, value in public().items():
        if inspect.isfunction(value):
            yield name, value
        elif inspect.isclass(value) and not issubclass(value, Exception | enum.Enum | dw.Slices):
            yield name, value
            for member in members(value):
                method = getattr(value, member, None)
                if (inspect.isfunction(method) or inspect.ismethod(method)) and member[0] != "_":
                    yield f"{name}.{member}", method


def test_every_name_and_member_is_still_there():
    today = {name: members(value) if inspect.isclass(value) else [] for name, value in public().items()}
    before = released("members", today)
    gone = [name for name in before if name not in today]
    for name, had in before.items():
        gone += [f"{name}.{member}" for member in had if member not in today.get(name, had)]
    assert not set(gone) - INTERNAL


def test_every_call_still_binds_as_it_did():
    today = {name: parameters(value) for name, value in callables() if name not in INTERNAL}
    for name, before in released("signatures", today).items():
        now, count = today[name], len(before["positional"])
        assert now["positional"][:count] == before["positional"], name
        added = [*now["positional"][count:], *now["keywords"]]
        assert set(before["keywords"]) <= set(added), name
        assert all("=" in new or "*" in new for new in set(added) - set(before["keywords"])), name


def test_every_error_is_still_caught_as_it_was():
    errors = {n: v for n, v in public().items() if inspect.isclass(v) and issubclass(v, Exception)}
    today = {f"{name} is a {base.__name__}": True for name, kind in errors.items() for base in kind.__mro__}
    assert_kept("errors", today)


def test_constants_keep_their_values():
    strategies = {f"ModelParallelStrategy.{member.name}": member.value for member in dw.ModelParallelStrategy}
    options = {"STAGES": dw.STAGES.name, "PAD_VOCAB": dw.PAD_VOCAB.name}
    assert_kept("constants", {"CHUNK": dw.CHUNK.descr, **strategies, **options})


def flags(command, path=()):
    if isinstance(command, click.Group):
        for name, child in command.commands.items():
            yield from flags(child, (*path, name))
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            kind = "switch" if parameter.is_flag else "values" if parameter.multiple else "value"
            yield from (
                (" ".join([*path, flag]), kind) for flag in (*parameter.opts, *parameter.secondary_opts)
            )


def test_every_command_takes_the_flags_that_it_took():
    assert_kept("flags", dict(flags(weights)))
    for group, name in [("console_scripts", "dask-weights"), ("dask_cli", "weights")]:
        assert callable(entry_points(group=group)[name].load())


def test_the_other_tests_here_use_every_released_name_and_flag():
    source = "".join(path.read_text() for path in Path(__file__).parent.glob("test_use_*.py"))
    used = set(re.findall(r"\bdw\.(\w+)|\b(testing\.\w+)", source))
    today = {name: members(value) if inspect.isclass(value) else [] for name, value in public().items()}
    names = {name for name in released("members", today) if not name.endswith("Error")}
    assert not names - {name for pair in used for name in pair}
    spelled = {entry.split()[-1] for entry in released("flags", dict(flags(weights)))}
    assert not spelled - set(re.findall(r"--[a-z-]+", source))


def test_every_setting_is_still_accepted(tiny_store):
    settings = released("settings", dask.config.get("weights"))
    with dask.config.set({f"weights.{key}": value for key, value in settings.items()}):
        assert len(dw.load_rank(tiny_store[0], device="cpu")) == len(tiny_store[1])
    with dask.config.set({"weights.retries": 3, "weights.timeout": "7s"}):
        config = dw.WeightLoadingConfig("model")
    assert (config.max_retries, config.patience) == (3, 7)
