"""An export into a folder that has one."""

import re

import pytest

from peft_empl.export.replacing import earlier_files, over_earlier

SCRIPT = '"""Written by `peft-empl export`."""\nMULTI_LABEL = False\nINT8 = False\nprint({})\n'


def exported(graph="graph", labels="labels", version=1, **settings):
    script = SCRIPT.format(version)
    for name, value in settings.items():
        script = script.replace(f"{name} = False", f"{name} = {value}")
    return {"model.onnx": graph.encode(), "labels.json": labels.encode(), "predict.py": script.encode()}


def over(earlier, files):
    return over_earlier(files, earlier.get, "served", has_history=False)


def without_record(files):
    return re.sub("# As exported: .*\n", "", files["predict.py"].decode())


def test_an_unedited_export_is_renewed():
    earlier = over({}, exported() | {"views.json": b"views", "model.onnx.data": b"weights"})
    earlier["predict.py"] = earlier["predict.py"].replace(b"\n", b"\r\n")  # as git may check it out
    assert over(earlier, exported("new", "new", 2)) == over({}, exported("new", "new", 2))
    assert sorted(earlier_files(earlier.get)) == ["labels.json", "model.onnx", "model.onnx.data", "views.json"]


@pytest.mark.parametrize("has_record", [True, False])
def test_an_edited_script_stays_and_gets_the_new_settings(has_record):
    files = over({}, exported()) if has_record else exported()
    files["predict.py"] += b"print('mine')"
    for _ in range(2):
        with pytest.warns(UserWarning, match="has been edited"):
            files = over(files, exported("new", version=2, MULTI_LABEL=True))
        assert without_record(files) == without_record(exported(MULTI_LABEL=True)) + "print('mine')\n"


def test_edited_labels_stay_while_they_fit():
    earlier = over({}, exported()) | {"labels.json": b"translated"}
    files = over(over(earlier, exported("new")), exported("newer"))
    assert (files["model.onnx"], files["labels.json"]) == (b"newer", b"translated")
    with pytest.raises(FileExistsError, match=r"labels\.json .* does not fit"):
        over(files, exported("newer", "other classes"))
    with pytest.raises(FileExistsError, match=r"views\.json"):
        over(files | {"views.json": b"mine"}, exported() | {"views.json": b"views"})
