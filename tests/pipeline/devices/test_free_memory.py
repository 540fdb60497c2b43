"""How much memory is free."""

from layerfeed.pipeline.devices.free_memory import container_headroom


def test_container_limits(tmp_path):
    files = {
        "membership": "0::/pod/job\n4:memory:/docker/elsewhere\n2:cpu:/\n",
        "pod/job/memory.max": "max\n",
        "pod/memory.max": "1000\n",
        "pod/memory.current": "700\n",
        "pod/memory.stat": "anon 500\ninactive_file 200\n",
        "memory/memory.limit_in_bytes": "900\n",
        "memory/memory.usage_in_bytes": "100\n",
        "memory/memory.stat": "total_inactive_file 0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(container_headroom(tmp_path, tmp_path / "membership")) == [500, 800]
