"""An MTP head drafts what transformers' does, whatever the steps that led there."""

import numpy as np
import pytest

import decoder_models
from decoder_models import PROMPT, error
from mtp_heads import TheirHead, add_head
from switchglu import Model, _core
from switchglu._model import Sampling
from test_decoder_families import edited
from test_gguf_families import EXPECTED, FOLDER, gguf, rewrite

FAMILIES = ["glm4_moe", "qwen3_next", "qwen3_5_moe", "qwen4_moe"]
SINKS = "mtp.layers.0.self_attn.sinks"
# The shared noise outweighs the logits, so the drafts of a random head are often accepted.
WARM = {"temperature": 3, "seed": 1, "ignore_eos": True}


@pytest.fixture(autouse=True)
def never_back_off(monkeypatch):
    monkeypatch.setenv("SWITCHGLU_DRAFT_COST", "0")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns the folder of a family's model with a head, and its class."""
    made = {}

    def get(family):
        if family not in made:
            model, folder = decoder_models.build(family), tmp_path_factory.mktemp(family)
            model.save_pretrained(folder)
            add_head(folder, model)
            made[family] = folder, type(model)
        return made[family]

    return get


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers(family, saved, device):
    theirs = TheirHead(*saved(family))
    ours = Model.load(saved(family)[0], device=device, dtype="float32")._inner
    for length in (2, 3, 65, 66, 150, 520 if device.type == "cpu" else 4100):
        prompt = PROMPT[:length]
        assert error(ours.draft_logits(prompt), theirs.logits(prompt)[0]) < 1e-4, length


@pytest.mark.parametrize("family", FAMILIES)
def test_a_draft_continues_from_the_heads_own_hidden_state(family, saved, device):
    theirs = TheirHead(*saved(family))
    ours = Model.load(saved(family)[0], device=device, dtype="float32")._inner
    batcher = _core.Batcher(ours, 1024, 3, speculate=3)
    request = Sampling(9, temperature=0, ignore_eos=True).request
    prompts = {batcher.submit(request(PROMPT[:n])): PROMPT[:n] for n in (1, 30, 130)}
    for number, token, _ in batcher.step():
        assert (
            batcher.draft(number) == theirs.logits([*prompts[number], token], 3).argmax(1).tolist()
        )


@pytest.mark.parametrize("family", EXPECTED["draft_logits"])
def test_the_head_of_a_gguf_file(family, device):
    ours = Model.load(FOLDER / f"{family}.gguf", device=device, dtype="float32")._inner
    logits = np.array(ours.draft_logits(EXPECTED["prompt"]))
    assert error(logits, EXPECTED["draft_logits"][family]) < 1e-4


def drafts_along(batcher, prompt, max_tokens, **settings):
    """Returns the prompt with its new tokens, and the draft at each length where there was one."""
    ids, drafts = [*prompt], {}
    number = batcher.submit(Sampling(max_tokens, **settings or WARM).request(prompt))
    while batcher.running or batcher.waiting:
        ids += [token for each, token, _ in batcher.step() if each == number]
        if draft := batcher.draft(number):
            drafts[len(ids)] = draft
    return ids, drafts


@pytest.mark.parametrize("family", EXPECTED["draft_logits"])
def test_a_draft_depends_only_on_the_tokens_before_it(family, device):
    """Neither rejected drafts, other sequences nor the end of a turn leave a trace in the head."""
    model = Model.load(FOLDER / f"{family}.gguf", device=device, batch_invariant=True)._inner
    batcher = _core.Batcher(model, 1024, 3, caches_prefixes=True, speculate=4)
    for other in ([1] * 7, [2] * 90):
        batcher.submit(Sampling(50, **WARM).request(other))
    first, drafts = drafts_along(batcher, EXPECTED["prompt"], 70)
    ids, later = drafts_along(batcher, first, 70)

    accepted = []
    for length, draft in (drafts | later).items():
        fresh = _core.Batcher(model, 256, 1, speculate=4)
        number = fresh.submit(Sampling(9, **WARM).request(ids[: length - 1]))
        assert fresh.step()[0][1] == ids[length - 1]
        assert all(np.equal(*pair) for pair in zip(draft, fresh.draft(number), strict=False))
        accepted.append(draft == ids[length : length + len(draft)])
    assert 3 < sum(accepted) < len(accepted) - 3


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe"])
def test_the_head_keeps_its_keys_while_the_model_runs_ahead(family, device, monkeypatch):
    """Greedy drafts are mostly rejected, so it backs off and runs ahead between them."""
    model = Model.load(FOLDER / f"{family}.gguf", device=device, batch_invariant=True)._inner
    monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", "1")
    monkeypatch.setenv("SWITCHGLU_DRAFT_COST", "15")
    batcher = _core.Batcher(model, 1024, 2, caches_prefixes=family == "glm4_moe", speculate=1)
    greedy = {"temperature": 0, "ignore_eos": True}
    batcher.submit(Sampling(60, **greedy).request([1] * 7))
    ids, drafts = drafts_along(batcher, EXPECTED["prompt"], 150, **greedy)
    assert 10 < len(drafts) < 100

    for length, draft in drafts.items():
        fresh = _core.Batcher(model, 256, 1, speculate=1)
        number = fresh.submit(Sampling(9, **greedy).request(ids[: length - 1]))
        fresh.step()
        assert draft == fresh.draft(number)


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe"])
def test_a_head_is_quantized_with_its_model(family, saved, device):
    exact, ours = (Model.load(saved(family)[0], device=device, bits=n)._inner for n in (None, 8))
    assert (
        1e-4 < error(np.array(ours.draft_logits(PROMPT[:9])), exact.draft_logits(PROMPT[:9])) < 0.1
    )


@pytest.mark.parametrize("name", ["Q8_0", "Q4_1"])
def test_a_projection_in_blocks_is_cut_exactly(name, tmp_path):
    kind = gguf.GGMLQuantizationType[name]

    def logits(path, change):
        rewrite(
            FOLDER / "qwen3_next.gguf",
            tmp_path / path,
            lambda name, values: change(values) if "eh_proj" in name else (values, None),
        )
        return np.array(Model.load(tmp_path / path)._inner.draft_logits(EXPECTED["prompt"]))

    blocks = logits("blocks.gguf", lambda values: (gguf.quantize(values, kind), kind))
    twin = logits("twin.gguf", lambda v: (gguf.dequantize(gguf.quantize(v, kind), kind), None))
    assert error(blocks, twin) < 1e-5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop("mtp.fc.weight"), r"mtp\.fc"),
        (lambda tensors: tensors.update({SINKS: np.ones(4, np.float32)}), "sinks has no place"),
    ],
)
def test_a_head_is_read_only_by_those_who_draft_with_it(
    change, words, saved, tmp_path, monkeypatch
):
    model = Model.load(edited(saved("qwen3_5_moe")[0], tmp_path, tensors=change))
    expected = model.generate([1, 2], 9, **WARM)
    with pytest.raises(ValueError, match=f"the MTP head cannot be loaded: .*{words}"):
        model.generate([1, 2], 9, speculate=1)
    monkeypatch.setenv("SWITCHGLU_MTP", "0")
    assert model.generate([1, 2], 9, speculate=1, **WARM) == expected


def test_it_backs_off_from_drafts_that_a_grammar_refuses(monkeypatch):
    def drafts_made(cost):
        monkeypatch.setenv("SWITCHGLU_DRAFT_COST", cost)
        batcher = _core.Batcher(Model.load(FOLDER / "glm4_moe.gguf")._inner, 256, 1, speculate=3)
        number = batcher.submit(Sampling(200, **WARM).request([1]))
        while batcher.step():
            batcher.allow(number, b"\xff" * 4)  # The draft ends with the masks, so at once.
        assert (batcher.drafts.by_mtp_head, batcher.drafts.accepted) == (True, 0)
        return batcher.drafts.made

    assert drafts_made("0") > 180
    assert drafts_made("50") <= 0.05 * 200 / 0.5


def test_a_head_outlasts_its_deleted_file_but_not_a_changed_one(saved, tmp_path):
    folders = [edited(saved("qwen3_5_moe")[0], tmp_path / name) for name in ("deleted", "changed")]
    deleted, changed = map(Model.load, folders)
    (folders[0] / "model.safetensors").unlink()
    (folders[1] / "model.safetensors").write_bytes(b"")
    assert deleted.generate([1, 2], 20, speculate=3, **WARM) == deleted.generate([1, 2], 20, **WARM)
    with pytest.raises(ValueError, match="written to"):
        changed.generate([1, 2], 20, speculate=3)


def test_a_head_that_overflows_drafts_nothing(saved, tmp_path):
    def overflow(tensors):
        tensors["mtp.norm.weight"] = np.full_like(tensors["mtp.norm.weight"], 3e38)

    model = Model.load(edited(saved("qwen3_5_moe")[0], tmp_path, tensors=overflow))
    ids, drafts = drafts_along(_core.Batcher(model._inner, 64, 1, speculate=3), [1, 2], 20)
    assert (ids[2:], drafts) == (model.generate([1, 2], 20, **WARM), {})


def test_a_model_without_a_head_has_no_draft_logits():
    model = Model.load(FOLDER / "qwen3_moe.gguf")._inner
    with pytest.raises(ValueError, match="no MTP head"):
        model.draft_logits([1, 2])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen4_moe"])
def test_wide_heads_verify_by_flash_decoding_in_a_long_context(family, saved, device):
    model = Model.load(saved(family)[0], device=device, dtype="float32")
    expected = model.generate(PROMPT[:700], 40, **WARM)
    assert model.generate(PROMPT[:700], 40, speculate=3, **WARM) == expected
