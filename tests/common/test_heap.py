"""When the heap is trimmed."""

from layerfeed.common import heap

MIB = 1 << 20


def test_a_process_is_trimmed_only_past_its_allowance_and_its_last_trim(monkeypatch):
    trims = []
    monkeypatch.setattr(heap, "_malloc_trim", trims.append)
    trimmer = heap.HeapTrimmer(room=1024 * MIB)
    held = b"x" * (96 * MIB)
    trimmer.trim_if_over(192 * MIB)
    assert not trims
    trimmer.trim_if_over(48 * MIB)
    assert len(trims) == 1
    trimmer.trim_if_over(48 * MIB)  # The memory is in use, so another trim would gain nothing.
    assert len(trims) == 1
    del held
