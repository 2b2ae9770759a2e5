"""Generate docs/reference.md from the docstrings and the commands' help.

Usage: python scripts/reference.py
"""

import ast
import importlib
import inspect
import re
import textwrap
from collections import defaultdict
from itertools import batched, groupby
from operator import attrgetter, itemgetter
from pathlib import Path

import typer.main

from udcsit_builder.cli import app
from udcsit_builder.cli.grouping import get_help_heading

REFERENCE_PATH = Path(__file__).parents[1] / "docs/reference.md"
PUBLIC_MODULES = (
    "udcsit_datasets",
    "udcsit_datasets.metrics",
    "udcsit_loaders",
    "udcsit_loaders.transforms",
    "udcsit_loaders.losses",
    "udcsit_loaders.checkpoints",
    "udcsit_builder",
)
DOCUMENTED_MEMBERS = {
    "Alignment": ("ok", "whole_shift", "residual"),
    "Checkpoint": ("save", "load"),
    "DisplayModel": ("from_file", "save", "psf", "psf_parts", "render_psf", "render_shading", "simulate_input"),
    "Encoding": ("from_row", "normalize", "to_linear"),
    "MultiScaleLoss": ("forward",),
    "PatchDataset": ("encoding",),
    "Predictor": ("__call__",),
    "RandomPatchSampler": ("set_epoch",),
    "Restorer": ("forward",),
    "ScoreTable": ("to_markdown", "to_latex", "to_csv", "to_json"),
    "Scores": ("psnr", "ssim", "mean", "summary", "exact_pairs", "to_markdown", "to_latex", "to_json", "to_csv"),
}
ALIAS_OVERRIDES = {"Array": "np.ndarray | torch.Tensor"}
"""The meanings of aliases that `udcsit_datasets` types loosely, because it never imports torch."""
MAX_SIGNATURE_WIDTH = 100
INTRODUCTION = """# Reference

The commands and the Python API. `scripts/reference.py` writes this page from their help and their docstrings.
`udcsit COMMAND --help` and `help(name)` show the same text, and `udcsit --version` prints the version."""


def list_public_names():
    """Yield (module name, name, object) for each exported object, once even if several modules export it."""
    seen = set()
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            value = getattr(module, name)
            if not inspect.ismodule(value) and value not in seen:
                seen.add(value)
                yield module.__name__, name, value


def format_annotation(annotation):
    """Return the source text of an annotation node, without the quotes of a forward reference."""
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return annotation.value
    return ast.unparse(annotation)


def format_parameter(argument, default=None):
    text = f"{argument.arg}: {format_annotation(argument.annotation)}"
    return f"{text} = {ast.unparse(default)}" if default else text


def format_fields(class_node):
    """Return the fields of a dataclass or a named tuple as its constructor's parameters."""
    parameters = []
    for node in class_node.body:
        if not isinstance(node, ast.AnnAssign):
            continue
        declaration = ast.unparse(node).partition(" = field(")[0]
        if declaration.startswith("_:"):  # dataclasses.KW_ONLY
            parameters.append("*")
        elif "ClassVar" not in declaration:
            parameters.append(declaration)
    return parameters


def parse_signature(value):
    """Return the parameters of a function or class, and its return annotation as " -> type" ("" for a class).

    They are read from the source text, which is the same in every version of Python.
    """
    node = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    if isinstance(node, ast.ClassDef):
        initializer = next((child for child in node.body if getattr(child, "name", "") == "__init__"), None)
        if initializer is None:
            return format_fields(node), ""
        node = initializer

    arguments = node.args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parameters = [
        format_parameter(argument, default)
        for argument, default in zip(arguments.args, defaults, strict=True)
        if argument.annotation  # `self` and `cls` have none
    ]
    if arguments.kwonlyargs:
        parameters.append("*")
        parameters.extend(map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    if arguments.kwarg:
        parameters.append(f"**{format_parameter(arguments.kwarg)}")
    return_annotation = "" if node.name == "__init__" else f" -> {format_annotation(node.returns)}"
    return parameters, return_annotation


def find_definition(qualified_name, module):
    """Return (value node, defining module) for an alias or a constant of this project, or None for any other name."""
    qualifier, _, name = qualified_name.rpartition(".")
    if qualifier:
        module = getattr(module, qualifier, None)
    if not inspect.ismodule(module) or not module.__name__.startswith("udcsit_"):
        return None
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.ImportFrom) and any(imported.name == name for imported in node.names):
            return find_definition(name, importlib.import_module("." * node.level + node.module, module.__package__))
        if isinstance(node, ast.Assign | ast.AnnAssign) and re.match(rf"{name}\b", ast.unparse(node)):
            return node.value, module
        if isinstance(node, ast.TypeAlias) and node.name.id == name:
            return node.value, module
        for type_parameter in getattr(node, "type_params", ()):
            if type_parameter.name == name:
                return type_parameter.bound, module
    return None


def find_type_aliases(text, module):
    """Yield (name, expansion) for each type alias in `text`, and recursively for those in the expansions."""
    for name in re.findall(r"(?<![\w.'])(?:bayer\.)?[A-Z][a-z]\w*", text):
        if definition := find_definition(name, module):
            node, defining_module = definition
            expansion = format_annotation(node)
            yield name.rpartition(".")[2], expansion
            yield from find_type_aliases(expansion, defining_module)


def parse_sections(value):
    """Return the text before the first section of `value`'s docstring, and the sections by title."""
    title_pattern = r"^(Args|Attributes|Returns|Raises|Example):\n"
    description, *parts = re.split(title_pattern, inspect.getdoc(value), flags=re.MULTILINE)
    sections = {title: textwrap.dedent(body).strip() for title, body in batched(parts, 2, strict=True)}
    return description.strip(), sections


def parse_entries(section):
    """Return (name, description) for each entry of an Args, Attributes or Raises section."""
    entries = re.findall(r"^(\S+): (.*(?:\n .*)*)", section, re.MULTILINE)
    return [(name, collapse_whitespace(description)) for name, description in entries]


def collapse_whitespace(text):
    return " ".join(text.split())


def inline_constant_default(parameter, module):
    """Replace a default that names a constant of `module` with the constant's value."""
    return re.sub(r"(?<= = )(\w+\.)?[A-Z_]+$", lambda match: repr(attrgetter(match[0])(module)), parameter)


def render_table(header, rows):
    escaped_rows = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, separator, *escaped_rows])


def render_signature(name, value):
    """Return the signature as a code block, or "" for a class without parameters."""
    parameters, return_annotation = parse_signature(value)
    if not parameters and not return_annotation:
        return ""
    parameters = [inline_constant_default(parameter, inspect.getmodule(value)) for parameter in parameters]
    signature = f"{name}({', '.join(parameters)}){return_annotation}"
    if len(signature) > MAX_SIGNATURE_WIDTH:
        parameter_lines = "".join(f"    {parameter},\n" for parameter in parameters)
        signature = f"{name}(\n{parameter_lines}){return_annotation}"
    return f"```py\n{signature}\n```"


def render_docstring(value):
    """Yield the Markdown blocks of `value`'s docstring."""
    description, sections = parse_sections(value)
    yield description
    for title, body in sections.items():
        match title:
            case "Args" | "Attributes":
                header = ["Argument" if title == "Args" else "Attribute", "Meaning"]
                yield render_table(header, [(f"`{name}`", meaning) for name, meaning in parse_entries(body)])
            case "Raises":
                for exception_name, condition in parse_entries(body):
                    yield f"**Raises** `{exception_name}`: {condition}"
            case "Returns":
                yield f"**Returns:** {collapse_whitespace(body)}"
            case "Example":
                yield f"```pycon\n{body}\n```"


def render_api():
    """Yield the Markdown blocks for every public name, by module."""
    for module_name, exports in groupby(list_public_names(), itemgetter(0)):
        yield f"## {module_name}"
        for _, name, value in exports:
            yield f"### {name}"
            yield render_signature(name, value)
            yield from render_docstring(value)
            for member_name in DOCUMENTED_MEMBERS.get(name, ()):
                member = getattr(value, member_name)
                yield f"#### {name}.{member_name}"
                if callable(member):
                    yield render_signature(member_name, member)
                yield from render_docstring(member)


def render_type_aliases():
    """Yield the Markdown blocks for the type aliases in the public signatures."""
    aliases = set()
    for _, _, value in list_public_names():
        parameters, return_annotation = parse_signature(value)
        aliases.update(find_type_aliases(" ".join([*parameters, return_annotation]), inspect.getmodule(value)))
    rows = [(f"`{name}`", f"`{ALIAS_OVERRIDES.get(name, expansion)}`") for name, expansion in sorted(aliases)]
    yield "## Types\n\nWhat the short names in the signatures above stand for."
    yield render_table(["Name", "Stands for"], rows)


def format_command_parameter(parameter):
    """Return the table row (usage, help, default) for a command's argument or option."""
    if parameter.param_type_name == "argument":
        usage = parameter.name.upper()
    else:
        usage = " / ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.metavar:
        usage += f" {parameter.metavar}"

    if parameter.required:
        default = "required"
    elif parameter.default is None or isinstance(parameter.default, bool):
        default = ""
    else:
        default = f"`{parameter.default}`"
    return f"`{usage}`", parameter.help.replace("<", "&lt;"), default


def render_commands():
    """Yield the Markdown blocks for every command, with one table for each heading of its help."""
    yield "## Commands"
    for name, command in typer.main.get_command(app).commands.items():
        yield f"### udcsit {name}"
        yield inspect.cleandoc(command.help)
        rows_by_heading = defaultdict(list)
        for parameter in command.params:
            rows_by_heading[get_help_heading(parameter)].append(format_command_parameter(parameter))
        # The sort is stable, so it only moves the arguments before the options.
        for heading in sorted(rows_by_heading, key=lambda heading: heading != "Arguments"):
            yield render_table([heading, "Meaning", "Default"], rows_by_heading[heading])


def render_reference():
    blocks = [INTRODUCTION, *render_commands(), *render_api(), *render_type_aliases()]
    return "\n\n".join(block for block in blocks if block) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), "utf-8")
