"""The workaround that keeps pyarrow from importing pandas, which takes a third of a short command's time."""

import sys


class _PandasBlocker:
    """An import hook under which pandas appears not to be installed."""

    def find_spec(self, name: str, *_: object) -> None:
        """Raise ModuleNotFoundError for pandas, and leave any other module to the next finder."""
        if name == "pandas":
            raise ModuleNotFoundError(name)


def skip_pandas_detection() -> None:
    """Run pyarrow's one-time detection of pandas while pandas is hidden.

    pyarrow imports pandas in its first conversion to or from Python, only to recognize pandas objects. No command
    passes it any. Importing pandas afterwards still works, and so do `to_pandas` and `from_pandas`.
    """
    import pyarrow as pa

    blocker = _PandasBlocker()
    sys.meta_path.insert(0, blocker)
    try:
        pa.array([0]).to_numpy()
    finally:
        sys.meta_path.remove(blocker)
