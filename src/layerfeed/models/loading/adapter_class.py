"""Which class of a base model an adapter was trained on.

A classifier's adapter usually lies over a checkpoint that names a causal class. Its metadata are
often careless, so they only put the candidates in order, and its tensors decide.
"""

import copy
from collections.abc import Iterator

import torch
from transformers import PreTrainedConfig

from layerfeed.models import compat
from layerfeed.models.loading.adapter import Adapter
from layerfeed.models.loading.classes import Classes, ModelClass

_KIND_OF_HEAD_TASK = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_OTHER_KINDS = (
    *("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText"),
    *_KIND_OF_HEAD_TASK.values(),
)
# The last layer of a head, which has a row for each label.
_OUTPUT_LAYERS = ("score", "score.out_proj", "classifier", "classifier.out_proj", "qa_outputs")


def class_for_adapter(adapter: Adapter, classes: Classes) -> ModelClass:
    """The first class that has each module of the adapter.

    PEFT renames the modules of some older adapters as it loads them, so no class may have them all.
    The first that has the adapter's head will then do, or else the checkpoint's own.
    """
    wanted = set(map(compat.module_of_saved, adapter.tensors))
    modules_of: dict[ModelClass, set[str]] = {}
    for candidate in filter(None, _candidates(adapter, classes)):
        if candidate not in modules_of:
            modules_of[candidate] = _modules_in(candidate, classes)
        if wanted <= modules_of[candidate]:
            return candidate
    with_head = (kind for kind, modules in modules_of.items() if modules.issuperset(adapter.heads))
    return next(with_head, classes.default()) if adapter.heads else classes.default()


def follow_labels(adapter: Adapter, config: PreTrainedConfig) -> None:
    """Give the config as many labels as the adapter's head has, since PEFT does not record them."""
    for layer in _OUTPUT_LAYERS:
        weight = adapter.whole_tensors.get(f"{layer}.weight")
        if weight is not None and config.num_labels != len(weight):
            config.num_labels = len(weight)


def _candidates(adapter: Adapter, classes: Classes) -> Iterator[ModelClass | None]:
    mapping = adapter.config.auto_mapping  # PEFT writes it for an adapter without a task.
    name = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    recorded = classes.named(str(name))
    if adapter.heads:  # Classifiers of tokens and of sequences give their heads the same name.
        kind = _KIND_OF_HEAD_TASK.get(adapter.config.task_type)
        own = classes.default()
        if kind and own not in map(classes.of_kind, _KIND_OF_HEAD_TASK.values()):
            yield own  # PEFT has no task for some heads, such as that of multiple choice.
        yield classes.of_kind(kind) if kind else recorded
    yield classes.default()
    yield recorded
    # A vision model's backbone now has the names that older adapters give to the whole model.
    if adapter.config.task_type == "FEATURE_EXTRACTION" or not classes.config.sub_configs:
        yield classes.of_kind("AutoModel")
    yield from map(classes.of_kind, _OTHER_KINDS)


def _modules_in(model_class: ModelClass, classes: Classes) -> set[str]:
    config = copy.deepcopy(classes.config_for(model_class))
    try:
        with torch.device("meta"):
            model = model_class(config)
    except Exception:  # Loading will tell why, if this turns out to be the class.
        return set()
    return {name for name, _ in model.named_modules(remove_duplicate=False)}
