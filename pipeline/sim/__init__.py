"""A simulated fleet for the demo."""
