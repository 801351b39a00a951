"""Reads users' files: configs, snapshots and recordings."""
