"""From a kernel's messages to a cell's outputs, with no kernel."""

from sandbox_kernels.client.api.outputs import Collector


def test_a_display_that_follows_an_update_is_not_replaced_by_it():
    collector = Collector()
    for kind, text in (("display_data", "old"), ("update_display_data", "new"), ("display_data", "newest")):
        collector.add(kind, {"data": {"text/plain": text}, "transient": {"display_id": "a"}})
    assert [each.data["text/plain"] for each in collector.finish()] == ["new", "newest"]
