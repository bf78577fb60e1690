"""All use of vLLM's internals."""
