"""`from_pretrained` on each family and format, against transformers and mlx-lm themselves."""

import copy
import json
import shutil

import numpy as np
import pytest

import oracle
import samples
import schemes
import switchglu
import tiny_models as tiny
from switchglu.cli.quantize import quantize as command
from tiny_models import LAYERS, experts_of, layers_of, logits, transformers
from with_torch import to_array, torch

pytestmark = pytest.mark.filterwarnings("error:switchglu")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's unquantized folder, which no test may change."""
    root = tmp_path_factory.mktemp("saved")

    def folder_of(family):
        if not (root / family).exists():
            tiny.model_of(family).save_pretrained(root / family)
        return root / family

    return folder_of


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved("qwen3_moe"), tmp_path / "a model, 模型")


def holding(tensors, source, folder):
    """transformers' own model, with these weights."""
    shutil.copytree(source, folder)
    schemes.write_tensors(folder, tensors)
    kind = getattr(transformers, config_of(folder)["architectures"][0])
    return kind.from_pretrained(folder)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def bits_a_weight(model):
    return 8 * layers_of(model)[0].weight_bytes / (4 * 3 * 128 * 64)


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_unquantized(family, as_published, tmp_path):
    theirs = tiny.model_of(family)
    theirs.save_pretrained(tmp_path, save_original_format=as_published)
    ours = switchglu.from_pretrained(tmp_path)
    assert type(ours) is type(theirs)
    assert not ours.training
    tiny.assert_same_model(ours, theirs)
    ours.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(type(theirs).from_pretrained(tmp_path / "again")), logits(theirs))


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("qwen3_moe", scheme) for scheme in schemes.SCHEMES),
        ("deepseek_v3", "fp8"),
        ("gemma4", "fp8"),
        ("glm4_moe", "float-quantized"),
        ("gpt_oss", "mxfp4"),
        ("mixtral", "awq"),
        ("olmoe", "nvfp4-modelopt"),
        ("phimoe", "pack-quantized"),
        ("qwen2_moe", "gptq"),
        ("qwen3_next", "nvfp4-compressed"),
        ("qwen3_vl_moe", "fp8"),
    ],
)
def test_each_format(family, scheme, saved, device, tmp_path, capfd, monkeypatch):
    tensors = schemes.write_quantized(saved(family), tmp_path / "ours", scheme)
    theirs = holding(tensors, saved(family), tmp_path / "theirs").to(device)
    ours = switchglu.from_pretrained(tmp_path / "ours", device=device)
    tiny.assert_same_model(ours, theirs)
    assert bits_a_weight(ours) < 12
    assert not [weight for experts in experts_of(ours) for weight in experts.parameters()]
    twin = copy.deepcopy(ours)
    for layer in layers_of(twin):
        layer.packed.zero_()
    schemes.files.save_model(ours, tmp_path / "state.safetensors")
    schemes.files.load_model(twin, tmp_path / "state.safetensors")
    assert torch.equal(logits(twin), logits(ours))
    monkeypatch.setenv("SWITCHGLU_TRACE", "1")
    logits(ours)
    assert capfd.readouterr().err.count("path=fused") == LAYERS


@pytest.mark.parametrize("folder", samples.MODELS, ids=lambda folder: folder.name)
@torch.no_grad()
def test_the_reference_models(folder, device):
    expected = json.loads((folder / "expected.json").read_text())
    prompt = torch.tensor([expected["prompt_ids"]], device=device)
    exact = switchglu.from_pretrained(folder, device=device, dtype="float32")
    last = samples.read_file(folder / "expected.safetensors")["logits"]
    oracle.assert_close(to_array(exact(prompt).logits[0, -1]), last)

    model = switchglu.from_pretrained(folder, device=device)
    assert model.dtype == (torch.float16 if folder.name == "qwen2_moe" else torch.bfloat16)
    ids = model.generate(prompt, max_new_tokens=32, do_sample=False)
    assert ids[0, prompt.shape[1] :].tolist() == expected["greedy_ids"]


def publish(family, folder):
    """Saves a model as its makers did, with the keys of transformers 4, which mlx-lm expects."""
    model = tiny.model_of(family)
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")
    config = config_of(folder) | {"vocab_size": 128}
    text = config.get("text_config", config)
    rope = text["rope_parameters"]
    text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    text |= {"rope_scaling": None} | tiny.SETTINGS[family]
    if family == "qwen3_vl_moe":
        text |= {"norm_topk_prob": True, "tie_word_embeddings": False}
        stacks = {name: t.mT for name, t in model.state_dict().items() if ".experts." in name}
        schemes.write_tensors(folder, model.state_dict() | stacks)
    configure(folder, **config)
    return model


def through_mlx_lm(source, folder, quantized):
    """Converts as `mlx_lm.convert` does, and gives mlx-lm's logits."""
    mx, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    with mx.stream(mx.cpu):
        model, config = utils.load_model(source)
        if quantized:
            model, config = utils.quantize_model(model, config, 64, 4)
        theirs = np.array(model(mx.array(tiny.PROMPT.tolist())))
        utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    return theirs


# mlx-lm converts only a gpt-oss that is already quantized, such as the reference model.
@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "gpt_oss"])
def test_each_family_from_mlx_lm(family, tmp_path):
    source, plain, quantized = (tmp_path / name for name in ("source", "plain", "quantized"))
    original = publish(family, source)
    through_mlx_lm(source, plain, quantized=False)
    for folder in (source, plain):
        tiny.assert_same_model(switchglu.from_pretrained(folder), original)

    theirs = through_mlx_lm(source, quantized, quantized=True)
    ours = switchglu.from_pretrained(quantized)
    assert bits_a_weight(ours) < 8
    if family != "phimoe":  # mlx-lm routes its tokens by another rule.
        oracle.assert_close(to_array(logits(ours)), theirs)


def test_a_vision_tower_sees_an_image(saved):
    ours, theirs = switchglu.from_pretrained(saved("qwen3_vl_moe")), tiny.model_of("qwen3_vl_moe")
    ids = torch.tensor([[1, 120, 2, 3]])
    image = {"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    image["mm_token_type_ids"] = (ids == 120).int()
    for model in (ours, theirs):
        model.config.image_token_id = 120
    with torch.no_grad():
        tiny.assert_close(ours(ids, **image).logits, theirs(ids, **image).logits)


def test_mlx_vlms_vision_tower_is_left_out_with_a_warning(tmp_path):
    source = samples.REFERENCE / "models" / "qwen3_vl_moe"
    shutil.copy(source / "config.json", tmp_path)
    tower = {"vision_tower.patch_embed.proj.weight": torch.ones(2, 2)}
    schemes.write_tensors(tmp_path, samples.without(schemes.read_tensors(source), "logits") | tower)
    with pytest.warns(UserWarning, match="the text model .* without vision_tower"):
        ours = switchglu.from_pretrained(tmp_path)
    assert torch.equal(logits(ours), logits(switchglu.from_pretrained(source)))


def test_generate_compiles_its_steps(folder, device):
    ours = switchglu.from_pretrained(folder, device=device)
    assert tiny.compiled_greedy(ours) == tiny.greedy(tiny.model_of("qwen3_moe"))


def test_the_type_is_the_one_asked_for_and_can_change(folder):
    ours = switchglu.from_pretrained(folder / "model.safetensors", dtype=torch.float16)
    assert logits(ours).dtype == torch.float16
    assert logits(ours.float()).dtype == torch.float32


def test_it_is_already_patched_and_cannot_be_saved_if_quantized(folder, tmp_path):
    schemes.write_quantized(folder, tmp_path / "gptq", "gptq")
    ours = switchglu.from_pretrained(tmp_path / "gptq")
    assert switchglu.patch(ours) == 0
    with pytest.raises(ValueError, match="not serializable"):
        ours.save_pretrained(tmp_path / "out")


def test_one_quantized_expert_among_unquantized_ones_is_not_lost(folder, tmp_path):
    settings = {"bits": 4, "group_size": 64, "sym": True, "checkpoint_format": "gptq"}
    scheme = schemes.declared(
        schemes.gptq, {"quant_method": "gptq"}, r".*experts\.2\.\w+\.weight", **settings
    )
    tensors = schemes.write_quantized(folder, tmp_path / "mixed", scheme)
    ours = switchglu.from_pretrained(tmp_path / "mixed")
    tiny.assert_same_model(ours, holding(tensors, folder, tmp_path / "theirs"))
    names = {
        f"model.layers.0.mlp.experts.{name}" for name in ("1.up_proj.weight", "2.up_proj.scales")
    }
    assert names < ours.state_dict().keys()
    with pytest.raises(ValueError, match="not serializable"):
        ours.save_pretrained(tmp_path / "out")


@pytest.mark.parametrize("how", [{"bits": 3}, {"mode": "mxfp4"}, {"mode": "mxfp8"}], ids=str)
def test_patch_gives_the_experts_that_the_command_writes(how, device, tmp_path):
    model = tiny.model_of("mixtral").bfloat16()
    model.save_pretrained(tmp_path)
    command(str(tmp_path), tmp_path / "out", **how)

    def experts(model):
        return {name: t for name, t in model.state_dict().items() if ".experts." in name}

    expected = experts(switchglu.from_pretrained(tmp_path / "out"))
    assert any(name.endswith(".scales") for name in expected)
    for ours in (model.to(device), switchglu.from_pretrained(tmp_path, device=device)):
        assert switchglu.patch(ours, **how) == LAYERS
        torch.testing.assert_close(experts(ours), expected, rtol=0, atol=0)


def test_json_as_people_save_it(folder):
    config = config_of(folder) | {"hidden_size": 128.0, "rms_norm_eps": None, "unused": np.nan}
    config |= {"quantization_config": None, "limits": [0, {"__float__": "Infinity"}]}
    sampling = {"do_sample": True, "top_k": 5.0, "top_p": None, "eos_token_id": [7.0, 9]}
    for name, settings in {"config": config, "generation_config": sampling}.items():
        text = json.dumps(settings, indent=1).replace("\n", "\r\n")
        (folder / f"{name}.json").write_bytes(text.encode("utf-8-sig"))
    ours = switchglu.from_pretrained(str(folder))
    tiny.assert_close(logits(ours), logits(tiny.model_of("qwen3_moe")))
    assert ours.config.limits == [0, np.inf]
    assert (
        repr([ours.generation_config.top_k, ours.generation_config.eos_token_id]) == "[5, [7, 9]]"
    )


def test_a_hub_id_in_the_cache(folder, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    root, commit = tmp_path / "models--owner--tiny", "1" * 40
    for part in (root / "refs", root / "snapshots" / commit):
        part.mkdir(parents=True)
    (root / "refs" / "main").write_text(commit)
    for path in folder.iterdir():
        (root / "snapshots" / commit / path.name).symlink_to(path)
    ours = switchglu.from_pretrained("owner/tiny")
    assert ours.name_or_path == "owner/tiny"
    tiny.assert_same_model(ours, tiny.model_of("qwen3_moe"))

    (root / "refs" / "main").rename(root / "refs" / "v1")
    tiny.assert_same_model(switchglu.from_pretrained("owner/tiny", revision="v1"), ours)
    with pytest.raises(FileNotFoundError, match="neither whole in the hub's cache"):
        switchglu.from_pretrained("owner/tiny")
    with pytest.raises(ValueError, match="is a path and has none"):
        switchglu.from_pretrained(folder, revision="v1")


def test_draft_layers_are_left_out(tmp_path):
    theirs = tiny.build("glm4_moe", num_hidden_layers=LAYERS + 1)
    theirs.save_pretrained(tmp_path)
    configure(tmp_path, num_hidden_layers=LAYERS, num_nextn_predict_layers=0)
    with pytest.raises(ValueError, match=r"no place for: model\.layers\.2\."):
        switchglu.from_pretrained(tmp_path)
    configure(tmp_path, num_nextn_predict_layers=1)
    theirs.config.num_hidden_layers = LAYERS
    del theirs.model.layers[LAYERS]
    tiny.assert_same_model(switchglu.from_pretrained(tmp_path), theirs)


def test_autogptqs_biases_of_zero_change_nothing(folder, tmp_path):
    schemes.write_quantized(folder, gptq := tmp_path / "gptq", "gptq")
    expected, tensors = logits(switchglu.from_pretrained(gptq)), schemes.read_tensors(gptq)
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = torch.zeros_like(tensors[name][0])
    schemes.write_tensors(gptq, tensors)
    tiny.assert_close(logits(switchglu.from_pretrained(gptq)), expected)


def edit(change):
    return lambda folder: schemes.write_tensors(folder, change(schemes.read_tensors(folder)))


def adding(name, tensor):
    return edit(lambda tensors: tensors | {name: tensor})


def dropping(part):
    return edit(lambda tensors: samples.without(tensors, part))


def setting(**changes):
    return lambda folder: configure(folder, **changes)


FAULTS = [
    (dropping("0.self_attn.q_proj"), "lacks tensors .*layers.0.self_attn.q_proj.weight"),
    (dropping("1.mlp.experts"), "no experts for model.layers.1.mlp.experts"),
    (dropping("experts"), "no experts under any prefix"),
    (adding("model.extra", torch.ones(1)), "no place for: model.extra"),
    (adding("lm_head.bias", torch.ones(128)), "no place for: lm_head.bias"),
    (adding("model.norm.weight", torch.ones(3)), r"model.norm.weight has shape \[3\]"),
    (setting(moe_intermediate_size=32), r"\(4, 128, 64\): config.json gives \(4, 128, 32\)"),
    (setting(hidden_act="relu"), "relu"),
    (setting(hidden_size="wide"), "refuses config.json: .*hidden_size"),
    (setting(model_type="mine"), "has no model_type 'mine'"),
    (setting(model_type=None), "config.json has no model_type"),
    (setting(quantization_config={"quant_method": "hqq"}), "hqq"),
    (lambda folder: (folder / "generation_config.json").write_text("{"), "json is not JSON"),
]


@pytest.mark.parametrize(("fault", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named(folder, fault, message):
    fault(folder)
    with pytest.raises(ValueError, match=message):
        switchglu.from_pretrained(folder)


def test_experts_without_the_models_biases_are_refused(saved, tmp_path):
    shutil.copytree(saved("gpt_oss"), tmp_path, dirs_exist_ok=True)
    dropping("down_proj_bias")(tmp_path)
    with pytest.raises(ValueError, match=r"down_proj_bias is missing"):
        switchglu.from_pretrained(tmp_path)


def test_experts_with_biases_that_the_model_lacks_are_refused(folder):
    biases = {f"model.layers.0.mlp.experts.{e}.up_proj.bias": torch.ones(64) for e in range(4)}
    edit(lambda tensors: tensors | biases)(folder)
    with pytest.raises(ValueError, match=r"up projection .* has a bias, unlike the model"):
        switchglu.from_pretrained(folder)


def test_an_mlx_checkpoint_of_an_unknown_family_is_refused(tmp_path):
    samples.write_model(tmp_path, samples.layer(), model_type="ernie4_5_moe")
    with pytest.raises(ValueError, match=r"what mlx-lm changes .*'ernie4_5_moe' is not known"):
        switchglu.from_pretrained(tmp_path)


def test_arguments_mean_what_they_do_in_transformers(folder, monkeypatch):
    assert switchglu.from_pretrained(folder, dtype="auto").dtype == torch.float32
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 63)
    for device in (63, "cuda"):
        with pytest.raises(ValueError, match="cuda:63"):
            switchglu.from_pretrained(folder, device=device)


def test_bad_arguments(folder):
    with pytest.raises(ValueError, match="dtype is int8"):
        switchglu.from_pretrained(folder, dtype=torch.int8)
    with pytest.raises(ValueError, match="mps"):
        switchglu.from_pretrained(folder, device="mps")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        switchglu.from_pretrained(folder / "absent")
    (folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        switchglu.from_pretrained(folder)
