import os

import pytest

SAVING = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


def others_checkpoint(folder):
    folder.mkdir()
    (folder / "trainer_state.json").write_text('{"global_step": 500}')
    os.utime(folder, (1, 1))


def test_only_our_own_files_are_rotated_or_resumed(clip, tmp_path):
    clip.train(tmp_path, max_steps=1, **SAVING)
    (tmp_path / "checkpoint-1/notes.txt").write_text("mine")
    others_checkpoint(tmp_path / "checkpoint-500")
    trainer = clip.trainer(tmp_path, **SAVING)
    trainer.train(resume_from_checkpoint=True)
    found = {folder.name: os.listdir(folder) for folder in tmp_path.glob("checkpoint-*")}
    assert "optimizer.pt" in found.pop("checkpoint-3")
    assert found == {"checkpoint-1": ["notes.txt"], "checkpoint-500": ["trainer_state.json"]}
    assert trainer.args.save_total_limit == 1


def test_a_name_that_another_program_has_taken_stops_the_run_before_its_first_step(clip, tmp_path):
    others_checkpoint(tmp_path / "checkpoint-2")
    with pytest.raises(FileExistsError, match="checkpoint-2"):
        clip.train(tmp_path, **SAVING)
    assert [path.name for path in tmp_path.rglob("*")] == ["checkpoint-2", "trainer_state.json"]
