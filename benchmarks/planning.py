"""`plan` against the real run: local, S3, packed and cached."""

import tempfile
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart, seconds_per_token


def plan_and_run(source: str, options: dict[str, Any]) -> tuple[float, float]:
    from layerfeed import AutoModel, plan

    planned = plan(source, device="cpu", **options)
    run = decode(AutoModel.from_pretrained(source, device="cpu", **options), 16)
    return planned.seconds_per_token, seconds_per_token(run)


def check(name: str, source: object, **options: Any) -> None:
    planned, real = run_apart(plan_and_run, source, options)
    figure = f"{planned:.2f}, {real:.2f} s/token: {planned / real - 1:+.0%}"
    report(f"planned, real: {name}", figure, "25%", abs(planned / real - 1) <= 0.25)


def main() -> None:
    from layerfeed import pack

    harness.describe_machine()
    small, large = harness.smollm("360M"), harness.smollm("1.7B")
    check("local, 1.7B in 700 MB", large, host_memory="700MB")
    check("local, 1.7B in the least memory", large, host_memory="min")
    check("local, 1.7B all kept", large, host_memory="5GB")
    with (
        tempfile.TemporaryDirectory(dir=harness.WORK) as work,
        harness.minio() as server,
        harness.shaped(server, 400e6),
    ):
        pack(small, f"{work}/packed")
        check("local packed, 360M in 300 MB", f"{work}/packed", host_memory="300MB")
        plain, packed = server.upload(small), server.upload(f"{work}/packed")
        check("S3, 360M in 300 MB", plain, host_memory="300MB")
        check("S3 packed, 360M in 300 MB", packed, host_memory="300MB")
        cached = {"host_memory": "100MB", "cache_dir": work}
        check("S3 half cached, 360M in 100 MB", plain, disk_cache="360MB", **cached)
        check("S3 all cached, 360M in 100 MB", plain, disk_cache="1GB", **cached)


if __name__ == "__main__":
    main()
