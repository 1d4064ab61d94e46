import re

import pytest

from guard.cli import main


def test_the_demo_prints_what_it_measured(capsys):
    assert main(["demo", "--epochs", "8", "--shadows", "4"]) == 0
    rows = [re.split(r"\s*│\s*", line)[1:4] for line in capsys.readouterr().out.splitlines() if "│" in line]
    table = {name: cells for name, *cells in rows}
    plain, defended = (float(cell.rstrip("%")) for cell in table["Attack success"])
    assert plain > 90 and defended < 5
    assert table["Scan"] == ["backdoored", "no backdoor found"]


def test_a_mistake_gets_a_message_and_exit_code_2(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--shadows", "1"])
    assert "--shadows at least 4" in capsys.readouterr().err
