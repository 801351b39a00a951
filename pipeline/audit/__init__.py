"""Stores the log and its events, and replays them."""
