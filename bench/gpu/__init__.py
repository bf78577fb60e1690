"""Sleeps and wakes a synthetic target and drafter on a GPU, with only torch and the wheel."""
