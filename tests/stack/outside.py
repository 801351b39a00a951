"""Controllers that have no package. A developer builds them, and names them in the environment."""

import os
from pathlib import Path

import yaml


def locations(name):
    """Its source tree and its binary, if both are given."""
    source, manager = (os.environ.get(f"FLEETSCALE_STACK_{name}_{part}") for part in ("SOURCE", "MANAGER"))
    return (Path(source), Path(manager)) if source and manager else None


def read_manifests(folder, pattern):
    return [
        one for path in sorted(folder.glob(pattern)) for one in yaml.load_all(path.read_text(), yaml.CSafeLoader) if one
    ]
