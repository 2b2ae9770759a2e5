"""The definition of a dataset: its manifest, schema, encodings and provenance."""
