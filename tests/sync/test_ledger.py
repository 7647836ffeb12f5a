"""The ledger lasts as long as the gateway, so it keeps only what a rollback could need."""

from sandbox_kernels.sync import Ledger
from tests.workspace.hosts import write


def test_a_file_that_came_and_went_between_snapshots_is_forgotten(pair):
    both = pair(ledger=(ledger := Ledger()))
    write(both.guest / "in the snapshot")
    both.sync()
    moment = both.courier.save()["moment"]
    write(both.guest / "passing")
    both.sync()
    for name in ("in the snapshot", "passing"):
        (both.guest / name).unlink()
    both.sync()
    assert ledger.written_since(moment) == {"in the snapshot": None}
