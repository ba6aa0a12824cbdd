"""The table as a whole: it is complete, and its recordings are Caffe's."""

import collections

from caffec.grammar import parse_text
from caffec.layers import layer_types
from tests.conformance import recording
from tests.conformance.case import Case, Rejects
from tests.conformance.table import MODULES, entries, exemptions
from tests.reference.closeness import assert_close


def built_in_types():
    """Without those that plugins and other tests have registered."""
    types = [layer_types.get(name) for name in layer_types]
    return {each.name for each in types if (each.expand or each.host or type(each)).__module__.startswith("caffec.")}


def test_every_layer_type_has_a_case_or_a_reason():
    covered = set()
    for entry in entries(Case):
        covered.update(layer.type for layer in parse_text(entry.layers, "NetParameter").message.layer)
    exempt = {name for name, reason in exemptions().items() if reason}
    assert built_in_types() - covered - exempt == set()


def test_names_are_unique():
    counts = collections.Counter(map(str, entries(Case | Rejects)))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_recording_outlives_its_case():
    stored = {f"{path.stem}.{name}" for path in recording.FOLDER.glob("*.npz") for name in recording.load(path.stem)}
    assert stored == set(map(str, recording.recorded_entries(MODULES)))


def test_recordings_are_what_caffe_gives(real_caffe):
    for module, fresh in recording.record(real_caffe, MODULES).items():
        for name, (index, numbers) in fresh.items():
            stored = recording.load(module)[name]
            assert stored[0]["digest"] == index["digest"], f"{module}.{name} is stale"
            assert_close(recording.unpack(*stored), recording.unpack(index, numbers), f"{module}.{name}")
