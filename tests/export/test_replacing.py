"""An export into a folder that has one."""

import json

import pytest

from peft_empl.export.replacing import ENDPOINT_FILES, earlier_files, over_earlier
from peft_empl.writing import checksum

CARD = "---\nlibrary_name: onnx\n---\n\nAn export.\n"


def exported(graph="graph", labels="labels", version=1):
    return {"model.onnx": graph.encode(), "labels.json": labels.encode(), "predict.py": f"print({version})\n".encode()}


def over(earlier, files):
    return over_earlier(files, CARD, earlier.get, "served", has_history=False)


def test_an_unedited_export_is_renewed():
    earlier = over({}, exported() | {"views.json": b"views", "model.onnx.data": b"weights"})
    earlier["predict.py"] = earlier["predict.py"].replace(b"\n", b"\r\n")  # as git may check it out
    assert over(earlier, exported("new", "new", 2)) == over({}, exported("new", "new", 2))
    assert sorted(earlier_files(earlier.get)) == ["labels.json", "model.onnx", "model.onnx.data", "views.json"]


def test_an_edited_script_is_named_and_can_be_moved_away():
    files = over({}, exported())
    files["predict.py"] += b"print('mine')"
    with pytest.raises(FileExistsError, match=r"predict\.py in 'served' has been edited"):
        over(files, exported("new"))
    del files["predict.py"]
    assert over(files, exported("new")) == over({}, exported("new"))


def test_an_export_whose_record_is_in_its_script_alone_is_renewed():
    files = exported()
    record = {name: checksum(content) for name, content in files.items()} | {"INT8": "False"}
    files["predict.py"] += f"# As exported: {json.dumps(record)}\n".encode()
    assert over(files, exported("new", "new", 2)) == over({}, exported("new", "new", 2))


@pytest.mark.parametrize("name", ["handler.py", "requirements.txt"])
def test_a_users_own_endpoint_files_stay_and_ours_are_renewed(name, monkeypatch):
    ours = over({}, exported())
    for earlier in ({name: b"mine"}, ours | {name: b"mine"}):
        for graph in ("new", "newer"):
            earlier |= over(earlier, exported(graph))
            assert (earlier[name], name in earlier_files(earlier.get)) == (b"mine", False)
    monkeypatch.setitem(ENDPOINT_FILES, name, b"a later version")
    assert over(ours, exported())[name] == b"a later version"


def test_edited_labels_stay_while_they_fit():
    earlier = over({}, exported()) | {"labels.json": b"translated"}
    files = over(over(earlier, exported("new")), exported("newer"))
    assert (files["model.onnx"], files["labels.json"]) == (b"newer", b"translated")
    with pytest.raises(FileExistsError, match=r"labels\.json .* has been edited"):
        over(files, exported("newer", "other classes"))
    with pytest.raises(FileExistsError, match=r"views\.json"):
        over(files | {"views.json": b"mine"}, exported() | {"views.json": b"views"})
