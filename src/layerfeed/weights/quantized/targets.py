"""Which of a compressed-tensors config's groups a module belongs to."""

import re
from typing import Any


class Targets:
    """As in the library, a name comes first, then a pattern in sorted order, and then a class.

    The library's own matching sorts and compiles anew for each module, which is slow for a mixture.
    """

    def __init__(self, schemes: list[Any]) -> None:
        self._only = schemes[0] if len(schemes) == 1 else None
        self._by_target = {target: scheme for scheme in schemes for target in scheme.targets}
        self._patterns = [
            (re.compile(target.removeprefix("re:")), self._by_target[target])
            for target in sorted(self._by_target)
            if target.startswith("re:")
        ]

    def scheme_of(self, module: str) -> Any:
        """The scheme of a module that the checkpoint has quantized, or None."""
        if self._only is not None:
            return self._only
        if module in self._by_target:
            return self._by_target[module]
        for pattern, scheme in self._patterns:
            if pattern.match(module):
                return scheme
        classes = ["Linear", "Embedding"]
        if "embed" in module.rpartition(".")[2]:
            classes.reverse()
        return next(filter(None, map(self._by_target.get, classes)), None)
