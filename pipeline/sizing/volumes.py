"""What a pod's claims ask of its node."""

from pipeline.diagnose.messages import classify_message
from pipeline.model.objects import Alternatives, Shape, read_alternatives
from pipeline.model.tables import Tables
from pipeline.sizing.groups import Verdict

_BLAMES_VOLUMES = {"VolumeBinding", "VolumeNodeAffinity", "VolumeCapacity", "VolumeConflict"}
_NOUNS = {"PersistentVolumeClaim": "claim", "PersistentVolume": "volume", "StorageClass": "StorageClass"}


def _absent(kind: str, name: str, message: str, tables: Tables) -> Verdict | None:
    """An input that holds none of a kind was probably made without it."""
    bare_name = name.rpartition("/")[2]
    if (
        tables.objects[kind]
        or f'"{bare_name}" not found' in message
        or f'non-existent persistentvolume "{bare_name}"' in message
    ):
        return Verdict("unfixable", "volume_missing", f"{_NOUNS[kind]} {name} does not exist")
    if _BLAMES_VOLUMES.intersection(classify_message(message).classes):
        return Verdict(
            "unknown",
            "volumes_not_in_input",
            f"the scheduler blames a volume, and {_NOUNS[kind]} {name} is not in the input",
        )
    return None


def _claim_terms(key: str, message: str, tables: Tables) -> Alternatives | Verdict | None:
    claim = tables.objects["PersistentVolumeClaim"].get(key)
    if claim is None:
        return _absent("PersistentVolumeClaim", key, message, tables)
    if claim["deleting"]:
        return Verdict("unfixable", "volume_missing", f"claim {key} is being deleted")
    kind, name = ("PersistentVolume", claim["volume"]) if claim["volume"] else ("StorageClass", claim["storage_class"])
    source = tables.objects[kind].get(name)
    if name and source is None:
        return _absent(kind, name, message, tables)
    if source is None or not source.get("waits", True):
        return Verdict(
            "unfixable", "claim_unbound", f"claim {key} binds at once, and no volume has been bound to it yet"
        )
    return None if source["terms"] is None else read_alternatives(source["terms"])


def volume_choices(shape: Shape, message: str, tables: Tables) -> tuple[Alternatives, ...] | Verdict:
    """Node affinity for each claim that has some, or the verdict that makes it moot."""
    choices = []
    for name in shape.claims:
        found = _claim_terms(f"{shape.namespace}/{name}", message, tables)
        if isinstance(found, Verdict):
            return found
        if found is not None:
            choices.append(found)
    if shape.claims and "ReadWriteOncePod" in message:
        return Verdict("unfixable", "claim_in_use", "another pod holds its ReadWriteOncePod claim")
    return tuple(dict.fromkeys(choices))
