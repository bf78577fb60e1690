"""What a GPU can do to a worker, on demand.

Mix `Harsh` into the engine's worker extension, and call its methods through `collective_rpc`:

    rpc("fail_next", 1, "wake_up", "midway", "weights")  # Rank 1 maps half of its weights.
    rpc("fail_next", 0, "sleep", "after")                # Rank 0 frees everything, then raises.
    rpc("forget_failures")                               # Whatever has not struck is taken back.
    rpc("probe_unregistered")                            # {"target:NAME": SHA-256}
    rpc("count_loans")                                   # Needs HARSH=extensible.

A failure is raised by the sleep backend, under vLLM's worker and whatever wraps it.

`HARSH=name,name` must be in the environment of the engine's process before it imports this
module. The switches may be combined, and none changes what the model computes.

- `interleave`: after loading, each unquantized MoE layer's `w13_weight` is rearranged by vLLM's
  own H100 function, and keeps its shape. Use the "moe" model.
- `emptied`: each unquantized `down_proj` moves its weight, flipped, to `layer.packed.values`, and
  keeps a parameter of no elements. A reload writes to the same place.
- `foreign`: each unquantized `o_proj` loses its parameter to a closure in
  `layer.quant_method.opaque`, which no walk of attributes finds. Each attention backend gets
  `impl.slopes`, which no checkpoint holds, and which spoil the output if they are lost.
- `host`: each `embed_tokens.weight` lies outside the pool, so no sleep touches it. It is still
  a CPU tensor like every other: only the pool's snapshot tells it apart.
- `extensible`: the KV cache is `model_runner.extensible_kv_cache`, outside the pools, and the
  device has no free memory until it is released. vLLM lends it to a load only during a pause
  with `clear_cache=True`, which `sleep(0)` is not.

`probe_unregistered` covers the tensors of `emptied` and `foreign`, which `probe_tensors` misses.
Both give "asleep" for the hash of a sleeping tensor. Any other read of one kills the worker with
SIGSEGV, and the log has the Python stack.
"""

import os

from engine import harsh_cache, harsh_faults, harsh_kernels
from fastreload.bench.probe import fingerprint

SWITCHES = {
    "interleave": harsh_kernels.interleave_experts,
    "emptied": harsh_kernels.empty_down_proj,
    "foreign": harsh_kernels.hide_o_proj_and_slopes,
    "host": harsh_kernels.keep_embedding_on_host,
    "extensible": harsh_cache.make_extensible,
}


class Harsh:
    """A worker extension. Tests call its methods through `collective_rpc`."""

    def _has_rank(self, rank):
        """Ranks count through all data-parallel engines."""
        config = self.parallel_config
        return rank == config.data_parallel_index * config.world_size + self.rank

    def fail_next(self, rank, call, when, tag=None):
        """That rank's next "sleep", "wake_up" or "discard" raises, once.

        It does so "before", "midway" through or "after" the freeing or mapping of memory. With
        a `tag`, calls that leave that tag alone go through.
        """
        if self._has_rank(rank):
            harsh_faults.arm(self.sleep_mode_backend, call, when, tag)

    def forget_failures(self):
        """Takes back each `fail_next` that has not struck."""
        harsh_faults.disarm(self.sleep_mode_backend)

    def probe_unregistered(self):
        """The SHA-256 of each tensor that a switch keeps outside parameters and buffers."""
        models = {"target": self.get_model(), "draft": self.get_draft_model()}
        return {
            f"{role}:{name}": fingerprint(tensor)[0]
            for role, model in models.items()
            if model is not None
            for name, tensor in harsh_kernels.unregistered(model)
        }

    def count_loans(self):
        """How often the extensible KV cache was released to make room for a weight update."""
        return self.model_runner.extensible_kv_cache.loans


def _switch_on(names):
    if unknown := set(names) - set(SWITCHES):
        raise ValueError(f"HARSH names {sorted(unknown)}: use any of {list(SWITCHES)}")
    for name in names:
        # It patches torch, which must happen before the rest of vLLM's worker is imported.
        import fastreload.cpu.worker  # noqa: F401

        SWITCHES[name]()


_switch_on([name for name in dict.fromkeys(os.environ.get("HARSH", "").split(",")) if name])
