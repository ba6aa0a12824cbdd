"""The intermediate representations: layers, ops and programs."""
