"""A real `vllm serve`, on a port of its own."""

import json
import shutil
import socket
import subprocess
import time

import requests
from models import checkpoints
from prometheus_client.parser import text_string_to_metric_families

KEY = "a-test-key"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Server:
    def __init__(self, folder, models, env):
        self.clean = checkpoints.write("mtp", models) / "target" / "model.safetensors"
        self.shard = shutil.copytree(self.clean.parent, folder / "model") / self.clean.name
        self.cache, self.log, self.port = folder / "cache", folder / "log", free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        flags = f"""--host 127.0.0.1 --port {self.port} --api-key {KEY} --max-model-len 512
            --max-num-seqs 4 --enable-sleep-mode --load-format fastreload"""
        drafter = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
        command = [
            "vllm",
            "serve",
            self.shard.parent,
            *flags.split(),
            "--speculative-config",
            drafter,
        ]
        command += ["--model-loader-extra-config", json.dumps({"cache_dir": str(self.cache)})]
        with self.log.open("wb") as log:
            env = env | {"VLLM_PLUGINS": "fastreload"}
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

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

    def request(self, method, path, key=KEY, **kwargs):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return requests.request(method, self.url + path, headers=headers, timeout=120, **kwargs)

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

    def metric(self, name, **labels):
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
