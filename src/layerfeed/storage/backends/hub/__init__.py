"""The Hugging Face Hub: its repositories, its buckets and its cache. Start with `repository.py`."""
