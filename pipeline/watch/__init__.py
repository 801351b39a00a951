"""Turns a cluster's API into log records."""
