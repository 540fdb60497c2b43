"""Finding and reading a PEFT adapter, and the base model that it names."""

import contextlib
import dataclasses
import logging
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from layerfeed.checkpoint.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    JOB_RECORD,
    USUAL_WEIGHTS,
)
from layerfeed.checkpoint.json_files import read_json
from layerfeed.checkpoint.layouts import UNFINISHED_JOB, latest_folder_with
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source, open_source
from layerfeed.common.errors import (
    CheckpointError,
    LayerfeedError,
    OptionError,
    UnreachableError,
    UnsupportedError,
)
from layerfeed.common.extras import import_extra
from layerfeed.models import compat
from layerfeed.pipeline.reader import Reader
from layerfeed.storage.files import list_if_possible
from layerfeed.storage.location import Location
from layerfeed.weights.recipes.graph import Stored
from layerfeed.weights.recipes.reading import read_now

log = logging.getLogger("layerfeed")
MARK_OF_METHOD = {
    "LORA": "lora_",
    "ADALORA": "lora_",
    "IA3": "ia3_",
    "LOHA": "hada_",
    "LOKR": "lokr_",
}
"""The methods that are applied, and what the names of their own tensors have in them."""
HEADS = ("score", "classifier", "pre_classifier", "qa_outputs")
"""The modules that PEFT trains and saves whole for a task other than generating."""

# The other initialisations rewrite the base weights, and do so again at each load.
_LEAVE_BASE_ALONE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_NEED_PEFT_MODEL = ("alora_invocation_tokens", "arrow_config")
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class Adapter:
    """`method` is PEFT's name for its kind, and `config` is PEFT's config of that kind."""

    label: str
    method: str
    config: Any
    tensors: dict[str, torch.Tensor]

    @cached_property
    def whole_tensors(self) -> dict[str, torch.Tensor]:
        """Those that replace one of the base model's, by their names there."""
        return compat.whole_tensors(self.tensors)

    @cached_property
    def heads(self) -> list[str]:
        """Those of `HEADS` that it brings."""
        weights = [name for name in self.whole_tensors if name.endswith(".weight")]
        modules = {name.partition(".")[0] for name in weights}
        return [head for head in HEADS if head in modules]

    @property
    def scaling(self) -> list[Any]:
        """The settings that change its effect. Stored batch output depends on this list."""
        config = self.config
        if self.method in ("LORA", "ADALORA"):
            return [float(config.lora_alpha), bool(config.use_rslora), config.alpha_pattern or {}]
        return [self.method, getattr(config, "alpha", None), getattr(config, "alpha_pattern", None)]


def open_with_adapter(
    location: Location, given: Location | None, cleanup: contextlib.ExitStack
) -> tuple[Source, SideFiles, Adapter | None]:
    """Open the base model's source, and read the adapter that is there or is `given`.

    A source that holds only an adapter leads to the base that it names.
    """
    with contextlib.ExitStack() as first:
        source, side_files = open_source(location, first)
        adapter = _read(source) if source.has(ADAPTER_CONFIG) else None
        if adapter and given:
            raise OptionError(f"{location} holds an adapter, so adapter= cannot add one. Drop it.")
        if adapter and not any(map(source.has, USUAL_WEIGHTS)):
            source, base_files = _open_base(adapter, location, cleanup)
            base_files.prefer_tokenizer_of(side_files)
            return source, base_files, adapter
        cleanup.push(first.pop_all())
    if given:
        with contextlib.ExitStack() as second:
            other, other_files = open_source(given, second)
            if not other.has(ADAPTER_CONFIG):
                raise _explain_no_adapter(other)
            adapter = _read(other)
            side_files.prefer_tokenizer_of(other_files)
    return source, side_files, adapter


def _explain_no_adapter(source: Source) -> CheckpointError:
    names = source.loop.run(list_if_possible(source.files)) or []
    folder = latest_folder_with(ADAPTER_CONFIG, names)
    cure = "Give a folder that PEFT saved."
    if JOB_RECORD in names:
        cure = UNFINISHED_JOB
    elif folder:
        cure = f'Its folder {folder} has one: try adapter_kwargs={{"subfolder": "{folder}"}}.'
    elif "config.json" in names:
        cure = "It holds a whole model, so give it as the source."
    return CheckpointError(f"{source.loop.label} has no {ADAPTER_CONFIG}. {cure}")


def _open_base(
    adapter: Adapter, location: Location, cleanup: contextlib.ExitStack
) -> tuple[Source, SideFiles]:
    name = adapter.config.base_model_name_or_path
    if not (name and isinstance(name, str)):
        raise CheckpointError(
            f"{location} is an adapter that names no base model. "
            "Give the base model as the source, and this as adapter=."
        )
    base = location.beside(name.strip())
    try:
        return _open_revision(base, str(adapter.config.revision or ""), cleanup)
    except LayerfeedError as error:
        raise CheckpointError(
            f"{location} is an adapter for {base}, which does not open: {error} "
            "Or give the base model as the source, and this as adapter=."
        ) from error


def _open_revision(
    base: Location, revision: str, cleanup: contextlib.ExitStack
) -> tuple[Source, SideFiles]:
    """Open the revision that an adapter names, or the default one if the name stands for none.

    Some trainers write their own name in that field, which transformers never reads.
    """
    try:
        return _open_model(dataclasses.replace(base, revision=revision or None), cleanup)
    except LayerfeedError as error:
        if not revision or _COMMIT.fullmatch(revision) or isinstance(error, UnreachableError):
            raise
        reason = str(error)
    opened = _open_model(base, cleanup)
    log.warning(
        "Using the default revision of %s, since the adapter's %r does not open: %s",
        base,
        revision,
        reason,
    )
    return opened


def _open_model(location: Location, cleanup: contextlib.ExitStack) -> tuple[Source, SideFiles]:
    with contextlib.ExitStack() as on_failure:
        source, side_files = open_source(location, on_failure)
        source.loop.run(source.files.stat("config.json"))
        cleanup.push(on_failure.pop_all())
    return source, side_files


def _read(source: Source) -> Adapter:
    loop, files = source.loop, source.files
    fields = loop.run(read_json(files, loop.run(files.stat(ADAPTER_CONFIG))))
    method = _method_of(fields, loop.label)
    config = _make_config(method, fields, loop.label)
    entries = source.read_checkpoint([ADAPTER_WEIGHTS, "adapter_model.bin"]).tensors
    values = read_now(Reader(source), [Stored.of(*item) for item in entries.items()])
    tensors = dict(zip(map(compat.usual_tensor_name, entries), values, strict=True))
    adapter = Adapter(loop.label, method, config, tensors)

    # PEFT adds the heads by the task, so a config need not list them.
    mark = MARK_OF_METHOD[method]
    adapted = {compat.module_of_saved(name).partition(".")[0] for name in tensors if mark in name}
    listed = config.modules_to_save or []
    unlisted = [head for head in adapter.heads if head not in {*listed, *adapted}]
    if unlisted:
        config.modules_to_save = [*listed, *unlisted]
    return adapter


def _method_of(fields: dict[str, Any], label: str) -> str:
    """The adapter's method. It raises for one that cannot be put into the model itself."""
    if "peft_type" not in fields and fields.keys() & {"lora_parameters", "fine_tune_type"}:
        raise UnsupportedError(
            f"{label} is an adapter of Apple's MLX. Merge it into its base model with "
            "`mlx_lm.fuse`, unquantized, and open the result."
        )
    method = str(fields.get("peft_type") or "").strip().upper()
    peft = import_extra("peft", "peft", "An adapter")
    if method not in list(peft.PeftType):
        raise CheckpointError(
            f'{label}/{ADAPTER_CONFIG} has no "peft_type" that PEFT {peft.__version__} knows. '
            'For a LoRA adapter, set it to "LORA". For a new method, upgrade PEFT.'
        )
    feature = next((name for name in _NEED_PEFT_MODEL if fields.get(name)), None)
    if method not in MARK_OF_METHOD:
        feature = f"peft_type={fields['peft_type']!r}"
    if feature:
        raise UnsupportedError(
            f"The adapter {label} uses {feature}, which layerfeed does not apply. Open the base "
            "model alone, and wrap it: peft.PeftModel.from_pretrained(model, adapter)."
        )
    start = fields.get("init_lora_weights")
    if str(start).lower() not in _LEAVE_BASE_ALONE:
        feature = f"init_lora_weights={start!r}"
    if fields.get("layer_replication"):
        feature = "layer_replication"
    if feature:
        raise UnsupportedError(
            f"The adapter {label} uses {feature}, which rewrites the base model. "
            "Merge it into its base model with PEFT, and open the result."
        )
    return method


def _make_config(method: str, fields: dict[str, Any], label: str) -> Any:
    peft = import_extra("peft", "peft", "An adapter")
    fields = fields | {"peft_type": method, "inference_mode": True}
    task = str(fields.get("task_type")).upper()
    fields["task_type"] = task if task in list(peft.TaskType) else None
    if MARK_OF_METHOD[method] == "lora_":
        fields["megatron_config"] = None  # With it, the config names a module for PEFT to import.
        # These matter only to training.
        fields.update(init_lora_weights=True, eva_config=None, loftq_config={}, lora_dropout=0.0)
    for name, kinds in {"r": (int,), "lora_alpha": (int, float)}.items():
        if type(fields.get(name, 1)) not in kinds:
            raise CheckpointError(
                f'"{name}" in {label}/{ADAPTER_CONFIG} is {fields[name]!r}. '
                "Write a plain number, as in 16."
            )
    if isinstance(fields.get("modules_to_save"), str):
        fields["modules_to_save"] = [fields["modules_to_save"]]
    try:
        return peft.PeftConfig.from_peft_type(**fields)
    except (TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(
            f"PEFT refuses {label}/{ADAPTER_CONFIG}: {error} Correct it."
        ) from error
