"""The bounded queues that hold units on their way to the computing. Start with `host.py`."""
