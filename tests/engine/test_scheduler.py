"""The scheduler alone: jobs are strings, and there is no model."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from mlx_vischat.engine.scheduler import DECODE_STEPS_BETWEEN_TURNS, PendingWork, Scheduler, Work

DECODE, WAIT = PendingWork(Work.DECODE, 1), PendingWork(Work.WAIT)


def prefill(rows, min_rows=1):
    return PendingWork(Work.PREFILL, rows, min_rows)


def scheduler(slots, **clients):
    made = Scheduler(slots)
    for client, jobs in clients.items():
        made.add(client, jobs)
    made.admit()
    return made


def test_jobs_are_read_only_one_ahead_of_their_places():
    numbers = itertools.count()
    made = scheduler(2, a=numbers)
    assert (list(made.running), next(numbers)) == ([0, 1], 3)


def test_a_client_with_many_jobs_keeps_nobody_out():
    made = scheduler(2, a=["a1", "a2", "a3"])
    made.add("b", ["b1", "b2"])
    made.add("c", ["c1"])
    made.admit()
    assert list(made.running) == ["a1", "a2", "b1"]
    made.remove("b1")
    made.admit()
    assert list(made.running) == ["a1", "a2", "b2"]


def test_a_client_is_gone_once_its_jobs_are():
    made = scheduler(1, a=["a1", "a2"], b=["b1"], empty=[])
    made.drop_waiting("a")
    made.drop_waiting("b")
    assert ["a" in made, "b" in made, "empty" in made] == [True, False, False]
    made.remove("a1")
    made.admit()
    assert ("a" in made, made.running) == (False, {})


def test_clients_take_turns_and_a_clients_jobs_go_in_order():
    made = scheduler(4, a=["a1", "a2"], b=["b1"])
    pending = {"a1": prefill(1000), "a2": prefill(5), "b1": prefill(30)}
    assert made.plan(pending, 100) == {"a1": 100}
    assert made.plan(pending, 100) == {"b1": 30, "a1": 70}


def test_rows_that_cannot_be_divided_wait_for_a_step_of_their_own():
    made = scheduler(4, a=["a1"], b=["b1"])
    pending = {"a1": prefill(10), "b1": prefill(300, min_rows=256)}
    assert made.plan(pending, 100) == {"a1": 10}
    assert made.plan(pending, 100) == {"b1": 256}


def test_a_step_runs_the_tower_or_prefills_but_not_both():
    made = scheduler(4, a=["a1", "a2"], b=["b1"])
    picture = PendingWork(Work.ENCODE, 40, 40)
    pending = {"a1": picture, "a2": picture, "b1": prefill(10)}
    assert made.plan(pending, 100) == {"a1": 40, "a2": 40}
    assert made.plan(pending, 100) == {"b1": 10}


def test_replies_flow_beside_another_clients_long_prompt():
    made = scheduler(4, a=["a1"], b=["b1"])
    plans = [made.plan({"a1": prefill(10**6), "b1": DECODE}, 100) for _ in range(18)]
    assert all(plan["b1"] == 1 for plan in plans)
    assert [i for i, plan in enumerate(plans) if "a1" in plan] == [
        0,
        DECODE_STEPS_BETWEEN_TURNS + 1,
    ]


def test_one_clients_prompts_and_replies_share_every_step():
    made = scheduler(4, a=["a1", "a2"])
    for _ in range(3):
        assert made.plan({"a1": DECODE, "a2": prefill(500)}, 100) == {"a1": 1, "a2": 100}


def test_contexts_wait_to_be_scored_together_until_they_fill_a_step():
    made = scheduler(4, a=["a1", "a2"])
    small, large = (PendingWork(Work.SCORE, 10, 10, held) for held in (20, 95))
    assert made.plan({"a1": small, "a2": WAIT}, 100) == {}
    assert made.plan({"a1": small, "a2": small}, 100) == {"a1": 10, "a2": 10}
    assert made.plan({"a1": large, "a2": WAIT}, 100) == {"a1": 10}


WORK = st.tuples(st.sampled_from([Work.PREFILL, Work.SCORE, Work.DECODE]), st.integers(1, 300))


@given(st.lists(st.lists(WORK, min_size=1, max_size=5), min_size=1, max_size=5), st.integers(1, 4))
def test_all_work_ends_and_no_step_is_over_its_budget(clients, slots):
    budget, made, left = 100, Scheduler(slots), {}
    for client, jobs in enumerate(clients):
        left |= {(client, number): list(job) for number, job in enumerate(jobs)}
        made.add(client, [(client, number) for number in range(len(jobs))])
    while left:
        made.admit()
        assert len(made.running) < 2 * slots
        pending = {job: PendingWork(*left[job]) for job in made.running}
        plan = made.plan(pending, budget)
        assert plan
        assert sum(n for job, n in plan.items() if left[job][0] is not Work.DECODE) <= budget
        for job, rows in plan.items():
            left[job][1] -= rows
            if not left[job][1]:
                del left[job]
                made.remove(job)
