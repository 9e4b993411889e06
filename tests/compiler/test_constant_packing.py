import kernelrt
from kernelrt.compiler.constant_packing import PackedWeight
from tests.model_builders import assert_same, ints, model, node, normal


def test_load_packs_tied_weight_from_its_original_for_every_layout(rng, monkeypatch):
    """Unpacking one layout to make the other would add a third copy to the peak."""
    recoveries, recover_weight = [], PackedWeight.__call__
    monkeypatch.setattr(PackedWeight, "__call__", lambda packed: recoveries.append(1) or recover_weight(packed))
    table, ids = normal(rng, 100, 32), ints(3, 99)
    nodes = [node("Gather", "table ids", "x"), node("Transpose", "table", "t"), node("MatMul", "x t", "y")]
    session = kernelrt.load(model([*nodes, node("Neg", "table", "negated")], {"ids": ids}, "y", {"table": table}))
    assert_same([session.run({"ids": ids})["y"]], [table[ids] @ table.T])
    assert not recoveries
    assert_same([session.run({"ids": ids}, fetch=["negated"])["negated"]], [-table], rtol=0, atol=0)
    assert recoveries
