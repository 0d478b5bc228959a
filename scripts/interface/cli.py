"""The commands and flags of `qtab`."""

import inspect

import typer

from queue_cli._app import app
from scripts.interface.markdown import code, codes, prose, table


def _commands(name="qtab", command=None):
    command = command or typer.main.get_command(app)
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from _commands(f"{name} {word}", child)


def _arguments(command):
    return [one for one in command.params if one.param_type_name == "argument"]


def _options(command):
    return [one for one in command.params if one.param_type_name == "option" and not one.hidden]


def _label(parameter):
    return (parameter.metavar or parameter.name.upper()).strip("[].")


def facts():
    for name, command in _commands():
        needed = [one.opts[0] for one in _options(command) if one.required]
        yield (
            name,
            " and ".join([f"needs {sum(one.required for one in _arguments(command))} argument(s)", *needed]),
        )
        for number, one in enumerate(_arguments(command), 1):
            yield from _parameter_facts(f"{name} argument {number}", one, _label(one))
        for one in _options(command):
            for flag in one.opts:
                kind = "a switch" if one.is_flag else "takes a value"
                yield from (
                    _parameter_facts(f"{name} {flag}", one, kind)
                    if flag == one.opts[0]
                    else [(f"{name} {flag}", f"is {one.opts[0]}")]
                )
            yield from ((f"{name} {flag}", f"undoes {one.opts[0]}") for flag in one.secondary_opts)


def _parameter_facts(subject, parameter, kind):
    yield subject, kind if parameter.default is None else f"{kind}, by default {parameter.default!r}"
    if parameter.multiple or parameter.nargs == -1:
        yield f"{subject} may be repeated", ""
    if parameter.envvar:
        yield f"{subject} reads {parameter.envvar}", ""


def page():
    for name, command in _commands():
        words = [name, *map(_usage, _arguments(command))]
        if name == "qtab":
            yield "# Command-line reference"
            yield "Each command takes `--help`. `...` marks what may be repeated. See also [the guide](../cli.md)."
        yield f"## {code(' '.join([*words, 'COMMAND'] if hasattr(command, 'commands') else words))}"
        yield prose(inspect.cleandoc(command.help or ""))
        rows = [(code(_label(one)), _meaning(one)) for one in _arguments(command) if one.help]
        rows += [(_spelling(one), _meaning(one)) for one in _options(command)]
        yield table(["Argument", "Meaning"], rows)


def _usage(argument):
    text = _label(argument) + "..." * (argument.nargs == -1)
    return text if argument.required else f"[{text}]"


def _spelling(option):
    value = "" if option.is_flag else f" {_label(option)}"
    return (
        codes([option.opts[0] + value, *option.opts[1:], *option.secondary_opts]) + " ..." * option.multiple
    )


def _meaning(parameter):
    default = parameter.opts[0] if parameter.default is True else parameter.default
    notes = [
        prose(parameter.help),
        "Required." if parameter.required and parameter.param_type_name == "option" else "",
        "" if default is None or default is False else f"Default: {code(default)}.",
        f"Or set {code(parameter.envvar)}." if parameter.envvar else "",
    ]
    return " ".join(notes)
