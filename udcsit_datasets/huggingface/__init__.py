"""All code that depends on the internals of Hugging Face's `datasets`.

Every module but `shadowing` imports `datasets`, which is slow, so import them inside the functions that need them.
"""
