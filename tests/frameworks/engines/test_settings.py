"""What the plugins do before an engine loads anything. No engine is needed for it."""

import json
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from click.testing import CliRunner

import dask_weights as dw
from dask_weights.cli import weights
from dask_weights.frameworks.engines.folder import engine_model
from dask_weights.frameworks.engines.settings import EngineSettings
from dask_weights.frameworks.engines.versions import SGLANG, VLLM


@pytest.mark.parametrize(
    ("extra_config", "message"),
    [
        ({"mirror": "s3://user:hunter2@b/m"}, "Did you mean 'mirrors'"),
        ({"dtype": "hunter2"}, "Unknown option 'dtype'"),
        ({"strict": "false"}, "true or false"),
        ({"scheduler": 8786}, "an address"),
        ({"source": "s3://b/m", "verify": "no"}, "verify must be true or false"),
        ('["hunter2"]', "must be a mapping"),
    ],
)
def test_a_wrong_option_is_named_and_no_secret_is_shown(extra_config, message):
    with pytest.raises(dw.ConfigError, match=message) as caught:
        EngineSettings.of(extra_config)
    assert "hunter2" not in str(caught.value)


def test_the_source_belongs_to_one_model_so_that_a_draft_or_a_reload_reads_its_own(tmp_path):
    settings = EngineSettings.of({"source": "s3://b/m", "model": "/folder"})
    assert settings.source_of("/folder") == "s3://b/m"
    assert settings.source_of("org/draft", "v2") == "hf://org/draft@v2"
    assert [settings.source_of(model) for model in ("gs://b/new", str(tmp_path))] == [
        "gs://b/new",
        str(tmp_path),
    ]


def test_credentials_stay_with_their_service_and_mirrors_with_their_source():
    options = {"storage_options": {"headers": {"Authorization": "x"}}, "mirrors": ["/copy"], "retries": 1}
    assert dw.options_for("https://a.test/1", "https://a.test/1", **options) == options
    assert dw.options_for("https://a.test/2", "https://a.test/1", **options) == options | {"mirrors": ()}
    assert dw.options_for("https://b.test/1", "https://a.test/1", **options)["storage_options"] == {}


def test_the_engines_folder_has_the_config_and_a_header_without_data(tiny, tiny_store):
    model = engine_model(str(tiny_store[0]), None, EngineSettings())
    file = Path(model.folder, "model.safetensors").read_bytes()
    header = json.loads(file[8:])
    assert {name: (entry["dtype"], entry["shape"]) for name, entry in header.items()} == {
        name: ("F32", list(tensor.shape)) for name, tensor in tiny[1].items()
    }
    assert json.loads(Path(model.folder, "config.json").read_text())["model_type"] == "llama"
    assert model.settings.source_of(model.folder) == str(tiny_store[0])
    assert engine_model(model.folder, None, model.settings).folder == model.folder


def test_a_folder_given_beside_the_source_keeps_its_own_config(tiny_store, tmp_path):
    settings = EngineSettings.of({"source": str(tiny_store[0])})
    with pytest.raises(dw.CheckpointError, match=r"no config\.json"):
        engine_model(str(tmp_path), None, settings)
    (tmp_path / "config.json").write_text("{}")
    folder = Path(engine_model(str(tmp_path), None, settings).folder)
    assert (folder / "config.json").read_text() == "{}" and (folder / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("version", "arguments", "message"),
    [
        ("0.36.1", ["model"], "supports vLLM 0.35, and this is 0.36.1"),
        ("0.35.2rc1", ["model", "--load_format=auto"], "Leave out --load-format"),
        ("0.35.0", ["-tp", "2", "model"], "SOURCE before"),
        ("0.35.0", ["/no/such/folder"], "/no/such/folder"),
    ],
)
def test_the_command_refuses_before_it_imports_vllm(monkeypatch, version, arguments, message):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version if name == "vllm" else real(name))
    result = CliRunner().invoke(weights, ["vllm", "serve", *arguments])
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.parametrize("engine", [VLLM, SGLANG])
def test_an_engines_extra_installs_what_is_supported(engine):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"][engine.package] == [f"{engine.package}=={engine.series}.*"]
    assert "there is none" in engine._replace(package="no-such-engine").problem
