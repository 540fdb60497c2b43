"""Every causal architecture on `cuda`, against transformers on the same device."""

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.models.test_zoo import (
    check_against_transformers,
    check_shared_passes,
    check_slices_and_drafts,
    forcing_slices_and_trees,
    write_or_skip,
)
from tests.support.checkpoints import reference


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_architecture(model_type, on_gpu, tmp_path):
    folder = write_or_skip(model_type, tmp_path)
    loaded = reference(folder, experts_implementation="eager").cuda()
    check_shared_passes(*check_against_transformers(on_gpu, folder, torch.float32, loaded), loaded)
    with forcing_slices_and_trees():
        check_slices_and_drafts(on_gpu(folder, draft=folder), loaded)
    # Some models have a branch for 16-bit values on CUDA.
    loaded = reference(folder, dtype=torch.bfloat16, experts_implementation="eager").cuda()
    check_against_transformers(on_gpu, folder, torch.bfloat16, loaded, modes=[False])
