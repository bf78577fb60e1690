"""A real `vllm serve`, on a port of its own."""

import copy
import json
import shutil
import socket
import subprocess
import time

import openai
import psutil
import requests
from models import checkpoints
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load, save_file

KEY = "sk-a-test-key"
MTP = ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2})]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(is_so):
    for _ in range(6000):
        if is_so():
            return
        time.sleep(0.05)
    raise AssertionError("It did not come about.")


def counting(kind, models, folder, step):
    """Writes a model in which token t is followed by t + step."""
    shard = (
        shutil.copytree(checkpoints.write(kind, models) / "target", folder) / "model.safetensors"
    )
    tensors = load(shard.read_bytes())
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].roll(step - 1, 0)}, shard)


class Server:
    session = requests

    def __init__(self, model, flags, env, port=None, key=KEY):
        self._key = key
        self.model, self.log, self.port = model, model.with_suffix(".log"), port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        common = f"""--host 127.0.0.1 --port {self.port} --max-model-len 512 --max-num-seqs 4
            --enable-sleep-mode {f"--api-key {key}" if key else ""}"""
        command = ["vllm", "serve", model, *common.split(), *flags]
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def processes(self):
        first = psutil.Process(self._process.pid)
        return [first, *first.children(recursive=True)]

    def footprint(self):
        """Returns its processes' private memory and their open files."""
        found = self.processes()
        return sum(p.memory_full_info().uss for p in found), sum(p.num_fds() for p in found)

    def connect_to_each(self, count):
        """Returns a session for each API server, whose one connection stays with it."""
        found = {}

        def connect():
            session = requests.Session()
            reply = session.get(f"{self.url}/version", stream=True)
            own = reply.raw.connection.sock.getsockname()
            assert reply.content
            for process in self.processes():
                if any(each.raddr == own for each in process.net_connections()):
                    found.setdefault(process.pid, session)
            return len(found) == count

        until(connect)
        return list(found.values())

    def through(self, session):
        same = copy.copy(self)
        same.session = session
        return same

    def wait(self):
        while self._process.poll() is None:
            try:
                return self.get("/health")
            except requests.ConnectionError:
                time.sleep(0.2)
        raise AssertionError(self.log.read_text()[-5000:])

    def close(self):
        self._process.terminate()
        self._process.wait()

    def request(self, method, path, key=KEY, headers=(), **kwargs):
        headers = dict(headers) | ({"Authorization": f"Bearer {key}"} if key and self._key else {})
        return self.session.request(method, self.url + path, headers=headers, timeout=120, **kwargs)

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, **kwargs):
        return self.request("POST", path, **kwargs)

    def do(self, route):
        reply = self.request("GET" if route == "status" else "POST", f"/v1/fastreload/{route}")
        assert reply.status_code == 200, reply.text
        return reply.json()

    def complete(self, tokens, stream=False):
        body = {"prompt": "10 11 12", "max_tokens": tokens, "temperature": 0, "stream": stream}
        return self.post("/v1/completions", json=body, stream=stream)

    @property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=300)

    def metric(self, name, /, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def assert_drafts_are_accepted(self):
        names = [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft")]
        before = [self.metric(name) for name in names]
        assert self.complete(5).json()["choices"][0]["text"].split() == list(
            map(str, range(13, 18))
        )
        accepted, drafted = (self.metric(n) - was for n, was in zip(names, before, strict=True))
        assert accepted == drafted > 0
