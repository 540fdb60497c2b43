"""The benchmarks of `layerfeed.finetune`. Start with `__main__.py`."""
