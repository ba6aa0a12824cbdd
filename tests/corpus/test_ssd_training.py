"""The published SSD training nets each take a step."""

from pathlib import Path

from caffec.api.planning import default_solver
from caffec.runtime.opening import read_net
from caffec.runtime.training import Settings
from tests.corpus.manifest import for_each_row
from tests.corpus.test_training_nets import take_a_step
from tests.data.samples import noise, write_records
from tests.ssd.samples import record

NETS = ("chuanqi305__MobileNet-SSD/train.prototxt", "sfzhang15__FaceBoxes/train.prototxt")


@for_each_row(lambda row: row["file"] in NETS)
def test_net_takes_a_step(row, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = read_net(corpus / row["file"])
    write_records([record(noise(90, 120, 3), [(1, 0.3, 0.2, 0.7, 0.8)])], net.message.layer[0].data_param.source)
    take_a_step(Settings(default_solver(), Path("solver"), net))
