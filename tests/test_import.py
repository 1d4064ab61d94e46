import os
import subprocess
import sys

import pytest

import guard


def python(code, **environment):
    inherited = {key: value for key, value in os.environ.items() if key != "KERAS_BACKEND"}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=inherited | environment, check=True)


def test_import_loads_nothing_prints_nothing_and_changes_nothing():
    result = python(
        "import os, sys, warnings; before = dict(os.environ), list(warnings.filters); import guard;"
        "assert before == (dict(os.environ), warnings.filters);"
        "assert not {'torch', 'numpy', 'keras', 'timm', 'sklearn'} & set(sys.modules)"
    )
    assert result.stdout == result.stderr == ""


def test_callbacks_are_keras_own_and_need_no_tensorflow(tmp_path):
    result = python(
        "import os, guard; stop = guard.callbacks.EarlyStopping; import keras;"
        "print(stop is keras.callbacks.EarlyStopping,"
        "keras.backend.backend(), 'KERAS_BACKEND' in os.environ)",
        KERAS_HOME=str(tmp_path),
    )
    assert result.stdout.split() == ["True", "torch", "False"]


def test_every_public_name_resolves():
    assert all(getattr(guard, name) for name in dir(guard))
    with pytest.raises(AttributeError, match="Defence"):
        _ = guard.Defence
