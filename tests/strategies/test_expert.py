import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dask_weights as dw
from dask_weights import plugins
from dask_weights_plugins.architectures.dense import llama as tables
from tests.support.checkpoints import llama, save
from tests.support.planning import holders, offering, planned, shaped, shards

WIDTH = dw.Units("expert features", 16)
MOE = {
    "router": dw.WHOLE,
    "experts.<expert>.up": dw.expert("experts", dw.column(WIDTH)),
    "experts.<expert>.down": dw.expert("experts", dw.row(WIDTH)),
    "experts.in_out": dw.stacked("experts", dw.along(2, WIDTH, WIDTH)),
    "experts.out_in": dw.stacked("experts", dw.along(1, WIDTH, WIDTH)),
    "experts.down_bias": dw.stacked("experts", dw.AFTER_REDUCE),
    "experts.up_{blocks,scales}": dw.stacked("experts", dw.uncut("it is quantised with 'mxfp4'")),
}
LAYER = "model.layers.3."


@pytest.fixture(autouse=True)
def family():
    stack = dw.Stack("layers", "num_hidden_layers", tables.ATTENTION | tables.MLP | tables.NORMS | MOE)
    moe = dw.Architecture("toy-moe", [stack], tables.FIRST, tables.LAST, prefixes=["model"])
    with plugins.registered(offering(architectures=[moe])):
        yield


def model(experts=12):
    tensors, config = llama()
    shapes = {"router.weight": (experts, 32), "experts.down_bias": (experts, 32)}
    shapes |= {"experts.in_out": (experts, 32, 32), "experts.out_in": (experts, 32, 32)}
    for n in range(experts):
        shapes |= {f"experts.{n}.up.weight": (16, 32), f"experts.{n}.down.weight": (32, 16)}
    random = np.random.default_rng(0)
    tensors |= {
        f"model.layers.{n}.{name}": random.random(shape) for n in range(4) for name, shape in shapes.items()
    }
    return dict(sorted(tensors.items())), config | {"model_type": "toy-moe", "experts": experts}


@pytest.mark.parametrize(
    ("sizes", "expected"),  # for each rank: its experts, and which part of how many it has of each
    [
        ({"tp": 2, "ep": 2}, [(0, 6, 0, 1), (6, 12, 0, 1)]),
        ({"ep": 3}, [(0, 4, 0, 1), (4, 8, 0, 1), (8, 12, 0, 1)]),
        ({"tp": 2}, [(0, 12, 0, 2), (0, 12, 1, 2)]),
        ({"tp": 4, "ep": 2}, [(0, 6, 0, 2), (0, 6, 1, 2), (6, 12, 0, 2), (6, 12, 1, 2)]),
        ({"tp": 2, "ep": 4}, [(0, 3, 0, 1), (3, 6, 0, 1), (6, 9, 0, 1), (9, 12, 0, 1)]),
        ({"ep": 2, "dp": 4}, [(0, 6, 0, 1), (6, 12, 0, 1)] * 2),
        ({"tp": 2, "ep": 2, "dp": 2}, [(0, 6, 0, 1), (6, 12, 0, 1)] * 2),
        (
            {"tp": 2, "ep": 4, "pp": 2},
            [None, None, (0, 3, 0, 1), (3, 6, 0, 1), None, None, (6, 9, 0, 1), (9, 12, 0, 1)],
        ),
    ],
)
def test_a_rank_holds_its_own_experts_and_no_others(sizes, expected):
    tensors, config = model()
    whole = {name.removeprefix(LAYER): array for name, array in tensors.items()}
    for rank, (shard, own) in enumerate(zip(shards(tensors, config, **sizes), expected, strict=True)):
        held = {name.removeprefix(LAYER): array for name, array in shard.items() if name.startswith(LAYER)}
        if own is None:
            assert not held
            continue
        first, stop, part, ways = own
        width = np.split(np.arange(16), ways)[part]
        assert {name for name in held if name.endswith(".up.weight")} == {
            f"experts.{n}.up.weight" for n in range(first, stop)
        }
        for n in range(first, stop):
            assert_array_equal(held[f"experts.{n}.up.weight"], whole[f"experts.{n}.up.weight"][width])
            assert_array_equal(held[f"experts.{n}.down.weight"], whole[f"experts.{n}.down.weight"][:, width])
        # Both stacks are square, so only the family tells their orientation.
        both = np.r_[width, 16 + width]
        assert_array_equal(held["experts.in_out"], whole["experts.in_out"][first:stop, :, both])
        assert_array_equal(held["experts.out_in"], whole["experts.out_in"][first:stop, both])
        assert_array_equal(held["experts.down_bias"], whole["experts.down_bias"][first:stop])
        assert_array_equal(held["router.weight"], whole["router.weight"])
        tp = sizes.get("tp", 1)
        assert_array_equal(
            held["self_attn.q_proj.weight"], np.split(whole["self_attn.q_proj.weight"], tp)[rank % tp]
        )


def test_an_experts_bias_waits_for_a_reduce_only_if_the_expert_is_cut():
    marks = [
        planned(*model(), tp=4, ep=ep).slices[0][LAYER + "experts.down_bias"].add_after_reduce
        for ep in (2, 4)
    ]
    assert marks == [True, False]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"ep": 5}, r"5 ways: there are 12\.\nValid ep for this model: 1, 2, 3, 4, 6, 12\."),
        ({"tp": 2, "ep": 3}, "ep must divide tp, or be a multiple"),
        ({"tp": 2, "ep": 4, "dp": 3}, r"Valid ep for these sizes: 1, 2, 6\."),
        ({"tp": 8, "ep": 2}, r"Valid tp for this model with ep=2: 1, 2, 4\."),
    ],
)
def test_sizes_that_do_not_fit_the_experts_are_refused(sizes, message):
    with pytest.raises(dw.PlanError, match=message):
        planned(*model(), **sizes)


def test_a_dense_model_is_refused_ep():
    with pytest.raises(dw.PlanError, match="no routed experts"):
        planned(*llama(), ep=2)


def test_a_tensor_that_may_belong_to_the_experts_is_not_left_behind():
    tensors, config = model()
    with pytest.raises(dw.PlanError, match=r"Cannot place .*experts\.in_out_scale with ep=2"):
        planned(tensors | shaped({LAYER + "experts.in_out_scale": (12, 4, 4)}), config, ep=2)
    with pytest.raises(dw.PlanError, match=r"shape is \[12, 32\], but the config gives 16 experts"):
        planned(tensors, config | {"experts": 16}, ep=2)


def test_experts_beyond_the_configs_count_refuse_ep_but_not_a_pipeline():
    tensors, config = model()
    tensors |= shaped({LAYER + "experts.12.up.weight": (16, 32)})
    with pytest.raises(dw.PlanError, match="it is of expert 12, but the config gives 12 experts"):
        planned(tensors, config, ep=2)
    assert holders(planned(tensors, config, pp=2), LAYER + "experts.12.up.weight") == [1]


def test_experts_in_a_scheme_that_cannot_be_cut_still_spread_whole():
    tensors, config = model()
    tensors |= shaped(
        {LAYER + "experts.up_blocks": (12, 32, 1, 16), LAYER + "experts.up_scales": (12, 32, 1)}, "uint8"
    )
    config["quantization_config"] = {"quant_method": "mxfp4"}
    for sizes in ({"ep": 2}, {"ep": 2, "tp": 2}):
        assert planned(tensors, config, **sizes).slices[1][LAYER + "experts.up_scales"].parts[0].box[0] == (
            6,
            12,
        )
    with pytest.raises(dw.PlanError, match=r"up_blocks 2 ways: it is quantised with 'mxfp4'"):
        planned(tensors, config, tp=2)

    tensors |= shaped({LAYER + "experts.7.up.weight.absmax": (8,)})
    config["quantization_config"] = {"quant_method": "bitsandbytes"}
    assert holders(planned(tensors, config, ep=2), LAYER + "experts.7.up.weight.absmax") == [1]


@pytest.mark.parametrize("converted", [False, True])
def test_a_rank_reads_only_its_own_experts(tmp_path, converted):
    tensors, config = model()
    source = save(tmp_path / "model", tensors, config)
    if converted:
        dw.convert(source, source := tmp_path / "model.zarr")
    shard = dw.load_rank(source, 1, ep=3, device="cpu")
    assert_array_equal(shard[LAYER + "experts.in_out"], tensors[LAYER + "experts.in_out"][4:8])
    own = sum(array.nbytes // (3 if ".experts." in name else 1) for name, array in tensors.items())
    assert shard.stats.bytes_transferred == pytest.approx(own, rel=0.01)
