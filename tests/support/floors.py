"""The least number of architectures that the zoo must cover, so that it cannot shrink unseen."""

import os

import transformers
from packaging.version import Version
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ARCHITECTURES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Each is two below the count on its release of transformers, and holds until the next one here.
FLOORS = {
    "5.17": {"run": 148, "run in bfloat16": 147, "take a draft": 101, "take the paged engine": 87},
    "5.27": {"run": 168, "run in bfloat16": 168, "take a draft": 134, "take the paged engine": 109},
}


def installed_floors():
    installed = Version(transformers.__version__)
    reached = [release for release in FLOORS if Version(release).release <= installed.release]
    return FLOORS[max(reached, key=Version)]


def folder_of_all_workers(tmp_path_factory):
    """The temporary folder of this run, of which each of xdist's workers has a subfolder."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


class Tally:
    """Counts the architectures that fall short, in files that all workers see.

    The test that puts a floor out of reach fails, so a part of the zoo can be run by itself.
    """

    def __init__(self, folder, floors):
        self._folder, self._floors = folder, floors

    def does_not(self, feat, model_type):
        """Note that an architecture does not do `feat`, which is a key of the floors."""
        folder = self._folder / feat
        folder.mkdir(parents=True, exist_ok=True)
        (folder / model_type).touch()
        short = sorted(path.name for path in folder.iterdir())
        floor = self._floors[feat]
        assert len(ARCHITECTURES) - len(short) >= floor, (
            f"At least {floor} of the {len(ARCHITECTURES)} architectures must {feat}, and "
            f"{len(short)} do not: {', '.join(short)}. Find the one that is new to this list."
        )
