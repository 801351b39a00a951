"""The fleetscale command."""
