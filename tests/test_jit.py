import os
import subprocess
import sys


def test_a_kernel_is_compiled_again_when_a_helper_in_another_file_changes(save):
    save(
        "from simfront.jit import kernel\nfrom inner import value\n@kernel\ndef answer(): return value()\n", "outer.py"
    )

    def answer(value):
        save(f"from simfront.jit import helper\n@helper\ndef value(): return {value}\n", "inner.py")
        command = [sys.executable, "-B", "-c", "import outer; print(outer.answer())"]
        return int(subprocess.check_output(command, env=os.environ | {"NUMBA_DISABLE_JIT": "0"}))

    assert [answer(1), answer(22)] == [1, 22]
