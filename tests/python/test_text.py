"""Tokenizers, chat templates, and the way from new tokens to a reply."""

import json
from contextlib import closing
from datetime import datetime

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, processors

import samples
from switchglu.text import Prompt, Prompter, PromptTooLongError, Reply, join
from switchglu.text.messages import read_messages
from switchglu.text.reply import Stops
from switchglu.text.tokenizer import Tokenizer
from texts import QWEN, expected, variant

HELLO = [{"role": "user", "content": "Hello"}]
SILENCE = [{"role": "user", "content": ""}]  # For a template that writes no message.
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"]


def chat(folder, messages=HELLO, **variables):
    with closing(Prompter(folder)) as prompter:
        return prompter.chat(messages, variables)


def with_template(folder, source):
    return variant(folder, {"chat_template.jinja": source})


def qwen_tokenizer():
    return tokenizers.Tokenizer.from_file(str(QWEN / "tokenizer.json"))


def saved(folder, inner):
    inner.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def play(tokenizer, ids, chat="", stops=(), finish="length", ignore_eos=False):
    """The reply, and what it gave for each token."""
    reply = Reply(tokenizer, Prompt(tokenizer.encode(chat or ""), chat), stops, ignore_eos)
    deltas = []
    for count, token in enumerate(ids, 1):
        if reply.finish is None:
            deltas.append(reply.add(token, finish if count == len(ids) else None))
    return reply, deltas


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(QWEN)


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """Like Mixtral's: it marks spaces, drops the first one, and spells unknown letters in bytes."""
    names = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = tokenizers.Tokenizer(
        models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True)
    )
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    inner.add_special_tokens(["<s>"])
    return saved(tmp_path_factory.mktemp("fallback"), inner)


@pytest.mark.parametrize("folder", samples.MODELS, ids=lambda folder: folder.name)
def test_reference_texts(folder):
    reference, tokenizer = expected(folder), Tokenizer(folder)
    prompt = chat(folder, reference["messages"])
    assert prompt == Prompt(reference["prompt_ids"], reference["prompt_text"])
    _, deltas = play(tokenizer, reference["greedy_ids"], prompt.chat)
    assert join(*deltas) == ("", reference["greedy_text"])
    for case in reference["tokenizer_cases"]:
        assert tokenizer.encode(case["text"]) == case["ids"]


def test_start_token_comes_once(tmp_path):
    inner, name = qwen_tokenizer(), "<|endoftext|>"
    start, hello = inner.token_to_id(name), inner.encode("Hello").ids
    inner.post_processor = processors.TemplateProcessing(f"{name} $A", None, [(name, start)])
    files = {
        "tokenizer.json": inner.to_str(),
        "tokenizer_config.json": {"bos_token": {"content": name, "__type": "AddedToken"}},
        "chat_template.jinja": "{{ bos_token + messages[0].content }}",
    }
    with closing(Prompter(variant(tmp_path, files))) as prompter:
        for prompt in (prompter.chat(HELLO), prompter.raw("Hello"), prompter.raw(f"{name}Hello")):
            assert prompt.ids == [start, *hello]


def test_saved_truncation_and_padding_do_not_apply(tmp_path, byte_level):
    inner = qwen_tokenizer()
    inner.enable_truncation(2)
    inner.enable_padding(length=64)
    assert saved(tmp_path, inner).encode("one two three") == byte_level.encode("one two three")


def test_files_with_byte_order_marks_and_crlf(tmp_path):
    names = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    files = {name: "\ufeff" + (QWEN / name).read_text().replace("\n", "\r\n") for name in names}
    assert chat(variant(tmp_path, files)) == chat(QWEN)


def in_config(template):
    return {"chat_template.jinja": None, "tokenizer_config.json": {"chat_template": template}}


NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "found"}]


@pytest.mark.parametrize(
    "files",
    [
        in_config("other") | {"chat_template.jinja": "found"},
        in_config("found") | {"chat_template.json": {"chat_template": "other"}},
        in_config(None) | {"chat_template.json": {"chat_template": "found"}},
        in_config(NAMED),
        in_config("{{ pad_token }}") | {"special_tokens_map.json": {"pad_token": "found"}},
    ],
)
def test_where_a_template_is_found(tmp_path, files):
    assert chat(variant(tmp_path, files), SILENCE).chat == "found"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": None}, "tokenizer.json does not exist"),
        ({"tokenizer.json": "{}"}, "tokenizer.json is not a tokenizer"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
        ({"tokenizer_config.json": "{"}, "tokenizer_config.json is not JSON"),
        ({"tokenizer_config.json": "[" * 100_000}, "tokenizer_config.json is not JSON"),
        ({"tokenizer_config.json": []}, "expected an object"),
        ({"chat_template.jinja": b"\xff"}, "chat_template.jinja is not UTF-8"),
        (in_config(None), "has no chat template"),
        ({"chat_template.jinja": "\n"}, "has no chat template"),
        (in_config(NAMED[:1]), "expected a default"),
        (in_config(7), "expected text"),
    ],
)
def test_bad_file_is_named(tmp_path, files, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        chat(variant(tmp_path, files))


def test_file_past_the_limit_is_not_read(tmp_path):
    with (variant(tmp_path, {}) / "tokenizer.json").open("ab") as file:
        file.truncate((256 << 20) + 1)
    with pytest.raises(ValueError, match="expected at most 268435456"):
        Prompter(tmp_path)


FEATURES = """\
{% set seen = namespace(count=0) %}
{% for message in messages %}
  {% if message.role == 'system' %}{% continue %}{% endif %}
  {% set seen.count = seen.count + 1 %}
  {% generation %}
    {% set inner = 1 %}
{{ message | tojson }}
  {% endgeneration %}
  {% if inner is not defined %}{% break %}{% endif %}
{% endfor %}
{{ seen.count }} {{ {'b': 'é', 'a': [1]} | tojson(separators=(',', ':'), sort_keys=true) }}
{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }} {{ mood }}{{ eos_token }}
"""
TALK = [{"role": "system", "content": ""}, {"role": "user", "content": "<é>"}, *SILENCE]


def test_template_features(tmp_path):
    assert chat(with_template(tmp_path, FEATURES), TALK, mood="calm").chat == (
        '{"role": "user", "content": "<é>"}\n1 {"a":[1],"b":"é"}\nTrue True True calm<|im_end|>'
    )


def test_template_renders_as_in_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = with_template(tmp_path, FEATURES)
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    keywords = {"add_generation_prompt": True, "mood": "calm"}
    assert chat(folder, TALK, mood="calm") == Prompt(
        oracle.apply_chat_template(TALK, return_dict=False, **keywords),
        oracle.apply_chat_template(TALK, tokenize=False, **keywords),
    )


def test_template_knows_the_date(tmp_path):
    before = datetime.now()
    text = chat(with_template(tmp_path, "{{ strftime_now('%Y-%m-%d') }}"), SILENCE).chat
    assert text in {f"{moment:%Y-%m-%d}" for moment in (before, datetime.now())}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "2 sec"),
        ("{{ 'x'.center(2 ** 31) }}", "more than 1024 MiB"),
        ("{{ messages[0].content * 7000000 }}", "expected at most 33554432"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ],
)
def test_template_is_confined_and_works_after_a_failure(tmp_path, body, message):
    folder = with_template(tmp_path, "{% if fail %}" + body + "{% endif %}fine")
    with closing(Prompter(folder)) as prompter:
        with pytest.raises(ValueError, match=f"the chat template failed: .*{message}"):
            prompter.chat(HELLO, {"fail": True})
        assert prompter.chat(SILENCE).chat == "fine"


def test_broken_template_leaves_raw_prompts(tmp_path, byte_level):
    with closing(Prompter(with_template(tmp_path, "{% if %}"))) as prompter:
        with pytest.raises(ValueError, match="the chat template failed: Expected an expression"):
            prompter.chat(HELLO)
        assert prompter.raw("Hello").ids == byte_level.encode("Hello")


def test_messages_reach_the_template_as_plain_text(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "reasoning_content": "r", "tool_calls": None},
    ]
    assert json.loads(chat(with_template(tmp_path, "{{ messages | tojson }}"), messages).chat) == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "reasoning_content": "r"},
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"content": [{"type": "image_url", "image_url": {}}]}, "images, .* are not supported"),
        ({"images": ["..."]}, "images is not supported"),
        ({"tool_calls": [{}]}, "tool_calls is not supported"),
        ({"content": [{"type": "text"}]}, r"messages\[0\].content\[0\].text is None"),
        ({"content": ["Hello"]}, "expected an object"),
        ({"content": None}, "content is None"),
        ({"content": "\ud800"}, "expected UTF-8"),
        ({"role": "function"}, "role is 'function'"),
        ({"role": "tool"}, "follows no tool_calls"),
        ({"role": []}, r"role is \[\]"),
    ],
)
def test_bad_message(change, message):
    with pytest.raises(ValueError, match=message):
        chat(QWEN, [HELLO[0] | change])


def test_prompt_leaves_room_for_a_token():
    prompter = Prompter(QWEN)
    assert len(prompter.raw("\0" * 99, max_length=100).ids) == 99
    with pytest.raises(PromptTooLongError, match="has 100 tokens: expected fewer than 100"):
        prompter.raw("\0" * 100, max_length=100)
    with pytest.raises(PromptTooLongError, match="has more than 100 tokens"):
        prompter.raw("\0" * 8_000_000, max_length=100)


def test_long_text_of_few_tokens_is_accepted(tmp_path):
    inner = qwen_tokenizer()
    inner.add_tokens(["=" * 64])
    saved(tmp_path, inner)
    assert len(Prompter(tmp_path).raw("=" * 64 * 2000, max_length=2001).ids) == 2000


@given(text=st.text(st.sampled_from("ab é专🙂\n\ufffd"), min_size=1))
def test_text_comes_in_whole_characters(byte_level, byte_fallback, text):
    for tokenizer in (byte_level, byte_fallback):
        _, deltas = play(tokenizer, tokenizer.encode(text))
        assert join(*deltas).content == text


def test_character_comes_with_its_last_byte(byte_level):
    _, deltas = play(byte_level, byte_level.encode("ἀx"))
    assert [delta.content for delta in deltas] == ["", "", "ἀ", "x"]


@given(ids=st.lists(st.integers(0, 499) | st.just(9999), min_size=1))
def test_any_ids_give_what_decoding_them_at_once_gives(byte_level, ids):
    assert join(*play(byte_level, ids, chat=None)[1]).content == byte_level.decode(ids)


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_replacement_characters_stream_at_a_constant_cost(request, monkeypatch, kind):
    tokenizer, lengths = request.getfixturevalue(kind), []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    _, deltas = play(tokenizer, tokenizer.encode("\ufffd" * 4000))
    assert [delta.content for delta in deltas if delta.content] == ["\ufffd"] * 4000
    assert max(lengths) <= 3


def test_bad_byte_spoils_only_itself(byte_fallback):
    ids = [*byte_fallback.encode("é"), byte_fallback.find("<0xFF>"), byte_fallback.find("b")]
    assert join(*play(byte_fallback, ids)[1]).content == "é\ufffdb"


def test_space_is_kept_after_a_raw_prompt_and_after_a_special_token(byte_fallback):
    ids = [*byte_fallback.encode("a"), byte_fallback.find("<s>"), *byte_fallback.encode("b")]
    assert join(*play(byte_fallback, ids, chat=None)[1]).content == " a<s> b"
    assert join(*play(byte_fallback, ids)[1]).content == "a<s> b"


@given(
    pieces=st.lists(st.text("abc", max_size=4)),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_stops_do_not_depend_on_the_pieces(pieces, stops):
    text, finder = "".join(pieces), Stops(stops)
    given_out = "".join(map(finder.add, pieces)) + finder.flush()
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            assert (given_out, finder.is_found) == (text[: end - max(lengths)], True)
            return
    assert (given_out, finder.is_found) == (text, False)


def test_stop_across_tokens_ends_the_reply(byte_level):
    ids = [byte_level.find(letter) for letter in "abxabcd"]
    reply, deltas = play(byte_level, ids, stops=["abc"])
    assert [delta.content for delta in deltas] == ["", "", "abx", "", "", ""]
    assert (reply.finish, reply.ids) == ("stop", ids[:6])
    reply, deltas = play(byte_level, ids[:5], stops=["abc"])
    assert (reply.finish, join(*deltas).content) == ("length", "abxab")


def test_limits_of_stops():
    assert Stops(["x" * 256] * 16).add("y") == "y"
    for stops in ([""], ["x" * 257], ["x"] * 17):
        with pytest.raises(ValueError, match="expected"):
            Stops(stops)


def test_end_tokens(byte_level):
    a, b, end = byte_level.find("a"), byte_level.find("b"), byte_level.find("<|im_end|>")
    for ids, keywords, outcome in [
        ([a, b], {"finish": "stop"}, ("a", "stop")),
        ([a, end, b], {}, ("a", "stop")),
        ([a, end, b], {"ignore_eos": True}, ("ab", "length")),
    ]:
        reply, deltas = play(byte_level, ids, **keywords)
        assert (join(*deltas).content, reply.finish) == outcome


@pytest.fixture(scope="module", params=["add_tokens", "add_special_tokens"])
def thinker(request, tmp_path_factory):
    inner = qwen_tokenizer()
    getattr(inner, request.param)(["<think>", "</think>"])
    return saved(tmp_path_factory.mktemp("thinker"), inner)


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("assistant\n", "<think>\nOne.\nTwo.\n</think>\n\nYes.\n", "One.\nTwo.", "Yes.\n"),
        ("assistant\n", "\n<think>\n\n</think>\n\n  Yes", "", "  Yes"),
        ("assistant\n<think>\n", "One.\n</think>\n\nYes", "One.", "Yes"),
        ("assistant\n<think>\n\n</think>\n\n", "Yes", "", "Yes"),
        ("user <think> assistant\n", "Yes", "", "Yes"),
        ("", "<think>Cut off </thi", "Cut off </thi", ""),
        ("", "<think>a</think>b</think>", "a", "b</think>"),
        ("", "Use <think>a</think>", "", "Use <think>a</think>"),
        ("", "\n<thin", "", "\n<thin"),
        ("", "\n", "", "\n"),
        ("", "<think>a<think>b\n", "a<think>b\n", ""),
        ("", "</think> closes it", "", "</think> closes it"),
        ("assistant\n<think>\n\n</think>\n\n", "<think> opens it", "", "<think> opens it"),
        ("", "<think>END</think>YesEND no", "END", "Yes"),
    ],
)
def test_think_tags(thinker, prompt, text, reasoning, content):
    _, deltas = play(thinker, thinker.encode(text), prompt, stops=["END"])
    assert join(*deltas) == (reasoning, content)


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("model\n", "<|channel>thought\nOne.\nTwo.\n<channel|>Yes.", "One.\nTwo.", "Yes."),
        ("model\n", "<|channel>thought\n<channel|>thought\n", "", "thought\n"),
        ("model\n", "<|channel>thoughtful<channel|>Yes", "thoughtful", "Yes"),
        ("model\n", "<|channel>thought\nthought\nCut", "thought\nCut", ""),
        ("model\n<|channel>thought\n<channel|>", "Yes<channel|>", "", "Yes<channel|>"),
    ],
)
def test_gemmas_thought_channel(prompt, text, reasoning, content, tmp_path):
    inner = qwen_tokenizer()
    inner.add_special_tokens(["<|channel>", "<channel|>"])
    gemma = saved(tmp_path, inner)
    assert join(*play(gemma, gemma.encode(text), prompt)[1]) == (reasoning, content)


def test_text_that_spells_a_think_tag_is_text(thinker, byte_level):
    line = "<think> is an XML tag"
    for tokenizer in (thinker, byte_level):
        assert join(*play(tokenizer, byte_level.encode(line))[1]) == ("", line)
    assert join(*play(byte_level, byte_level.encode("Yes"), "<think>\n")[1]) == ("", "Yes")
    ids = [thinker.find("<think>"), *byte_level.encode("a</think>b"), *thinker.encode("</think>c")]
    assert join(*play(thinker, ids)[1]) == ("a</think>b", "c")


def test_continued_prompt_has_no_reasoning(thinker):
    text = "<think>a</think>b"
    assert join(*play(thinker, thinker.encode(text), chat=None)[1]) == ("", text)


def test_special_token_in_an_answer_is_its_text(tmp_path):
    inner = qwen_tokenizer()
    inner.add_special_tokens(["<filename>", "<é>"])
    tokenizer, line = saved(tmp_path, inner), "usage: cat <filename> <é>"
    assert join(*play(tokenizer, tokenizer.encode(line))[1]) == ("", line)


@pytest.mark.parametrize(
    ("text", "stop", "content", "finish"),
    [
        ("OK<|im_end|>xyz", "<|im_end|>", "OK", "stop"),
        ("OK\n<|im_end|>xyz", "\n<|im_end|>", "OK", "stop"),
        ("OK<|im_start|>user\nxyz", "<|im_start|>user", "OK", "stop"),
        ("OK<|im_end|>\n<|im_start|>xyz", "<|im_end|>\n<|im_start|>", "OK", "stop"),
        ("OK<|im_end|>xyz<|im_end|>", "<|im_end|>\n", "OKxyz", "length"),
        ("OK<|im_end|>xyz", "end", "OKxyz", "length"),
    ],
)
def test_stop_may_spell_a_special_token(byte_level, text, stop, content, finish):
    reply, deltas = play(byte_level, byte_level.encode(text), stops=[stop], ignore_eos=True)
    assert (join(*deltas).content, reply.finish) == (content, finish)


def test_stop_may_spell_a_marker(thinker, harmony):
    for tokenizer, text, stop, outcome in [
        (thinker, "<think>Hm</think>xyz", "</think>", ("Hm", "")),
        (harmony, f"{FINAL}OK{NEXT}{FINAL}xyz", "<|end|>", ("", "OK")),
        (harmony, f"{FINAL}OK{NEXT}{FINAL}xyz", "<|end|><|start|>", ("", "OK")),
    ]:
        reply, deltas = play(tokenizer, tokenizer.encode(text), stops=[stop])
        assert (join(*deltas), reply.finish) == (outcome, "stop")


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    inner = qwen_tokenizer()
    inner.add_special_tokens(HARMONY)
    return saved(tmp_path_factory.mktemp("harmony"), inner)


ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT, CALL = "<|end|><|start|>assistant", "<|message|>{}<|call|>"


@pytest.mark.parametrize(
    ("opening", "text", "reasoning", "content"),
    [
        ("", f"{ANALYSIS}Hm é{NEXT}{FINAL}Yes", "Hm é", "Yes"),
        ("", f"{FINAL}<think>Yes", "", "<think>Yes"),
        ("", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("", f"{ANALYSIS}Hm{NEXT}<|channel|>fin", "Hm", ""),
        ("", "No header", "", "No header"),
        ("", " to", "", " to"),
        ("", f"<|channel|>commentary to=f <|constrain|>json{CALL}", "to=f {}", ""),
        ("", f" to=f<|channel|>commentary json{CALL}", "to=f {}", ""),
        ("", f"{ANALYSIS}Hm{NEXT} to=f<|channel|>commentary{CALL}", "Hm\nto=f {}", ""),
        ("", f"<|channel|>commentary<|message|>First{NEXT}{FINAL}Yes", "", "First\nYes"),
        ("", "<|channel|>final Yes, it is", "", "Yes, it is"),
        ("", f"<|channel|>analysis Hm{NEXT}{FINAL}Yes", "Hm", "Yes"),
        ("", f"{ANALYSIS}Hm<|end|>Yes", "Hm", "Yes"),
        ("", f"{FINAL}Use<|channel|>and then <|message|>it", "", "Use\nand then it"),
        ("", f"{FINAL}Use <|message|> here", "", "Use <|message|> here"),
        (ANALYSIS, f"Hm{NEXT}{FINAL}Yes", "Hm", "Yes"),
        (FINAL, "Yes", "", "Yes"),
        ("<|channel|>", "analysis<|message|>Hm", "Hm", ""),
    ],
)
def test_channels(harmony, opening, text, reasoning, content):
    prompt = f"<|start|>assistant{ANALYSIS}Earlier{NEXT}{opening}"
    assert join(*play(harmony, harmony.encode(text), prompt)[1]) == (reasoning, content)


def test_text_that_spells_a_marker_is_text(harmony):
    ids = harmony.encode(FINAL) + [harmony.find(letter) for letter in "a<|end|>b"]
    assert join(*play(harmony, ids)[1]) == ("", "a<|end|>b")


def test_tokens_that_only_the_config_lists(tmp_path):
    first = qwen_tokenizer().get_vocab_size()
    listed = {str(first + 1): {"content": "<b>", "special": True}, str(first): {"content": "zq"}}
    folder = variant(tmp_path, {"tokenizer_config.json": {"added_tokens_decoder": listed}})
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("zq<b>") == [first, first + 1]
    assert (first in tokenizer.control, first + 1 in tokenizer.control) == (False, True)


def test_config_may_make_a_token_of_the_vocabulary_special(tmp_path, byte_level):
    name = next(name for name in map(byte_level.piece, range(300, 400)) if name.isascii())
    token = byte_level.find(name)
    listed = {str(token): {"content": name, "special": True}}
    folder = variant(tmp_path, {"tokenizer_config.json": {"added_tokens_decoder": listed}})
    assert token not in byte_level.control
    assert Tokenizer(folder).control[token] == name


def test_an_assistants_refusal_is_its_text():
    refusal = {"refusal": "No."}
    for fields in ({"content": None, **refusal}, {"content": [{"type": "refusal", **refusal}]}):
        assert read_messages([{"role": "assistant", **fields}])[0]["content"] == "No."
