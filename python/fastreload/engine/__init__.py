"""Everything that runs inside a vLLM engine or talks to one."""
