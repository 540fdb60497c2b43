"""Estimating a run before it starts. Start with `estimate.py`.

Bytes and requests are counted from the headers. Times are measured: `workload.py` times the device,
and `probes.py` times the pipeline while the device is busy. `streams.py` puts the times together.

A batch job is priced in `job_price.py`, from the passes of `job_passes.py`, the bytes of
`job_reads.py` and the computing of `pass_timer.py`. `device_share.py` weighs the same passes to
choose a GPU's budget for a batch.
"""
