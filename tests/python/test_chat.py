"""`switchglu chat`, from a pipe and in a terminal."""

import os
import pty
import re
import select
import subprocess

import texts
from servers import PATIENCE
from texts import QWEN

OPTIONS = ["--device", "cpu", "-t", "0", "--batch-invariant"]


def test_a_turn_has_the_conversation_so_far_and_reuses_its_cache():
    question = texts.question() + " and then" * 30
    lines = [question, "", "More", "x " * 50_000, "/clear", question, "/exit", "Never read"]
    result = texts.run("chat", "-m", QWEN, "-n", 8, *OPTIONS, input="\n".join(lines))
    alone = texts.run("generate", "-m", QWEN, "-n", 8, "-p", question, *OPTIONS).stdout
    assert (result.returncode, result.stdout.count(alone)) == (0, 2)
    counts = re.findall(r"prompt of (\d+) tokens, (\d+) cached", result.stderr)
    (first, none), (second, cached), (third, _) = ([*map(int, pair)] for pair in counts)
    assert (none, cached // 64, third) == (0, first // 64, first)
    assert second > first > 64
    assert "switchglu: error: the prompt has" in result.stderr


def test_a_bad_option_ends_it_at_once():
    result = texts.run("chat", "-m", QWEN, "--repetition-penalty", 0, input="")
    assert "repetition_penalty is 0" in texts.error_line(result)


def test_ctrl_c_stops_an_answer_and_the_arrow_recalls_a_line(tmp_path):
    folder = texts.with_context(tmp_path, 2**19)
    (folder / "generation_config.json").write_text('{"min_new_tokens": 500000}')
    ours, theirs = pty.openpty()

    def wait_for(pattern):
        seen = b""
        while not (found := re.search(pattern, seen)):
            assert select.select([ours], [], [], PATIENCE)[0], seen
            seen += os.read(ours, 4096)
        return found

    command = ["setsid", "--ctty", "--wait", *texts.COMMAND, "chat", "-m", folder, *OPTIONS]
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        try:
            wait_for(rb"\?2004h")  # The editor turns bracketed paste on.
            for keys in (b"hello\r", b"\x1b[A\r"):
                os.write(ours, keys)
                wait_for(rb"(?s)hello.*\?2004l.{200}")
                os.write(ours, b"\x03")
                wait_for(rb"(?s)stopped.*\?2004h")
            os.write(ours, b"\x04")
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
