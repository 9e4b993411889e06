"""A cached program is used only while its entry is unmodified."""

import numpy as np

from tests.runtime.test_program_cache import SavedModel


def test_load_ignores_cache_entry_with_modified_weights(rng, tmp_path):
    saved = SavedModel(rng, tmp_path)
    saved.check_run().close()
    (entry,) = (saved.cache / "programs").iterdir()
    data = entry.read_bytes()
    damaged = data.replace(saved.w[0, 0].tobytes(), np.float32(1e6).tobytes())
    assert damaged != data
    entry.write_bytes(damaged)
    saved.check_run()
