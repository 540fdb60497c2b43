"""`layerfeed.finetune`: training a LoRA adapter for a model that is streamed."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from layerfeed.api.copying import refuse_inside
from layerfeed.api.options import parse_options
from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.arguments import check_path
from layerfeed.common.errors import OptionError
from layerfeed.models.loading.adapter import Adapter, open_with_adapter
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.settings import Settings
from layerfeed.quantizing.compression import with_compression
from layerfeed.storage.backends.hub.repository import HubStore
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.destination import Destination, options_for
from layerfeed.storage.location import Location
from layerfeed.training.data.dataset import Dataset, read_dataset
from layerfeed.training.data.files import find_files, hold_out
from layerfeed.training.interrupts import Interrupts
from layerfeed.training.job import Job
from layerfeed.training.lora import BaseModel, Lora, check_can_continue, import_peft
from layerfeed.training.options import Hyperparameters, seconds, whole_number
from layerfeed.training.output import Output
from layerfeed.training.progress import say
from layerfeed.training.step.backprop import Backprop
from layerfeed.training.step.opening import open_for_training
from layerfeed.training.targets import check_is_causal

_COPIES_TO_COME = 3  # Of the adapter: its gradients and AdamW's two moments.


def finetune(
    source: str | os.PathLike[str],
    data: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    rank: int | None = None,
    alpha: float | None = None,
    target_modules: Sequence[str] | None = None,
    dropout: float = 0.0,
    learning_rate: float = 2e-4,
    epochs: int = 1,
    rows_per_step: int = 16,
    seed: int = 0,
    eval_data: str | os.PathLike[str] | None = None,
    max_length: int | None = None,
    save_every: float = 300,
    progress: bool | None = None,
    **options: Any,
) -> None:
    """Train a LoRA adapter for a causal language model, and write it as PEFT does.

    Each step reads the model twice, for any number of rows. The job saves its state at intervals,
    on SIGTERM and on Ctrl-C, and the same call resumes it on any machine.

    Args:
        source: Anything that `AutoModel.from_pretrained` takes. A quantized model gives QLoRA.
        data: JSONL or Parquet in any store, with `messages`, `prompt` and `completion`, or `text`.
        output: A new or empty folder, or such a place in a bucket, or a job to resume.
        rank: LoRA's rank. The default is 16.
        alpha: LoRA's alpha. The default is twice the rank.
        target_modules: The layers to adapt, such as `["q_proj", "v_proj"]`. The default is every
            linear layer in the decoder's blocks, apart from routers and routed experts.
        dropout: The share of each adapted layer's input that the adapter does not see in training.
        learning_rate: The highest rate of AdamW, which warms up to it and then decays.
        epochs: How often each row is trained on.
        rows_per_step: The rows of one update. The memory that they need is found automatically.
        seed: It decides the adapter's first weights, the order of the rows and the dropout.
        eval_data: Held-out rows, whose loss is shown before training and after each epoch.
        max_length: Refuse rows of more tokens than this, as one that does not fit is refused.
        save_every: The seconds between saves of the state. 0 saves after every step.
        progress: Show a bar on stderr. By default a terminal or a notebook gets one, and a log gets
            a line for each step.
        **options: Those of `from_pretrained`, but for `draft`. With `adapter`, training goes on
            from that LoRA adapter's weights.

    Raises:
        LayerfeedError: With the cause and the cure.
    """
    chosen = Hyperparameters.checked(
        rank=rank,
        alpha=alpha,
        target_modules=target_modules,
        dropout=dropout,
        learning_rate=learning_rate,
        epochs=epochs,
        rows_per_step=rows_per_step,
        seed=seed,
    )
    save_every = seconds("save_every", save_every)
    max_length = None if max_length is None else whole_number("max_length", max_length)
    check_path("data", data)
    check_path("output", output)
    if eval_data is not None:
        check_path("eval_data", eval_data)
    if options.get("draft") is not None:
        raise OptionError("A draft only speeds up generating, so finetune takes none. Drop it.")
    location, settings = parse_options(source, options | {"progress": progress})
    if settings.adapter:
        chosen.check_for_given_adapter()
    import_peft()

    with Interrupts() as interrupts, torch.inference_mode(False), contextlib.ExitStack() as cleanup:
        # All that can be refused before the model is opened, and perhaps quantized.
        destination = Destination(output, options_for(output, location))
        cleanup.callback(destination.close)
        folder = Output(destination)
        base, adapter = _look_at_source(location, settings, destination)
        if adapter:
            check_can_continue(adapter)
            chosen.check_for_given_adapter()
        else:
            chosen = chosen.for_new_adapter()
        folder.check_job(asdict(chosen))

        def find(place: str | os.PathLike[str]) -> InputFiles:
            reach = options_for(place, location, location.beside(place).storage_options)
            files = find_files(place, storage_options=reach, token=location.token, output=output)
            cleanup.callback(files.close)
            return files

        data_files = find(data)
        held_out_files = None if eval_data is None else find(eval_data)
        if held_out_files:
            hold_out(data_files, held_out_files)

        # bitsandbytes' copy is of the weights as they are cast, so each dtype has its own.
        casts_first = settings.compression and settings.compression.format == "bitsandbytes"
        copy, settings = with_compression(location, settings)
        model = open_for_training(copy, replace(settings, progress=False))
        cleanup.enter_context(model.feed)
        check_is_causal(model)
        runtime = runtime_of(model)
        identity = {"model": runtime.fingerprint.digest(runtime.pipeline.reader).hex()}
        folder.check_job(identity)
        if adapter:
            lora = Lora.continue_in(model, adapter, chosen.dropout)
            del adapter  # It holds a copy of the weights.
        else:
            lora = Lora.add_to(model, chosen)
        backprop = Backprop(model, reserved=_COPIES_TO_COME * lora.size)

        def read(files: InputFiles) -> Dataset:
            longest = backprop.longest_row
            dataset = read_dataset(files, model, max_length=max_length, longest_that_fits=longest)
            return cleanup.enter_context(dataset)

        rows = read(data_files)
        held_out = None if held_out_files is None else read(held_out_files)
        folder.claim(identity | {"data": rows.digest} | asdict(chosen))
        if folder.is_finished:
            folder.remove_states()  # A kill may have left one.
            say(f"This job is finished, and its adapter is in {folder.label}. Nothing was done.")
            return
        job = Job(
            lora,
            backprop,
            folder,
            interrupts,
            data=rows,
            held_out=held_out,
            options=chosen,
            dtype=model.dtype,
            can_change_dtype=not casts_first or copy is location,
        )
        job.run(base, save_every=save_every, shows_progress=progress)


def _look_at_source(
    location: Location, settings: Settings, destination: Destination
) -> tuple[BaseModel, Adapter | None]:
    """The model's name for the adapter's config, and the adapter to go on from if there is one."""
    with contextlib.ExitStack() as cleanup:
        source, _, adapter = open_with_adapter(location, settings.adapter, cleanup)
        refuse_inside(source, destination)
        return _name_of(source), adapter


def _name_of(source: Source) -> BaseModel:
    """A name that opens the model from any working folder, and holds no credentials."""
    store = source.loop.store.inner
    if isinstance(store, LocalStore):
        return BaseModel(str(store.folder.absolute()), None)
    if isinstance(store, HubStore):
        return BaseModel(*store.name)
    return BaseModel(source.loop.label, None)
