"""A stored value comes back whole, although its class has changed or has namesakes."""

import dataclasses

import pydantic
import pytest

from papayya._serialization import previews, values


def model(module=__name__, **fields):
    return pydantic.create_model("Answer", __module__=module, **fields)


def record(**fields):
    return dataclasses.make_dataclass("Record", list(fields.items()))


@pytest.mark.parametrize("make", [model, record])
def test_classes_from_one_factory_each_get_their_own_values(make):
    given = [make(a=int)(a=1), make(b=int)(b=2), make(a=int, c=int)(a=3, c=4)]
    assert values.loads(values.dumps(given, "It")) == given


def test_the_data_of_a_renamed_field_is_kept(caplog):
    tree = values.encode(model(title=str)(title="Emma"))
    tree["v"] = {"old_name": "Emma"}
    assert values.decode(tree).old_name == "Emma" and "no field 'old_name'" in caplog.text


def test_a_removed_field_does_not_keep_the_rest_from_its_class():
    tree = values.encode(kept := model(author=str)(author="Austen"))
    tree["v"]["removed"] = 1
    assert values.decode(tree) == kept


def test_a_declared_class_in_the_stored_module_comes_before_its_namesake():
    one, other = model("one", n=int), model("other", n=int)
    assert type(values.decode(values.encode(other(n=1)), one | other)) is other


class Page(list):
    cursor = None


def test_a_subclass_of_a_builtin_keeps_its_attributes():
    page = Page([1])
    page.cursor, page.whole = "next", page
    loaded = values.loads(values.dumps(page, "It"))
    assert (type(loaded), loaded, loaded.cursor) == (Page, [1], "next")


def test_a_placeholder_is_read_back_as_text():
    assert values.decode(values.encode_lossy([object()])) == ["<object>"]


def test_keys_with_the_same_text_are_both_shown():
    assert previews.plain(values.encode({1: "a", "1": "b"})) == [[1, "a"], ["1", "b"]]
