"""How the screen's processor time grows with a cell's size, and how soon it refuses what is past its limits.

python benchmarks/screen/scaling.py [MEGABYTES...]
"""

import sys
import time

from sandbox_kernels.policy import SecurityPolicy

SHAPES = {
    "one string": ("x = '", "abcd", "'"),
    "a list of numbers": ("x = [", "1.2345, ", "]"),
    "statements": ("", "total = np.mean(frame['price'].values) + offset(1, 'b')\n", ""),
    "%%bash": ("%%bash\n", 'grep -c "$word" data/part.csv | sort > counts.txt\n', ""),
}
PAST_LIMITS = {
    "deep nesting": (SecurityPolicy(), "(" * 100_000),
    "over-long": (SecurityPolicy(), "x = 1\n" * 2_000_000),
    "slow pattern": (SecurityPolicy(patterns=["(a|aa)+$"]), "a" * 80 + "b"),
}


def timed(policy, code):
    start = time.thread_time()
    verdict = policy.check(code)
    return f"{time.thread_time() - start:.3f} s, {'allowed' if verdict else verdict.findings[0].rule}"


def main():
    policy = SecurityPolicy()
    policy.check("!true")  # Loads the parsers.
    for name, (head, unit, tail) in SHAPES.items():
        for megabytes in map(float, sys.argv[1:] or (0.5, 5)):
            code = head + unit * int(megabytes * 1e6 / len(unit)) + tail
            print(f"{name}, {megabytes} MB: {timed(policy, code)}", flush=True)
    for name, (policy, code) in PAST_LIMITS.items():
        print(f"{name}: {timed(policy, code)}")


if __name__ == "__main__":
    main()
