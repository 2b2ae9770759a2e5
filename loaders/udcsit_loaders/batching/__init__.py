"""Reading the pixels of patches from the shards, and transferring them to the training process as batches."""
