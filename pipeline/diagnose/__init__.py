"""Reads scheduler messages and Kueue Workloads."""
