"""Gives the dependencies, which include OpenCV only if the environment has none.

Four distributions provide `cv2`, a requirement cannot say "any of them", and pip writes one over another. So a fixed
requirement would replace a user's own OpenCV with another version that has no `imshow`.
"""

import site
import tomllib
from importlib.machinery import PathFinder
from pathlib import Path

from setuptools import setup

dependencies = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["caffec"]["dependencies"]
# pip takes the environment's packages off sys.path while it builds, so their folders are searched by name.
opencv = PathFinder.find_spec("cv2", site.getsitepackages())
if not (opencv and opencv.origin):
    dependencies.append("opencv-python-headless>=4.8")
setup(install_requires=dependencies)
