"""Scarce GPUs under Kueue: the real one where it is given, and otherwise a stand-in that behaves as it did."""
