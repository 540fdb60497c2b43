"""The buckets of AWS, Google and Azure. Start with `s3.py`."""
