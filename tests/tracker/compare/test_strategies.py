"""A part of benchmarks/tolerances.py: the reference trainer's strategies, and small errors."""

from benchmarks.tolerances import compare_recipes
from tracker.compare import Verdict
from tracker.runners.reference.recipe import Recipe


def test_every_strategy_matches_and_an_error_of_the_stated_size_is_caught(record, data):
    correct = [
        Recipe("gpt", strategy, precision, optimizer, steps=4)
        for strategy in ("ddp", "fsdp", "tp", "pp")
        for precision, optimizer in (("fp32", "adamw"), ("bf16", "sgd"))
    ]
    where = "blocks.0.up.weight"
    faulty = [
        Recipe("gpt", "tp", precision, steps=4, fault=f"gradient-{kind}", where=where, size=size)
        for precision, kind, size in (("fp32", "noise", 0.001), ("bf16", "scale", 0.1))
    ]
    results = compare_recipes(
        [*correct, *faulty], data, lambda job, ranks: record(*job, ranks=ranks, probe=False)
    )
    for recipe in correct:
        assert results[recipe].verdict is Verdict.MATCH, (recipe, results[recipe].summary)
        assert (results[recipe].precision == "float32") == (recipe.precision == "fp32")
    for recipe in faulty:
        assert [(f.step, f.parameters) for f in results[recipe].findings] == [(1, (where,))]
