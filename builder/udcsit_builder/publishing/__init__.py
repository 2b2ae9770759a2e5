"""Publication of a revision to the Hugging Face Hub, a bucket or a directory."""
