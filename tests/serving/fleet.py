"""Three real servers on a device that holds only one, behind LiteLLM, and their OpenAI client."""

import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

import openai
from fastreload.cpu.ledger import Ledger
from serving.server import KEY, MTP, Server, counting, free_port, until

ROOT = Path(__file__).parents[2]
#: The names of `examples/litellm.yaml`, each with its kind of model, its step and its flags.
MODELS = {
    "chat": ("mtp", 1, MTP),
    "code": ("dense", 2, ["--tensor-parallel-size", "2"]),
    "math": ("dense", 3, []),
}
DEVICE_BYTES = 128 << 20


class Fleet:
    def __init__(self, stack, folder, models, env):
        self._stack, self._folder, self.servers = stack, folder, {}
        self._env = env | {"FASTRELOAD": "1", "FASTRELOAD_TAKE_TURNS": "1"}
        self._env |= {"FASTRELOAD_TURN_SECONDS": "1", "FASTRELOAD_CACHE_DIR": str(folder / "cache")}
        self._env |= {"FASTRELOAD_CPU_MEMORY": str(DEVICE_BYTES), "PYTHONPATH": str(ROOT / "tests")}
        self._env["CARD"] = "0.025 0 0.02"
        # The stand-in device lives there, and a socket's path must be short.
        self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._env["TMPDIR"], self.cache = str(self.scratch), folder / "cache"
        for name, (kind, step, _) in MODELS.items():
            counting(kind, models, folder / name, step)
            self.start(name)
        port = self._start_proxy()
        for server in self.servers.values():
            server.wait()
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=300
        )
        until(self._is_proxy_ready)

    def start(self, name):
        port = self.servers[name].port if name in self.servers else None
        flags = ["--served-model-name", name, "--worker-cls", "serving.card.Worker"]
        flags += ["--chat-template", "{% for m in messages %}{{ m.content }} {% endfor %}"]
        server = Server(self._folder / name, [*flags, *MODELS[name][2]], self._env, port)
        self.servers[name] = server
        self._stack.callback(server.close)

    def stream(self, name, start, tokens):
        message = {"role": "user", "content": f"10 11 {start}"}
        return self.client.chat.completions.create(
            model=name, messages=[message], max_tokens=tokens, temperature=0, stream=True
        )

    def check(self, name, start=12, tokens=3, is_streaming=False):
        """Asks a model to count, and compares its answer."""
        if is_streaming:
            chunks = self.stream(name, start, tokens)
            text = " ".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        else:
            answer = self.client.completions.create(
                model=name, prompt=f"10 11 {start}", max_tokens=tokens, temperature=0
            )
            text = answer.choices[0].text
        step = MODELS[name][1]
        assert text.split() == [str(start + step * n) for n in range(1, tokens + 1)]

    def device(self):
        """Returns a share of the servers' first device."""
        with mock.patch("tempfile.tempdir", str(self.scratch)):
            return closing(Ledger(0, DEVICE_BYTES))

    def _start_proxy(self):
        port, text = free_port(), (ROOT / "examples" / "litellm.yaml").read_text()
        for number, server in enumerate(self.servers.values(), 1):
            text = text.replace(f":800{number}/", f":{server.port}/")
        (config := self._folder / "litellm.yaml").write_text(text)
        litellm = ROOT / ".tools" / "litellm" / "bin" / "litellm"
        assert litellm.exists(), "Run scripts/get-router."
        command = [litellm, "--config", config, "--host", "127.0.0.1", "--port", str(port)]
        # It would otherwise fetch its table of prices.
        env = {
            "VLLM_API_KEY": KEY,
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "HOME": str(self._folder),
        }
        log = self._stack.enter_context(config.with_suffix(".log").open("wb"))
        self._proxy = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self._stack.callback(self._proxy.wait)
        self._stack.callback(self._proxy.kill)
        return port

    def _is_proxy_ready(self):
        assert self._proxy.poll() is None, (self._folder / "litellm.log").read_text()
        try:
            return self.client.models.list()
        except openai.APIConnectionError:
            return False
