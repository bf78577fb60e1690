"""The uneven collectives that data-parallel MoE engines need, and vLLM's CPU ones lack."""

import torch

from fastreload.engine.internals import CpuCommunicator


class Communicator(CpuCommunicator):
    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        def gathered(tensor: torch.Tensor) -> torch.Tensor:
            parts = [tensor] * self.world_size
            torch.distributed.all_gather_object(parts, tensor.clone(), group=self.cpu_group)
            return torch.cat(parts, dim)

        return list(map(gathered, input_)) if isinstance(input_, list) else gathered(input_)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        total: torch.Tensor = self.all_reduce(input_.clone())
        parts = total.split(sizes or total.shape[dim] // self.world_size, dim)
        own: torch.Tensor = parts[self.rank_in_group]
        return own
