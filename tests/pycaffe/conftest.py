import logging

import pytest

from caffe import _context
from caffec.log import logger


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch, tmp_path):
    """pycaffe keeps the log and the device for the whole process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_context._Process, "logging_started", True)
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level
    logger.setLevel(logging.WARNING)
    yield
    logger.setLevel(level)
    _context.set_mode_cpu()
    _context.set_device(0)
