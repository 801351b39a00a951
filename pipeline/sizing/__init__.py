"""Gives every pool a target and every unbound pod a verdict."""
