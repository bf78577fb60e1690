"""What `client/` and `bench/` must know of the `LLM` or `AsyncLLM` that they drive."""

from importlib.metadata import version
from typing import Any


def is_offline(llm: object) -> bool:
    """Whether its calls block, where an `AsyncLLM`'s are awaited."""
    return any(kind.__name__ in ("LLM", "LLMEngine") for kind in type(llm).__mro__)


def offline_engine(llm: Any) -> Any:
    """Return the engine inside an `LLM`, which has the calls that the `LLM` does not pass on."""
    return getattr(llm, "llm_engine", llm)


def checkpoints(llm: Any, *, with_drafter: bool) -> tuple[list[tuple[str, str | None]], str | None]:
    """Return the path and revision of each checkpoint of an `LLM`, and its download folder."""
    vllm_config = offline_engine(llm).vllm_config
    configs = [vllm_config.model_config]
    if with_drafter and not is_mtp(vllm_config):
        configs.append(vllm_config.speculative_config.draft_model_config)
    found = [(model_config.model, model_config.revision) for model_config in configs]
    return found, vllm_config.load_config.download_dir


def is_mtp(vllm_config: Any) -> bool:
    """Whether the drafter's weights lie in the target's checkpoint."""
    speculative_config = vllm_config.speculative_config
    return speculative_config is not None and (
        (speculative_config.method, speculative_config.model)
        == ("mtp", vllm_config.model_config.model)
    )


def is_direct_by_default() -> bool:
    """Whether vLLM's own reload writes straight into the weights without being asked to."""
    return not version("vllm").startswith("0.35.")
