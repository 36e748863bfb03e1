"""`switchglu serve` in a process of its own, and ways to talk to it."""

import http.client
import json
import re
import subprocess
import threading
import time
from contextlib import closing, contextmanager

import openai
from openai.types import ErrorObject

import texts

MESSAGES = texts.expected()["messages"]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PATIENCE = 60  # Seconds after which a test gives up rather than hangs.
CACHE = 1024
REQUEST_LINE = re.compile(r"\d{4}-\S+ \S+ \d{3}( \w+=[\w.,]+)+\n")


class Server:
    def __init__(self, process):
        self.process, self.log = process, ""
        while not (ready := re.search(r"Serving .* at (http://127\.0\.0\.1:(\d+)/v1)", self.log)):
            line = process.stderr.readline()
            assert line, self.log
            self.log += line
        self.port = int(ready[2])
        self.lines = []  # The rest of the log, which has to be read for the server to write on.
        self.reader = threading.Thread(target=lambda: [*map(self.lines.append, process.stderr)])
        self.reader.start()
        self.connect_to(ready[1])

    def connect_to(self, url):
        self.url = url
        self.client = openai.OpenAI(base_url=url, api_key="k", max_retries=0, timeout=PATIENCE)

    def chat(self, **keywords):
        defaults = {"model": "any", "messages": MESSAGES, "max_tokens": 32, "temperature": 0}
        return self.client.chat.completions.create(**defaults | keywords)

    def text(self, **keywords):
        return self.chat(**keywords).choices[0].message.content

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE))

    @contextmanager
    def send(self, path, body=None, **keywords):
        """The client hangs up when the block ends."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, **keywords)
            yield connection

    def ask(self, path, body=None, **keywords):
        with self.send(path, body, **keywords) as connection:
            return read(connection)

    def wait_for(self, **counts):
        deadline = time.monotonic() + PATIENCE
        while not counts.items() <= (health := self.ask("/health")[1]).items():
            assert time.monotonic() < deadline, health
            time.sleep(0.01)


def read(connection):
    response = connection.getresponse()
    body = json.load(response)
    if response.status != 200:
        assert body["error"].keys() == {"message", "type", "param", "code"}
        body = ErrorObject.model_validate(body["error"])
    return response.status, body


@contextmanager
def serving(folder, *arguments, env=None):
    """A server has to end cleanly, with only the requests' lines in its log."""
    fixed = ["-m", folder, "--port", 0, "--device", "cpu", "--cache-tokens", CACHE]
    command = [*texts.COMMAND, "serve", *map(str, [*fixed, *arguments])]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            server = Server(process)
            with server.client:
                yield server
            process.terminate()
            assert process.wait(PATIENCE) == 0
            server.reader.join()
            assert [line for line in server.lines if not REQUEST_LINE.fullmatch(line)] == []
        finally:
            process.kill()
