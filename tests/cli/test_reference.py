import re
from pathlib import Path

import pytest

from muap_fast.cli.main import COMMAND_MODULES, main
from muap_fast.cli.reference import format_reference

PAGE_PATH = Path(__file__).parents[2] / "docs/reference/settings.md"


def test_settings_page_is_current(built_in_methods_only):
    assert PAGE_PATH.read_text() == format_reference(), f"run: python -m muap_fast.cli.reference > {PAGE_PATH}"


@pytest.mark.parametrize("command", COMMAND_MODULES)
def test_reference_lists_every_flag(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    reference = format_reference()
    assert flags and [flag for flag in flags if f"`{flag}`" not in reference] == []
