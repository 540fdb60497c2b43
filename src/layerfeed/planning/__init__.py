"""Estimating a run before it starts. Start with `estimate.py`.

Bytes and requests are counted from the headers. Times are measured: `workload.py` times the device,
and `probes.py` times the pipeline while the device is busy. `streams.py` puts the times together.
`jobs/` prices a batch job from them.
"""
