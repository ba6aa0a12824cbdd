from tests.data.conftest import _in_a_scratch_folder
from tests.training.samples import small_data

__all__ = ["_in_a_scratch_folder", "small_data"]
