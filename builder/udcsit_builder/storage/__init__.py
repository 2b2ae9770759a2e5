"""Datasets on disk: their shards, metadata files and workspace, and the transaction that commits them."""
