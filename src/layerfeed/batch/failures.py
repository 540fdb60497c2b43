"""Whose fault an error in a micro-batch is, and freeing the memory that the error holds."""

import gc
import traceback

from layerfeed.common.errors import LayerfeedError, NonFiniteError
from layerfeed.weights.compat import is_fault_of_the_machine, is_out_of_memory


def may_be_fault_of_a_row(error: Exception) -> bool:
    """Whether the other rows can go on. If not, a store or the machine has failed."""
    if isinstance(error, NonFiniteError) or is_out_of_memory(error):
        return True
    if isinstance(error, RuntimeError):
        return not is_fault_of_the_machine(error)
    return not isinstance(error, LayerfeedError | OSError)


def free_activations(error: Exception) -> None:
    """Free the tensors that the frames of the error's traceback hold."""
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    if is_out_of_memory(error):
        gc.collect()
