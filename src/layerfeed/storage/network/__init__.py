"""What remote stores share: an HTTP client, and the retries around every store.

Start with `retry.py`.
"""
