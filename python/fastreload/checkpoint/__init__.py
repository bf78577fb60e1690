"""Finds, validates and opens a checkpoint's files. It needs neither torch nor vLLM."""
