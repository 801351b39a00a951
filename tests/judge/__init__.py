"""A differential test of sizing against the real kube-scheduler."""
