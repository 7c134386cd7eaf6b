"""Concurrent mixed requests. benchmarks/soak.py is the long version."""

from testkit.mixed_load import MixedLoad
from testkit.server_calls import wait_until_idle


def test_concurrent_responses_equal_serial_ones_and_leave_nothing_in_flight(api):
    load = MixedLoad(api)
    serial_responses = load.run(rounds=1, threads=1)
    assert load.run(rounds=4, threads=8) == serial_responses
    wait_until_idle(api)
