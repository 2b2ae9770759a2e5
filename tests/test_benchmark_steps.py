"""The benchmark of every interface has a row for each command and public function."""

import inspect
import re

import reference
from real_size_steps import STEPS, Command
from udcsit_builder.cli import app


def test_every_command_is_timed():
    timed_commands = {step.arguments.split()[0] for step in STEPS if isinstance(step, Command)}
    assert {command.name for command in app.registered_commands} <= timed_commands


def test_every_public_function_is_timed():
    code = "\n".join(step.statement for step in STEPS if not isinstance(step, Command))
    function_names = {name for _, name, value in reference.list_public_names() if inspect.isfunction(value)}
    assert function_names <= set(re.findall(r"(\w+)\(", code))
