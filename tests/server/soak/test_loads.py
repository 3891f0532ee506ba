"""The heaviest requests within the limits, again and again on one server."""

from loads import BUDGET_MIB, CONTEXT, LOADS, assert_serves, await_idle

ROUNDS = 3
MOST_KEPT_MIB = 48  # Of which the pages of 16 full contexts take 16.
MOST_GROWTH_MIB = 8  # The tokenizer remembers that much, and the loads leave it in any state.


def test_memory_stays_flat_and_within_the_budget(start, scripted):
    with start(scripted, "--context", CONTEXT) as server:
        assert_serves(server)
        idle = server.memory_mib("VmRSS")
        resident, peaks = [], {load.__name__: 0.0 for load in LOADS}
        for _ in range(ROUNDS):
            for load in LOADS:
                server.forget_peak()
                before = server.memory_mib("VmRSS")
                load(server, 1)
                await_idle(server)
                peak = server.memory_mib("VmHWM") - before
                peaks[load.__name__] = max(peaks[load.__name__], peak)
            resident.append(server.memory_mib("VmRSS"))
        print(f"\nidle: {idle:.1f} MiB; after each round:", *(f"{mib:.1f}" for mib in resident))
        print("most added:", ", ".join(f"{name} {mib:.0f}" for name, mib in peaks.items()))
        assert max(peaks.values()) < BUDGET_MIB
        assert max(resident) - idle < MOST_KEPT_MIB
        assert resident[-1] - max(resident[:-1]) < MOST_GROWTH_MIB
