"""Engines that only the environment has switched on, whatever they were loaded from."""

import shutil
import threading

import pytest
import torch
from engine.setups import Setup, on
from models import checkpoints
from safetensors.torch import load_file


@pytest.fixture
def bare(models, tmp_path):
    """A model's folder without its weights, and those."""
    source = checkpoints.write("dense", models) / "target"
    folder = shutil.copytree(source, tmp_path / "bare", ignore=lambda *_: ["model.safetensors"])
    return folder, source / "model.safetensors"


def assert_wakes_from_an_image(engine):
    assert engine.decoded[0] == [13, 14, 15, 16, 17]
    for _ in range(2):
        engine.sleep(2)
        engine.wake_up()
        engine.assert_as_started()
    status = engine.status()
    target = status["models"]["target"]
    assert status["last"]["verified"] and target["image_bytes"] == target["bytes"]


def test_a_start_from_a_pickle_wakes_exactly(start, bare):
    folder, weights = bare
    torch.save(load_file(weights), folder / "pytorch_model.bin")
    engine = start(Setup("dense", "switch", {"model": str(folder)}))
    (folder / "pytorch_model.bin").unlink()
    assert_wakes_from_an_image(engine)


def test_a_start_from_sharded_state_wakes_exactly(start, bare):
    folder, _ = bare
    start(Setup("dense", "switch")).rpc("save_sharded_state", str(folder))
    arguments = {"model": str(folder), "load_format": "sharded_state"}
    assert_wakes_from_an_image(start(Setup("dense", "switch", arguments)))


def test_a_start_from_an_object_store_wakes_exactly_once_that_has_gone(start, bare, tmp_path):
    import boto3
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    server = make_server("127.0.0.1", 0, DomainDispatcherApplication(create_backend_app), True)
    threading.Thread(target=server.serve_forever).start()
    url = f"http://127.0.0.1:{server.port}"
    try:
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
        store = boto3.client("s3", "us-east-1", endpoint_url=url, **keys)
        store.create_bucket(Bucket="models")
        for file in bare[1].parent.iterdir():
            store.upload_file(str(file), "models", f"dense/{file.name}")
        arguments = {"model": "s3://models/dense", "load_format": "runai_streamer"}
        arguments["model_loader_extra_config"] = {"concurrency": 2, "threads": 1}
        engine = start(
            Setup("dense", "switch", arguments),
            **{name.upper(): key for name, key in keys.items()},
            AWS_ENDPOINT_URL=url,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
            NO_PROXY="127.0.0.1",
            no_proxy="127.0.0.1",
            VLLM_ASSETS_CACHE=str(tmp_path),
        )
    finally:
        server.shutdown()
        server.server_close()
    assert_wakes_from_an_image(engine)


@on("sparse-disk")
def test_vllms_sparse_transfer_works_and_outlasts_a_sleep(engine, tmp_path):
    name = "model.norm.weight"
    engine.init_weight_transfer_engine({"init_info": {"patch_dir": str(tmp_path)}})
    engine.publish_patch(tmp_path, name, 256, 3.0)
    engine.sleep(2)
    engine.wake_up(["weights"])
    engine.start_weight_update()
    engine.update_weights({"update_info": {"version": 1}})
    engine.finish_weight_update()
    engine.wake_up(["kv_cache"])
    patched = engine.tensors()
    engine.sleep(2)
    engine.wake_up()
    assert engine.changed() == {f"target:{name}"} and not engine.changed(patched)


def test_a_dummy_start_ends_with_a_real_ones_kv_scales(start):
    arguments = {"load_format": "dummy", "kv_cache_dtype": "fp8", "block_size": 16}
    engine = start(Setup("mtp-fp8", "switch", arguments, decodes=False))
    engine.rpc("load_as_trainer", str(engine.shard), "model.norm")
    engine.sleep(2)
    engine.wake_up()
    filled = engine.tensors()
    engine.reload(route="stream")
    assert not engine.changed(filled) and engine.decode()[0] == [13, 14, 15, 16, 17]
