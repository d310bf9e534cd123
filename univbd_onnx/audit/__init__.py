"""Backdoors that are wired into the graph, where no gradient leads."""
