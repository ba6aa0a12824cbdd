from tests.data.conftest import _in_a_scratch_folder

__all__ = ["_in_a_scratch_folder"]
