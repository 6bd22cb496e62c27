import sys
from dataclasses import replace

import pytest

import dask_weights as dw
from dask_weights import plugins
from tests.support.checkpoints import llama
from tests.support.planning import offering, planned

HOOK = "import dask_weights as dw\n@dw.hookimpl\n"
STRATEGY = HOOK + "def weights_strategies(): return [dw.Strategy({!r}, ['tp'], lambda *_: [])]"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with one entry point, always named `extra`, on the path."""

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[dask_weights]\nextra = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        plugins.refresh()

    yield write
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)
    plugins.refresh()


def test_each_built_in_strategy_is_a_plugin_of_its_own():
    report = plugins.report()
    assert not report.problems
    offers = {
        plugin.name: plugin.offers for plugin in report.plugins if plugin.distribution == "dask-weights"
    }
    assert all(offers[name] == {"strategies": (name,)} for name in dw.ModelParallelStrategy)
    assert offers["llama"] == {"architectures": ("llama", "mistral", "qwen2", "qwen3")}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def weights_strategies(): return []", "no function is marked"),
        (HOOK + "def weights_strategy(): return []", "unknown hook 'weights_strategy'"),
        (HOOK + "def weights_strategies(config): return []", "PluginValidationError"),
        (HOOK + "def weights_strategies(): raise OSError('no disk')", "no disk"),
        (HOOK + "def weights_strategies(): return ['mine']", "offered a str"),
        (HOOK + "def weights_architectures(): return 3", "not iterable"),
        (
            HOOK + "def weights_architectures(): dw.Architecture('x', [dw.Stack('h', 1, {'a': 1})])",
            "not a rule",
        ),
        (HOOK + "def weights_strategies(): return [dw.Strategy('x', ['sp'], print)]", "axes of 'x'"),
    ],
)
def test_a_broken_plugin_is_named_and_the_others_work(install, source, cause):
    install("broken", source)
    install("sound", STRATEGY.format("sound"))
    [problem] = plugins.report().problems
    assert (problem.plugin, problem.distribution) == ("extra", "broken")
    assert cause in problem.cause
    assert "sound" in plugins.catalog().strategies
    assert str(problem) in planned(*llama(), tp=2).notes


def test_a_plugin_cannot_replace_a_built_in(install):
    install("usurper", STRATEGY.format("tensor"))
    [problem] = plugins.report().problems
    assert "(from usurper) clashes with plugin 'tensor'" in str(problem)
    assert len(planned(*llama(), tp=2).slices[1]) == len(llama()[0])


def test_of_two_plugins_with_one_name_neither_is_guessed_at(install):
    install("one", STRATEGY.format("mine"))
    install("two", STRATEGY.format("mine"))
    with pytest.raises(dw.ConfigError, match=r"\(from one\) clashes with plugin 'extra' \(from two\)"):
        planned(*llama(), strategy="mine", tp=2)


def test_a_second_family_for_one_model_type_is_a_clash():
    with plugins.registered(
        offering(architectures=[replace(plugins.catalog().architectures["gpt2"], name="mine")])
    ):
        assert "over model_type 'gpt2'" in plugins.report().problems[0].cause
        assert "mine" not in plugins.catalog().architectures
    assert not plugins.report().problems
