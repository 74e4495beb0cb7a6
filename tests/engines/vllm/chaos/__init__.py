"""The run of `test_chaos.py`. docs/internals/testing.md describes it."""
