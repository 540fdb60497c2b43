"""Every use of the private or undocumented parts of transformers and PEFT, a file for each topic.

Start with `lookup.py`. Callers write `compat.name`, whichever file has the name.

Each use has a contract test. A `Hook` is looked up when it is used, and if it is gone, the feature
that needs it says so.
"""

# ruff: noqa: F403
from layerfeed.models.compat.adapters import *
from layerfeed.models.compat.assisted import *
from layerfeed.models.compat.attention import *
from layerfeed.models.compat.caches import *
from layerfeed.models.compat.experts import *
from layerfeed.models.compat.generation import *
from layerfeed.models.compat.loading import *
from layerfeed.models.compat.lookup import *
from layerfeed.models.compat.quantizing import *
from layerfeed.models.compat.recurrence import *
from layerfeed.models.compat.training import *
