"""The stages of a build: scan, reconcile, detect settings, plan, validate, execute, commit. `run.py` calls them."""
