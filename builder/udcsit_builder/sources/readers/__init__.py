"""The readers of frame files. Each file format has a class that implements `FrameFile`."""
