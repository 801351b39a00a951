"""Applies decisions to node pools and answers Kueue."""
