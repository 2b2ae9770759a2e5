"""Analysis of pixel data: flare maps, keypoint matches, scenes and splits. The functions access no files."""
