"""Widget state, from real ipywidgets and from a kernel that lies about it."""

import ipywidgets
import pytest
from ipywidgets.widgets.widget import _registry, _remove_buffers

from sandbox_kernels.output import widgets
from tests.output.filtering import HANDLER, Filter, is_framed


def identity(name, view=None, module="@jupyter-widgets/controls"):
    state = {"_model_name": f"{name}Model", "_view_name": f"{view or name}View"}
    for side in ("model", "view"):
        state |= {f"_{side}_module": module, f"_{side}_module_version": "2.0.0"}
    return state


class Page(Filter):
    """Each method gives the state that the page gets, or None."""

    def open(self, model, state):
        return self._state("comm_open", model, {"state": state}, target_name="jupyter.widget")

    def update(self, model, state, method="update"):
        return self._state("comm_msg", model, {"method": method, "state": state})

    def restore(self, model, state):
        data = {"method": "update_states", "states": {model: {"model_name": "AnyModel", "state": state}}}
        entry = self.content("comm_msg", {"comm_id": "control", "data": data})["data"]["states"].get(model)
        assert entry is None or entry["model_name"] == entry["state"]["_model_name"]
        return entry and entry["state"]

    def _state(self, kind, model, data, **fields):
        result = self.send(kind, {"comm_id": model, "data": data, **fields})
        return result and result.content["data"]["state"]


def test_every_model_of_ipywidgets_passes_unchanged():
    page, count = Page(), 0
    for key, kind in list(_registry.items()):
        if not kind.__module__.startswith("ipywidgets") or "Link" in key[2] or key[2] == "DOMWidgetModel":
            continue
        widget = kind(options=["<a>", "b"]) if "Selection" in key[2] else kind()
        state, paths, buffers = _remove_buffers(widget.get_state())
        data = {"state": state, "buffer_paths": paths}
        content = {"comm_id": widget.model_id, "target_name": "jupyter.widget", "data": data}
        assert page.passes("comm_open", content, *map(bytes, buffers)), key
        count += 1
    ipywidgets.Widget.close_all()
    assert count > 60


def test_text_stays_text_and_html_is_filtered():
    page = Page()
    assert page.open("a", identity("Textarea") | {"value": HANDLER})["value"] == HANDLER
    assert page.update("a", {"value": HANDLER}, "echo_update") == {"value": HANDLER}
    assert is_framed(page.open("b", identity("HTML") | {"value": HANDLER})["value"])
    assert is_framed(page.open("c", identity("Text", "HTML") | {"value": HANDLER})["value"])
    for model in ("b", "c", "never-opened"):
        assert is_framed(page.update(model, {"value": HANDLER})["value"])
    assert page.update("b", {"value": [HANDLER]}) == {}


def test_a_text_box_cannot_become_html_nor_html_a_text_box():
    page = Page()
    page.open("text", identity("Text") | {"value": HANDLER})
    assert page.update("text", {"_view_name": "HTMLView"}) == {}
    for declare in (page.open, page.update, page.restore):
        assert declare("text", identity("HTML")) is None
    page.open("html", identity("HTML"))
    for declare in (page.open, page.update, page.restore):
        assert is_framed(declare("html", identity("Text") | {"value": HANDLER})["value"])


def test_a_restored_state_is_safe_for_a_model_of_an_earlier_kernel():
    page = Page()
    page.open("was-html", identity("Text"))
    assert "<" not in page.restore("was-html", identity("Text") | {"value": HANDLER})["value"]
    assert page.restore("was-text", identity("HTML"))["value"] == ""


@pytest.mark.parametrize(
    "state",
    [
        identity("Any", module="anywidget") | {"_esm": "mark()"},
        identity("HTML") | {"_view_module": "https://example.org/mark"},
        identity("HTML") | {"_view_module": ["https://example.org/mark"]},
        identity("HTML") | {"_model_name": HANDLER},
        identity("Image") | {"format": "url"},
        identity("Image") | {"format": "svg+xml"},
    ],
)
def test_other_modules_and_addresses_become_a_notice(state):
    page = Page()
    for shown in (page.open("a", state), page.restore("a", state)):
        assert "left out" in shown.pop("value") and shown == identity("HTML")
    assert page.send("comm_msg", {"comm_id": "a", "data": {"method": "custom"}}) is None


@pytest.mark.parametrize(
    "state",
    [
        {"_esm": "mark()"},
        {"_dom_classes": [HANDLER]},
        {"background": "URL(https://example.org/)"},
        {"background": r"\75rl(https://example.org/)"},
        {"format": "url"},
        {"__proto__": {"value": HANDLER}},
    ],
)
def test_members_that_could_act_are_removed(state):
    areas = {"grid_template_areas": '"a b"\n"c d"'}
    assert Page().update("a", state | areas) == areas


def test_a_description_is_inert_as_html_and_the_same_as_text():
    assert Page().update("a", {"description": "<b>a</b>"}) == {"description": "<b>a</b>"}
    assert Page().update("a", {"description": "a<b"}) == {"description": "a<\N{ZERO WIDTH SPACE}b"}


def test_an_output_widgets_outputs_are_filtered_once():
    page = Page()
    state = page.update("a", {"outputs": [{"output_type": "display_data", "data": {"text/html": HANDLER}}]})
    assert is_framed(state["outputs"][0]["data"]["text/html"])
    assert page.update("a", state, "echo_update") == state


@pytest.mark.parametrize(
    ("source", "target", "kept"),
    [
        ("slider.value", "html.value", True),
        ("text.value", "label.value", True),
        ("text.value", "html.value", False),
        ("text.value", "label.disabled", False),
        ("text.value", "label._view_name", False),
        ("slider.description", "html.value", False),
        ("earlier.value", "html.value", False),
    ],
)
def test_a_link_cannot_carry_text_into_html(source, target, kept):
    page = Page()
    for model, name in {"slider": "IntSlider", "html": "HTML", "text": "Text", "label": "Label"}.items():
        page.open(model, identity(name))
    page.restore("earlier", identity("IntSlider"))
    ends = {"source": f"IPY_MODEL_{source}".split("."), "target": f"IPY_MODEL_{target}".split(".")}
    assert page.update("link", ends) == (ends if kept else {})
    assert page.update("link", {"target": ends["target"]}) == {}


def test_a_buffer_goes_only_into_a_value():
    paths = [["__proto__", "a"], ["value"], ["_view_name"], ["outputs", 0, "data", "text/html"]]
    data = {"method": "update", "state": {}, "buffer_paths": paths}
    result = Page().send("comm_msg", {"comm_id": "a", "data": data}, b"0", b"1", b"2", b"3")
    assert (result.content["data"]["buffer_paths"], result.parts[4:]) == ([["value"]], [b"1"])

    paths = [["__proto__", "state", "value"], ["a", "model_module"], ["a", "state", "value"]]
    data = {"method": "update_states", "states": {"a": {"state": identity("Image")}}, "buffer_paths": paths}
    result = Page().send("comm_msg", {"comm_id": "control", "data": data}, b"0", b"1", b"2")
    assert (result.content["data"]["buffer_paths"], result.parts[4:]) == (paths[2:], [b"2"])


def test_other_comms_pass_but_name_no_module_to_load():
    content = {"comm_id": "a", "target_name": "own", "data": {"a": HANDLER}}
    assert Page().passes("comm_open", content, b"buffer")
    assert Page().content("comm_open", content | {"target_module": "mark"}) == content


def test_past_the_limit_models_are_not_remembered_and_nothing_gets_through(monkeypatch):
    monkeypatch.setattr(widgets, "MOST_MODELS", 3)
    page = Page()
    values = [page.open(f"m{n}", identity("Text") | {"value": HANDLER})["value"] for n in range(5)]
    assert [is_framed(value) for value in values] == [False, False, False, True, True]
    assert page.update("m0", {"value": HANDLER}) == {"value": HANDLER}
