"""CSV, TSV and xlsx tables: annotation files, overrides and pair lists."""
