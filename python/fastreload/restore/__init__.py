"""Stream and replay for plain torch modules. Nothing here knows vLLM."""
