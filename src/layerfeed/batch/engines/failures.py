"""Whose fault an error in a batch is."""

from layerfeed.common.errors import LayerfeedError, NonFiniteError
from layerfeed.weights.compat import is_fault_of_the_machine, is_out_of_memory


def may_be_fault_of_a_row(error: BaseException) -> bool:
    """Whether the other rows can go on. If not, a store or the machine has failed."""
    if not isinstance(error, Exception):
        return False
    if isinstance(error, NonFiniteError) or is_out_of_memory(error):
        return True
    if isinstance(error, RuntimeError):
        return not is_fault_of_the_machine(error)
    return not isinstance(error, LayerfeedError | OSError)
