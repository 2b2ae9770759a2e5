"""The entry point of `python -m udcsit_builder`."""

from .cli import main

main()
