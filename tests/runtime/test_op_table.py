from fsio.runtime.core import registry
from fsio.runtime.planning import lowering
from scripts import op_table


def test_the_page_is_current():
    page = op_table.PAGE.read_text(encoding="utf-8")
    assert page == op_table.render(), "run `python -m scripts.op_table`"


def test_the_page_names_every_op():
    page = op_table.render()
    names = [*lowering.HANDLERS, *(name for name, op in registry.OPS.items() if op.built_in)]
    assert [name for name in names if f"`{name}`" not in page] == []
