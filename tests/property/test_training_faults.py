"""A quick sample of the random training recipes."""

import pytest

from . import training_faults


@pytest.mark.parametrize("seed", range(20))
def test_a_right_port_matches_and_a_fault_in_training_gets_its_rule(seed):
    trial = training_faults.run(seed)

    assert not list(trial.failures()), f"see: python -m tests.property.training_faults --first {seed} --seeds 1 --show"
