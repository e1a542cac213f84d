import numpy as np
import pytest

from mlx_vischat.decision.answers import Fork, Trie, greedy_answer, tree_answer
from mlx_vischat.decision.schema import Field
from mlx_vischat.engine.requests import Query

# The values 1, 2 and 3 share a first token, which is likelier than that of 0.
INNER = Fork(Query((7, 9), (1, 2, 3)), (1, 2, 3))
ROOT = Fork(Query((7,), (8, 9)), (0, INNER))
# Another form, in which two tokens stand for the value 0.
OTHER = Fork(Query((5,), (1, 2, 3, 4, 6)), (0, 0, 1, 2, 3))


def scores(root=(0.4, 0.6), inner=(0.25, 0.05, 0.7), other=(0.2, 0.2, 0.3, 0.25, 0.05)):
    return {ROOT.query: np.log(root), INNER.query: np.log(inner), OTHER.query: np.log(other)}


def field(aggregate="mode", labels=("0.0", "0.5", "1.0", "1.5")):
    return Field("x", "number", labels, aggregate=aggregate)


@pytest.mark.parametrize(
    ("aggregate", "value", "probability"),
    [("mode", 1.5, 0.42), ("median", 0.5, 0.15), ("mean", 0.5, 0.15)],
)
def test_a_tree_multiplies_along_each_path(aggregate, value, probability):
    assert tree_answer(field(aggregate), [Trie(ROOT)], scores()) == {
        "value": value,
        "probability": pytest.approx(probability),
        "probabilities": pytest.approx({"0.0": 0.4, "0.5": 0.15, "1.0": 0.03, "1.5": 0.42}),
        "scored_nodes": 2,
        "tree": True,
        "interval_p10_p90": [0.0, 1.5],
    }


def test_forms_are_joined_by_their_geometric_mean():
    mean = np.sqrt([0.4 * 0.4, 0.15 * 0.3, 0.03 * 0.25, 0.42 * 0.05])
    answer = tree_answer(field(), [Trie(ROOT), Trie(OTHER)], scores())
    assert list(answer["probabilities"].values()) == pytest.approx(mean / mean.sum())
    assert (answer["value"], answer["scored_nodes"]) == (0.0, 3)


def test_the_mean_is_snapped_to_the_nearest_value():
    split = scores(root=(0.45, 0.55), inner=(1e-9, 1e-9, 1))
    assert tree_answer(field("mean"), [Trie(ROOT)], split)["value"] == 1.0
    assert tree_answer(field("median"), [Trie(ROOT)], split)["value"] == 1.5
    assert tree_answer(field("mean", ("0", "1", "2", "100")), [Trie(ROOT)], split)["value"] == 100


def test_greedy_can_miss_the_likeliest_value():
    close = scores(inner=(0.5, 0.3, 0.2))
    assert tree_answer(field(), [Trie(ROOT)], close)["value"] == 0.0
    assert greedy_answer(field(), [Trie(ROOT)], close) == {
        "value": 0.5,
        "probability": pytest.approx(0.3),
        "scored_nodes": 2,
        "tree": False,
    }


def test_greedy_adds_up_the_tokens_of_one_value():
    answer = greedy_answer(field(), [Trie(OTHER)], scores())
    assert (answer["value"], answer["probability"]) == (0.0, pytest.approx(0.4))
