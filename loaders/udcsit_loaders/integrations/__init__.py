"""Workarounds for training frameworks that give a sampler no public interface to their state."""
