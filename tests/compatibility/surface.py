"""Describes the public interface of whichever layerfeed is imported, as a list of facts.

`surface.txt` holds those of commit ae5d6c3. To record a later release, run this on its source:

    python -m tests.compatibility.surface > tests/compatibility/surface.txt
"""

import argparse
import dataclasses
import importlib
import inspect
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import layerfeed
from tests.support.checkpoints import write_llama, write_tokenizer

MODULES = ["layerfeed", "layerfeed.storage", "layerfeed.storage.testing", "layerfeed.ray"]
SPECIAL_METHODS = ["__call__", "__enter__", "__exit__"]
SEPARATOR = " | "


def describe_signature(function):
    """A new optional argument only adds facts. A new required one changes the first."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    facts = [f"requires ({', '.join(required)})"]
    if inspect.iscoroutinefunction(function):
        facts[0] += " and await"
    for position, parameter in enumerate(named):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            facts.append(f"{parameter.name} at {position}")
        if parameter.default is not parameter.empty:
            facts.append(f"{parameter.name}={parameter.default!r}")
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        facts.append("more keywords")
    return facts


def describe_class(name, kind):
    """Yields the class, with its fields and properties, and then each of its methods."""
    if issubclass(kind, Exception):
        catching = (Exception, layerfeed.LayerfeedError)
        yield name, [f"caught as {base.__name__}" for base in catching if issubclass(kind, base)]
        return
    members = {
        member: inspect.getattr_static(kind, member)
        for member in dir(kind)
        if member in SPECIAL_METHODS or not member.startswith("_")
    }
    methods = [member for member in members if inspect.isroutine(getattr(kind, member))]
    attributes = [member for member in members if member not in methods]
    facts = ["class"]
    if dataclasses.is_dataclass(kind):
        facts.append("dataclass")
        attributes += [field.name for field in dataclasses.fields(kind)]
    yield name, facts + [f".{attribute}" for attribute in sorted(set(attributes))]
    for method in methods:
        yield f"{name}.{method}()", describe_signature(getattr(kind, method))


def has_constructor(kind):
    return inspect.isfunction(kind.__init__) and kind.__init__.__module__.startswith("layerfeed")


def describe_modules():
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        for public in module.__all__:
            name, value = f"{module_name}.{public}", getattr(module, public)
            if inspect.isclass(value):
                yield from describe_class(name, value)
            if inspect.isfunction(value) or has_constructor(value):
                yield f"{name}()", describe_signature(value)


def describe_results(folder):
    """The release exported none of these classes, so they are found by making each call."""
    model = layerfeed.AutoModel.from_pretrained(folder, device="cpu")
    with model.feed as feed:
        results = {
            "model.feed": feed,
            "Stats": feed.stats(),
            "Completion": layerfeed.generate_batch(model, ["Hello"], max_new_tokens=1)[0],
            "Score": layerfeed.score(model, ["Hello"])[0],
            "Plan": layerfeed.plan(folder, device="cpu"),
        }
    yield "model", [f".{name}" for name in ("feed", "processor", "tokenizer") if name in dir(model)]
    for name, result in results.items():
        yield from describe_class(name, type(result))


def command_line_parser():
    """The parser that `python -m layerfeed` builds, caught as it starts to parse."""
    stop = {"autospec": True, "side_effect": SystemExit}
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", **stop) as parse:
        try:
            runpy.run_module("layerfeed", run_name="__main__")
        except SystemExit:
            return parse.call_args.args[0]


def describe_command(name, parser):
    """Yields the command with its flags, and then its subcommands."""
    required, facts, commands = [], [], {}
    position = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            commands = action.choices
            continue
        if action.option_strings:
            value = "" if action.nargs == 0 else " VALUE"
            facts += [flag + value for flag in action.option_strings]
            label = action.option_strings[-1]
        else:
            label = (action.metavar or action.dest).upper()
            facts.append(f"{label} at {position}")
            facts += [f"{label} may be {choice}" for choice in action.choices or ()]
            if isinstance(action.default, str) and action.default != argparse.SUPPRESS:
                facts.append(f"{label}={action.default}")
            position += 1
        if action.required:
            required.append(label)
    yield name, [f"requires ({', '.join(required)})", *facts]
    for command, subparser in commands.items():
        yield from describe_command(f"{name} {command}", subparser)


def describe(folder):
    """The facts about each public name and command. `folder` holds a model and its tokenizer."""
    commands = describe_command("$ layerfeed", command_line_parser())
    return dict([*describe_modules(), *describe_results(folder), *commands])


def read_record():
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    rows = [line.split(SEPARATOR) for line in lines]
    return {name: facts for name, *facts in rows}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_tokenizer(write_llama(Path(temporary)))
        for name, facts in describe(temporary).items():
            print(name, *facts, sep=SEPARATOR)
