"""Tests that the commands' options agree with the Python functions' parameters, and tests of `--verbose`."""

import importlib
import inspect
import json
import logging
from dataclasses import fields
from pathlib import Path

import pytest
import typer.main

from support.pairs import make_source, run_python
from udcsit_builder import build, simulate
from udcsit_builder.cli import app
from udcsit_builder.cli.build_commands import CLI_ONLY_OPTIONS
from udcsit_builder.pipeline.settings import SETTING_NAMES
from udcsit_builder.simulation.display import Display
from udcsit_builder.storage.writer import ShardWriter

FUNCTION_ONLY_PARAMETERS = {"credit", "progress"}
DETECTED_SETTINGS = {"mirrored", "needs_shifts"}
LOGGER = logging.getLogger("udcsit")


class BuildStoppedError(Exception):
    """Raised by a stub, to stop a command before it does the remaining work."""


def get_command_parameters(function):
    command = typer.main.get_command(app).commands[function.__name__]
    return {parameter.name: parameter for parameter in command.params if parameter.name not in CLI_ONLY_OPTIONS}


def list_parameters_from(function, first_name):
    names = list(inspect.signature(function).parameters)
    return names[names.index(first_name) :]


def capture_arguments(monkeypatch, function, command_line):
    """Run `command_line`, and return the keyword arguments that the command passes to `function`."""
    arguments = {}

    def record_arguments(**keyword_arguments):
        arguments.update(keyword_arguments)
        raise BuildStoppedError

    monkeypatch.setattr(importlib.import_module(function.__module__), function.__name__, record_arguments)
    with pytest.raises(BuildStoppedError):
        app(command_line.split())
    return arguments


@pytest.mark.parametrize("function", [build, simulate])
def test_command_and_function_have_the_same_options(function):
    expected_names = inspect.signature(function).parameters.keys() - FUNCTION_ONLY_PARAMETERS
    assert get_command_parameters(function).keys() == expected_names


@pytest.mark.parametrize("function", [build, simulate])
def test_command_and_function_have_the_same_defaults(function):
    function_parameters = inspect.signature(function).parameters
    for name, parameter in get_command_parameters(function).items():
        if parameter.required:
            assert function_parameters[name].default is inspect.Parameter.empty
        else:
            assert str(parameter.default) == str(function_parameters[name].default), name


def test_build_has_a_parameter_for_each_setting_that_is_not_detected():
    assert set(list_parameters_from(build, "align")) == SETTING_NAMES - DETECTED_SETTINGS


def test_simulate_has_a_parameter_for_each_display_field():
    assert {"psf", "pattern", *list_parameters_from(simulate, "model")} == {field.name for field in fields(Display)}


def test_build_command_passes_parsed_options_to_the_function(monkeypatch):
    command_line = (
        "build a b -o out --crop 64x32 --white-level 4095 --black-level 1,2,3,4 --where streak=yes --weights 1 0 2 "
        "--pairs pairs.csv --no-compact --no-check-roles --authors Lab --json --verbose"
    )
    arguments = capture_arguments(monkeypatch, build, command_line)
    expected_arguments = {
        "sources": ["a", "b"],
        "output": Path("out"),
        "crop": (64, 32),
        "white_level": 4095.0,
        "black_level": (1.0, 2.0, 3.0, 4.0),
        "where": {"streak": [True]},
        "weights": (1.0, 0.0, 2.0),
        "pairs": [Path("pairs.csv")],
        "compact": False,
        "check_roles": False,
        "progress": True,
        "max_shift": None,
    }
    assert arguments.keys() == inspect.signature(build).parameters.keys()
    assert {name: arguments[name] for name in expected_arguments} == expected_arguments
    assert arguments["credit"].authors == "Lab"


def test_simulate_command_passes_parsed_options_to_the_function(monkeypatch):
    arguments = capture_arguments(monkeypatch, simulate, "simulate a --flares Glare,streak --clarity 0.5 --verbose")
    assert arguments.keys() == inspect.signature(simulate).parameters.keys()
    assert arguments["flares"] == ["glare", "streak"]
    assert arguments["clarity"] == 0.5


def test_build_stores_each_setting_in_the_manifest(tmp_path):
    settings = {
        "align": "paper",
        "crop": [64, 48],
        "max_shift": 2,
        "warp": "rigid",
        "weights": [1.0, 0.0, 2.0],
        "max_rotation": 0.1,
        "white_level": 1023.0,
        "black_level": [1.0],
        "planes": "GRBG",
        "dtype": "float32",
        "psf": 3,
    }
    assert settings.keys() == SETTING_NAMES - DETECTED_SETTINGS
    make_source(tmp_path / "source", [1])
    output_directory = build(tmp_path / "source", tmp_path / "output", **settings).output
    (origin,) = json.loads((output_directory / "manifest.json").read_text())["origins"]
    assert {name: origin["settings"][name] for name in settings} == settings


@pytest.fixture
def logging_stub(monkeypatch):
    """A stub that logs an INFO and a DEBUG record and stops a command, instead of writing shards or demo captures."""

    def log_and_stop(*arguments, **options):
        LOGGER.info("info record")
        LOGGER.debug("debug record")
        raise BuildStoppedError

    monkeypatch.setattr(ShardWriter, "__init__", log_and_stop)
    monkeypatch.setattr("udcsit_builder.commands.demo._write_captures", log_and_stop)


@pytest.mark.parametrize("command", ["build", "simulate", "demo"])
def test_verbose_prints_info_records_on_stderr(small_dataset, logging_stub, tmp_path, capsys, command):
    sources = [] if command == "demo" else [str(small_dataset.directory)]
    with pytest.raises(BuildStoppedError):
        app([command, *sources, "-o", str(tmp_path / "output"), "--verbose"])
    captured = capsys.readouterr()
    assert "info record" in captured.err
    assert "debug record" not in captured.err
    assert captured.out == ""


def test_info_records_are_hidden_without_verbose(small_dataset, logging_stub, tmp_path, capsys):
    with pytest.raises(BuildStoppedError):
        app(["simulate", str(small_dataset.directory), "-o", str(tmp_path / "output")])
    assert "info record" not in capsys.readouterr().err


def test_verbose_restores_the_logger_after_an_error(run_udcsit):
    previous_state = (LOGGER.level, list(LOGGER.handlers))
    error_message, _ = run_udcsit("build", "missing", "--verbose")
    assert "missing" in error_message
    assert (LOGGER.level, LOGGER.handlers) == previous_state


def test_import_and_python_functions_configure_no_logging(tmp_path):
    make_source(tmp_path / "source", [1])
    code = """
import logging, udcsit_builder.cli
udcsit_builder.build("source", "dataset", align="none")
udcsit_builder.simulate("dataset", "twin")
logger = logging.getLogger("udcsit")
print(logger.level, logger.handlers, logging.root.level, logging.root.handlers)
"""
    assert run_python("-c", code, cwd=tmp_path) == f"{logging.NOTSET} [] {logging.WARNING} []\n"
