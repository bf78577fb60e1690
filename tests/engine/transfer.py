"""A backend for vLLM's weight-transfer API that reads files, since its own need a GPU."""

from dataclasses import dataclass

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader import reload


@dataclass
class Chunk(base.WeightTransferUpdateInfo):
    file: str
    part: str = ""


class FromFiles(base.WeightTransferEngine):
    init_info_cls, update_info_cls = base.WeightTransferInitInfo, Chunk

    def init_transfer_engine(self, init_info):
        pass

    def start_weight_update(self):
        reload.initialize_layerwise_reload(self.model)

    def receive_weights(self, chunk):
        tensors = load_file(chunk.file).items()
        self.model.load_weights(pair for pair in tensors if chunk.part in pair[0])

    def finish_weight_update(self):
        reload.finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self):
        pass


WeightTransferEngineFactory.register_engine("files", FromFiles)
