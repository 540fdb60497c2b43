"""`embed` on a GPU gives what it gives on the CPU."""

import pytest
import torch

from layerfeed import embed
from tests.support.sentences import OLD_FLAGS, TEXTS, write_backbone, write_old_files


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_every_pooling_mode_and_a_dense_module(on_gpu, stream, tmp_path, kind):
    folder = write_old_files(write_backbone(tmp_path, kind), list(OLD_FLAGS), ["Dense"])
    torch.testing.assert_close(
        embed(on_gpu(folder), TEXTS), embed(stream(folder), TEXTS), atol=1e-4, rtol=0
    )
