"""The parts of the vLLM plug-in that need no vLLM. Namespaces stand for its configurations."""

import logging
import operator
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace as Namespace

import pytest

from switchglu import SwitchGLU
from switchglu.integrations import vllm as plugin
from switchglu.integrations.vllm import formats, policy
from switchglu.integrations.vllm.policy import DeclinedError

MODEL = "vllm.model_executor.models.qwen3_moe"


def named(class_name, **fields):
    return type(class_name, (Namespace,), {})(**fields)


def changed(root, path, value):
    parent, _, field = path.rpartition(".")
    owner = operator.attrgetter(parent)(root) if parent else root
    assert hasattr(owner, field)
    setattr(owner, field, value)
    return root


def engine():
    return Namespace(
        model_config=Namespace(enable_sleep_mode=False, enable_cumem_allocator=False),
        offload_config=Namespace(
            uva=Namespace(cpu_offload_gb=0), prefetch=Namespace(offload_group_size=0)
        ),
        kernel_config=Namespace(moe_backend="auto", monokernel=False),
        load_config=Namespace(load_format="auto"),
        parallel_config=Namespace(enable_eplb=False),
        lora_config=None,
        weight_transfer_config=None,
        model_share_config=None,
    )


def moe(activation="silu", limit=None, alpha=None, beta=None, **changes):
    fields = {"dp_size": 1, "pcp_size": 1, "sp_size": 1, "intermediate_pad": None, "use_ep": False}
    fields |= {"num_experts": 128, "intermediate_size": 768}
    fields |= {f"intermediate_size_per_partition{end}": 768 for end in ("", "_unpadded")}
    fields |= {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": beta}
    return Namespace(activation=Namespace(value=activation), **fields | changes)


def layer(class_name="RoutedExperts"):
    return named(
        class_name,
        moe_config=moe(),
        quant_config=Namespace(transform_config=None),
        apply_router_weight_on_input=False,
        expert_map_manager=Namespace(num_fused_shared_experts=0),
    )


def test_the_entry_point_names_register():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    entry = f'"vllm.general_plugins"]\nswitchglu = "{plugin.__name__}:{plugin.register.__name__}"'
    assert entry in project


@pytest.mark.parametrize(("setting", "imported"), [("", "[]"), ("0", "[]"), ("1", "['vllm']")])
def test_nothing_heavy_is_imported_unless_it_is_on(tmp_path, setting, imported):
    (tmp_path / "vllm.py").write_text("__version__ = '0.1.0'")
    code = """import sys, switchglu.integrations.vllm as plugin
plugin.register()
print(sorted({"torch", "transformers", "vllm"} & sys.modules.keys()))"""
    variables = os.environ | {"SWITCHGLU_VLLM": setting}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=variables)
    assert output.decode().strip() == imported


@pytest.mark.parametrize(
    ("release", "setting", "expected"),
    [
        ("0.36.0", "1", [False]),
        ("0.36.2+cpu", "always", [True]),
        ("0.37.0", "always", []),
        ("0.3.6", "1", []),
        ("dev", "1", []),
    ],
)
def test_only_a_tested_release_is_hooked(monkeypatch, caplog, release, setting, expected):
    calls = []
    hooks = Namespace(install=lambda logger, always: calls.append(always))
    monkeypatch.setitem(sys.modules, "vllm", Namespace(__version__=release))
    monkeypatch.setitem(sys.modules, f"{plugin.__name__}.hooks", hooks)
    monkeypatch.setattr(plugin, "logger", logging.getLogger(__name__))
    monkeypatch.setenv("SWITCHGLU_VLLM", setting)
    plugin.register()
    assert calls == expected
    assert (f"this is {release}" in caplog.text) == (not expected)


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SWITCHGLU_VLLM", "yes")
    with pytest.raises(ValueError, match="'yes': expected 0, 1 or always"):
        plugin.register()


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("parallel_config.enable_eplb", True, "EPLB"),
        ("lora_config", Namespace(), "LoRA"),
        ("model_config.enable_sleep_mode", True, "sleep"),
        ("model_config.enable_cumem_allocator", True, "allocator"),
        ("offload_config.uva.cpu_offload_gb", 4, "offloaded"),
        ("offload_config.prefetch.offload_group_size", 8, "offloaded"),
        ("weight_transfer_config", Namespace(), "transfer"),
        ("model_share_config", Namespace(), "shared"),
        ("load_config.load_format", "sharded_state", "sharded_state"),
        ("kernel_config.moe_backend", "marlin", "marlin"),
        ("kernel_config.monokernel", True, "monokernel"),
    ],
)
def test_settings_of_the_engine_are_declined(path, value, reason):
    policy.check_engine(engine(), "layerwise")
    with pytest.raises(DeclinedError, match=reason):
        policy.check_engine(changed(engine(), path, value), "layerwise")


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        *((f"moe_config.{kind}_size", 2, "between ranks") for kind in ("dp", "pcp", "sp")),
        ("apply_router_weight_on_input", True, "scale the input"),
        ("expert_map_manager.num_fused_shared_experts", 1, "fused in"),
        ("moe_config.intermediate_pad", 64, "pads"),
        ("moe_config.intermediate_size_per_partition_unpadded", 704, "pads"),
    ],
)
def test_settings_of_a_layer_are_declined(path, value, reason):
    policy.check_layer(layer(), MODEL)
    with pytest.raises(DeclinedError, match=reason):
        policy.check_layer(changed(layer(), path, value), MODEL)


AWQ = "AutoAWQMoEMethod"
PLAIN, ROWS = formats.Format(), formats.Format(act_bits=8)
BLOCKS, INT8 = (formats.Format(act_bits=8, **{key: True}) for key in ("is_block_fp8", "is_int8"))
INTERLEAVED = changed(layer(), "moe_config", moe("swigluoai"))
TRANSFORMED = changed(layer(), "quant_config.transform_config", Namespace())
MIXTRAL = moe(num_experts=8, intermediate_size=14336)
SPREAD = Namespace(**vars(MIXTRAL) | {"use_ep": True})


@pytest.mark.parametrize(
    ("check", "taken", "declined", "reason"),
    [
        (policy.check_engine, (engine(), "layerwise"), (engine(), "direct"), "RELOAD_MODE"),
        (policy.check_layer, (layer(), MODEL), (layer("Other"), MODEL), "is a Other"),
        (policy.check_layer, (layer(), MODEL), (layer(), "vllm.models.zaya.moe"), "own kernels"),
        (policy.check_format, (layer(), AWQ), (TRANSFORMED, AWQ), "transforms"),
        (policy.check_format, (INTERLEAVED, "GptOssMxfp4MoEMethod"), (INTERLEAVED, AWQ), "rows"),
        (policy.check_speed, (moe(), ROWS, (9, 0)), (moe(), ROWS, (10, 0)), "Hopper"),
        (policy.check_speed, (MIXTRAL, PLAIN, (9, 0)), (MIXTRAL, ROWS, (9, 0)), "few wide"),
        (policy.check_speed, (MIXTRAL, BLOCKS, (9, 0)), (SPREAD, BLOCKS, (9, 0)), "few wide"),
        (policy.check_speed, (moe(), ROWS, (9, 0)), (moe(), INT8, (9, 0)), "int8 weights"),
        (policy.activation_of, (moe("gelu_tanh"),), (moe("gelu"),), "is gelu with"),
        (policy.activation_of, (moe(limit=10.0),), (moe(limit=10.0, alpha=1.7),), "alpha 1.7"),
        (policy.activation_of, (moe("swigluoai", 7.0),), (moe("swigluoai", 5.0),), "limit 5"),
        (formats.format_of, (named("UnquantizedFusedMoEMethod"),), (named("Other"),), "of Other"),
        (formats.Format(None, 128, -1).repeats, (768, 96), (768, 48), "48 columns"),
        (formats.Format(None, 128, -1).repeats, (384, 192), (192, 96), "96 columns"),
        (formats.Format(None, 128).repeats, (768, 384), (768, 192), "192 columns"),
    ],
)
def test_other_guards(check, taken, declined, reason):
    check(*taken)
    with pytest.raises(DeclinedError, match=reason):
        check(*declined)


@pytest.mark.parametrize(
    ("settings", "activation", "more"),
    [
        (moe(), "swiglu", {}),
        (moe(limit=9.0), "clamped_swiglu", {"swiglu_limit": 9}),
        (moe("gelu_tanh"), "geglu", {}),
        (moe("swigluoai"), "clipped_swiglu", {"interleaved": True}),
        (
            moe("swigluoai_uninterleave", 5.0, 1.5, 1.0),
            "clipped_swiglu",
            {"swiglu_limit": 5, "swiglu_alpha": 1.5},
        ),
    ],
)
def test_activations(settings, activation, more):
    keywords = policy.activation_of(settings)
    assert keywords == {"activation": activation, "interleaved": False} | more
    assert SwitchGLU.supports(4, 128, 128, **keywords)


@pytest.mark.parametrize(("share", "repeats"), [(768, 1), (384, 1), (192, 2), (96, 4)])
def test_groups_are_cut_until_a_share_holds_whole_ones(share, repeats):
    settings = Namespace(weight_bits=4, group_size=128, zero_point=True)
    form = formats.format_of(named(AWQ, quant_config=settings))
    assert form.repeats(768, share) == repeats
    assert form.act_bits is None
    assert SwitchGLU.supports(128, 2048, share, quantization_config=form.quantization_config)


def test_fp8_gets_8_bit_activations():
    method = named("CompressedTensorsW8A8Fp8MoEMethod", weight_block_size=[128, 128])
    assert formats.format_of(method).act_bits == 8


def test_gpt_oss_is_cut_between_groups():
    def share(size, rank):
        sizes = {"intermediate_size": size, "intermediate_size_per_partition": size // 4}
        settings = moe(tp_size=4, tp_rank=rank, **sizes)
        return formats.shard_size_of(named("GptOssMxfp4MoEMethod", moe=settings))

    assert [share(2880, rank) for rank in range(4)] == [736, 736, 736, 672]
    with pytest.raises(DeclinedError, match="no columns"):
        share(160, 0)


def test_the_log_line():
    assert policy.summary([None, None]) == "switchglu runs 2 of 2 expert layers"
    assert policy.summary([None, "x", "y", "x"]) == (
        "switchglu runs 1 of 4 expert layers; vLLM keeps 2 because x; vLLM keeps 1 because y"
    )
