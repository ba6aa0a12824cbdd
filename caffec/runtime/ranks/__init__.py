"""The processes of a data-parallel run: starting them, sharing out a machine, talking, and ending together."""
