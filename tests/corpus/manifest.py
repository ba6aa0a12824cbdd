"""The corpus's list of files. Tests are made from its rows, so it is read while they are collected."""

import csv
import os
from pathlib import Path

import pytest


def rows(chosen):
    folder = os.environ.get("CAFFEC_TEST_CORPUS")
    if not folder:
        return []
    with open(Path(folder, "MANIFEST.tsv"), encoding="utf-8") as file:
        return list(filter(chosen, csv.DictReader(file, delimiter="\t")))


def for_each_row(chosen):
    """Without a corpus there is one test, which the `corpus` fixture skips with its reason."""
    return pytest.mark.parametrize("row", [pytest.param(row, id=row["file"]) for row in rows(chosen)] or [None])


def is_deploy_net(row):
    """OpenCV was tried on exactly the nets that need no data set."""
    return row["kind"] == "net" and row["opencv_4"] != "-"
