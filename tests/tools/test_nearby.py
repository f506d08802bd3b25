"""Where a file's stored report is looked for."""

from pathlib import Path

from lightning_devguard.files.nearby import files_nearby

USUAL = {"portable", "lightning_logs/version_7/portable"}
GUESSED = {"mine", "run/portable", "logs/version_0/portable", "logs/name/version_0/portable"}


def places_found():
    return {Path(path).parent.as_posix() for group in files_nearby(".", "*.abc.json") for path in group}


def test_among_many_folders_only_the_usual_places_are_searched():
    for place in USUAL | GUESSED:
        Path(place).mkdir(parents=True)
        Path(place, "best.abc.json").touch()
    assert places_found() == USUAL | GUESSED
    for index in range(70):
        Path(f"class{index}").mkdir()
    assert places_found() == USUAL
