"""The transformers model with a recipe in place of each weight."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import Conv1D, PreTrainedConfig, PreTrainedModel

from layerfeed.checkpoint.file_names import weight_file_names
from layerfeed.checkpoint.index import Checkpoint
from layerfeed.checkpoint.sentence_files import MODULES
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.collector import collector_paused
from layerfeed.common.errors import CheckpointError, LayerfeedError
from layerfeed.common.wording import some_of
from layerfeed.models import compat
from layerfeed.models.loading import quantized
from layerfeed.models.loading.adapter import HEADS, Adapter
from layerfeed.models.loading.config import Architecture, find_architecture, read_given_config
from layerfeed.models.loading.fusing import fuse_experts
from layerfeed.models.loading.mismatch import Mismatch, explain_mismatch
from layerfeed.models.loading.series import ShortenedSeries, find_series
from layerfeed.models.settings import Settings
from layerfeed.pipeline.reader import Reader
from layerfeed.weights.recipes import reading
from layerfeed.weights.recipes.graph import Recipe
from layerfeed.weights.recipes.recording import NoRandomWeights, Placeholder, ReadNow
from layerfeed.weights.specs import WeightSpec, find_weights

log = logging.getLogger("layerfeed")
_NAMES_SHOWN = 3
_DOWNLOAD = "Download it again."
# `from_pretrained` changes torch's default dtype and patches its initialisers while it runs.
_one_at_a_time = threading.RLock()


class Skeleton(NamedTuple):
    """A model, and the config and the headers that it was built from.

    `recipes` has the checkpoint's tensors by their stored names, as if none were quantized.
    """

    model: PreTrainedModel
    stored_config: dict[str, Any]
    checkpoint: Checkpoint
    recipes: dict[str, Recipe]


@dataclass(frozen=True, kw_only=True)
class _Attempt:
    """A model as transformers built it, and how its weights differ from the checkpoint's."""

    model: PreTrainedModel
    missing: list[str]
    mismatched: list[Mismatch]
    unused: list[str]

    @property
    def is_whole(self) -> bool:
        return not (self.missing or self.mismatched)

    def used(self) -> list[Recipe]:
        """The recipes of its weights."""
        return [weight.recipe for weight in weights_of(self.model).values()]

    @property
    def lacks_only_head(self) -> bool:
        backbone = f"{self.model.base_model_prefix}."
        has_head = self.model.base_model is not self.model
        return has_head and not any(name.startswith(backbone) for name in self.missing)


@collector_paused()
def open_skeleton(
    source: Source, side_files: SideFiles, settings: Settings, adapter: Adapter | None = None
) -> Skeleton:
    """Build the model from the headers alone, and check that it has all its weights.

    An `adapter` is not applied yet, but it may decide the class and bring its head.
    """
    given = read_given_config(settings)
    stored = _stored_config(source, given)
    architecture = find_architecture(stored, given, side_files, settings, adapter)
    names = weight_file_names(stored, settings.variant, settings.use_safetensors)
    checkpoint = source.read_checkpoint(names)
    side_files.pin_to(checkpoint.files[0])
    _check_some_weights(checkpoint)

    read_now = partial(reading.read_now, Reader(source))
    recipes, dtype = quantized.plain_recipes(
        architecture, checkpoint, side_files, read_now, settings
    )
    options = {"dtype": dtype, **settings.load_options}
    load = partial(_load, checkpoint, recipes, read_now, options, adapter)
    attempt = load(architecture)
    if attempt.missing and not (settings.auto_class or checkpoint.absent or checkpoint.lost):
        first = attempt
        score = recipes.get("score.weight")
        if score and not settings.names_labels:  # A language model's config has no labels.
            architecture.config.num_labels = len(score.meta)
        attempt = _fit_class_to_tensors(architecture, first, load) or first
        # Of a sentence-transformers model, the backbone alone is to be expected.
        if type(attempt.model) is not type(first.model) and not source.has(MODULES):
            _warn_of_other_class(first, attempt)
    if not architecture.quantization:
        quantized.refuse_unused_scales(
            recipes, attempt.used(), side_files, is_whole=attempt.is_whole
        )
    _check_weights(attempt, checkpoint, settings)

    model = attempt.model
    model.name_or_path = model.config.name_or_path = settings.label or source.loop.label
    return Skeleton(model, stored, checkpoint, recipes)


def weights_of(model: PreTrainedModel) -> dict[int, WeightSpec]:
    """The weights of a skeleton, by the id of their placeholder."""
    return find_weights(model, (torch.nn.Linear, Conv1D))


def _stored_config(source: Source, given: PreTrainedConfig | None) -> dict[str, Any]:
    """The fields of config.json. As in transformers, a `given` config may stand in for the file."""
    if given is not None and not source.has("config.json"):
        return given.to_diff_dict()
    return source.read_config()


def _load(
    checkpoint: Checkpoint,
    recipes: dict[str, Recipe],
    read_now: ReadNow,
    options: dict[str, Any],
    adapter: Adapter | None,
    architecture: Architecture,
) -> _Attempt:
    """Load the recipes, with experts that are stored one by one shortened or fused as need be."""
    load = partial(_load_once, checkpoint, read_now, options, adapter, architecture)
    series = find_series(recipes)
    # A repository's own code has a module for each expert, and a mapping may renumber them.
    may_shorten = compat.is_native(architecture.model_class) and not options.get("key_mapping")
    shortened = ShortenedSeries(recipes, series if may_shorten else {}, read_now)
    in_full = ShortenedSeries(recipes, {}, read_now)
    try:
        attempt = load(shortened)
    except CheckpointError:
        if len(shortened.shown) == len(recipes):
            raise
        return load(in_full)

    if series and attempt.missing:
        cure = _absent_shards(checkpoint) or _DOWNLOAD
        fused = fuse_experts(recipes, series, attempt.model, attempt.missing, attempt.used(), cure)
        if fused:
            rest = find_series(fused.recipes) if may_shorten else {}
            attempt = load(ShortenedSeries(fused.recipes, rest, read_now))
            fused.check(attempt.used(), attempt.missing)
            return attempt
    if shortened.is_complete:
        return attempt
    # What is left may belong to a layer that the model does not have, such as one for drafting.
    if attempt.is_whole and not shortened.leaves_out_some_of(attempt.used()):
        return attempt
    return load(in_full)


def _load_once(
    checkpoint: Checkpoint,
    read_now: ReadNow,
    options: dict[str, Any],
    adapter: Adapter | None,
    architecture: Architecture,
    series: ShortenedSeries,
) -> _Attempt:
    """Let transformers load placeholders, which record whatever it does to them."""
    placeholders = {name: Placeholder.of(each, read_now) for name, each in series.shown.items()}
    with _one_at_a_time, compat.quiet_loading() as messages:
        try:
            with NoRandomWeights(read_now), series:
                loaded: Any = architecture.model_class.from_pretrained(
                    None,
                    config=architecture.config,
                    state_dict=placeholders,
                    generation_config=architecture.generation_config,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    use_kernels=False,  # Or `train()` on a GPU would fetch kernels from the Hub.
                    **architecture.class_options,
                    **options,
                )
        except LayerfeedError:
            raise
        except Exception as error:
            raise _explain_failure(error, messages, checkpoint, architecture.config) from error
    model, report = loaded
    missing = _lost_tied_weights(model, checkpoint).union(report["missing_keys"])
    mismatched = sorted(report["mismatched_keys"])
    if adapter:
        other_heads = {name for name, *_ in mismatched if name.partition(".")[0] in HEADS}
        taken = _take_from_adapter(model, adapter, missing | other_heads)
        missing -= taken
        mismatched = [each for each in mismatched if each[0] not in taken]
    unused = sorted(series.with_hidden(report["unexpected_keys"]))
    return _Attempt(model=model, missing=sorted(missing), mismatched=mismatched, unused=unused)


def _take_from_adapter(model: PreTrainedModel, adapter: Adapter, names: set[str]) -> set[str]:
    """Put in those of these weights that the adapter has whole, and name them."""
    taken = names & adapter.whole_tensors.keys() & dict(model.named_parameters()).keys()
    for name in taken:
        path, _, leaf = name.rpartition(".")
        place = model.get_parameter(name)
        value = adapter.whole_tensors[name].to(place.dtype, copy=True)
        if value.shape != place.shape:
            raise CheckpointError(
                f"The adapter's {name} has the shape {list(value.shape)}, and the config gives "
                f"{list(place.shape)}. Drop num_labels= and id2label=, or check the base model."
            )
        setattr(model.get_submodule(path), leaf, torch.nn.Parameter(value, requires_grad=False))
    return taken


def _fit_class_to_tensors(
    architecture: Architecture, first: _Attempt, load: Callable[[Architecture], _Attempt]
) -> _Attempt | None:
    """Try the class that the tensors were saved from, where the config names another.

    Embedding and reward models often keep the config of the language model that they started as.
    """
    attempt = first
    if first.lacks_only_head:
        is_reward = "score.weight" in first.unused
        kind = "AutoModelForSequenceClassification" if is_reward else "AutoModel"
        model_class = architecture.classes.of_kind(kind)
        if model_class is None:
            return None
        architecture = replace(architecture, model_class=model_class)
        attempt = load(architecture)
    if attempt.missing and all(name.startswith("pooler.") for name in attempt.missing):
        try:
            attempt = load(architecture.without_pooler())
        except CheckpointError:  # This class cannot do without.
            return None
    return None if attempt.missing else attempt


def _warn_of_other_class(first: _Attempt, taken: _Attempt) -> None:
    log.warning(
        "The checkpoint lacks %s's %s, so it opens as %s. If it should have that head, download "
        "it again, or pass tie_word_embeddings=True if the head is tied.",
        type(first.model).__name__,
        some_of(first.missing, _NAMES_SHOWN),
        type(taken.model).__name__,
    )


def _check_weights(attempt: _Attempt, checkpoint: Checkpoint, settings: Settings) -> None:
    """Raise where transformers would leave a weight random."""
    name = type(attempt.model).__name__
    if attempt.mismatched:
        with _one_at_a_time, compat.quiet_loading():
            raise explain_mismatch(attempt.model, attempt.mismatched)
    if attempt.missing:
        cure = "Check that config.json belongs to these weights."
        if checkpoint.lost.intersection(attempt.missing):
            cure = "Its index names what its shards do not hold, so download it again."
        elif settings.auto_class and attempt.lacks_only_head:
            cure = (
                "That head would be random. Give a checkpoint or an adapter= that was trained for "
                "this task, or use AutoModel, which takes the class that the checkpoint is for."
            )
        raise CheckpointError(
            f"{name} needs {some_of(attempt.missing, _NAMES_SHOWN)}, which the checkpoint lacks. "
            + (_absent_shards(checkpoint) or cure)
        )
    if attempt.unused:
        unused = some_of(attempt.unused, _NAMES_SHOWN)
        log.warning("%s does not use the checkpoint's %s.", name, unused)


def _lost_tied_weights(model: PreTrainedModel, checkpoint: Checkpoint) -> set[str]:
    """The weights whose shard is missing, and which transformers has quietly tied to a twin."""
    if not checkpoint.absent:
        return set()
    tied = compat.tied_weights(model)
    prefix = f"{model.base_model_prefix}."
    return {
        name
        for name in (*tied, *tied.values())
        if name in checkpoint.absent or name.removeprefix(prefix) in checkpoint.absent
    }


def _absent_shards(checkpoint: Checkpoint) -> str:
    absent = sorted(set(checkpoint.absent.values()))
    return f"Restore the missing or unreadable {some_of(absent, _NAMES_SHOWN)}." if absent else ""


def _check_some_weights(checkpoint: Checkpoint) -> None:
    if not checkpoint.tensors:
        raise CheckpointError(
            f"The checkpoint holds no tensors. {_absent_shards(checkpoint) or _DOWNLOAD}"
        )


def _explain_failure(
    error: Exception, messages: list[str], checkpoint: Checkpoint, config: PreTrainedConfig
) -> CheckpointError:
    if isinstance(error, KeyError):  # As for an unknown activation. It tells only the value.
        public = {name: value for name, value in vars(config).items() if name[0] != "_"}
        fields = [name for name, value in public.items() if (value,) == error.args]
        if fields:
            return CheckpointError(
                f'transformers does not know the value {error} of "{fields[0]}" in config.json. '
                "Correct it, or upgrade transformers."
            )
    cure = _absent_shards(checkpoint) or "Check config.json and the arguments."
    failed = compat.failed_conversions(messages)
    if failed:
        return CheckpointError(
            f"transformers cannot assemble {some_of(failed, _NAMES_SHOWN)}: some of the parts in "
            f"the checkpoint are missing or misshapen. {_absent_shards(checkpoint) or _DOWNLOAD}"
        )
    return CheckpointError(f"transformers cannot load this model: {error} {cure}")
