"""Data, networks and the runner that the reproduction and the accuracy benchmark share."""
