from scripts import layer_table


def test_layer_table_is_current():
    assert layer_table.PAGE.read_text(encoding="utf-8") == layer_table.page(), "run scripts/layer_table.py"
