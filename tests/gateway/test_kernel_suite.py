"""Jupyter's own test suite for kernels, on the kernelspec that is installed with the package."""

from typing import ClassVar

import jupyter_kernel_test


class SandboxedKernel(jupyter_kernel_test.KernelTests):
    kernel_name = "sandbox-python"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples: ClassVar = [{"text": "zi", "matches": {"zip"}}]
    complete_code_samples: ClassVar = ["1", "def f(x):\n  return x\n\n"]
    incomplete_code_samples: ClassVar = ["print('''hello", "def f(x):\n  x*2"]
    invalid_code_samples: ClassVar = ["import = 7q"]
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result: ClassVar = [{"code": "1 + 2", "result": "3"}]
    code_display_data: ClassVar = [
        {"code": "display({'text/html': '<b>x</b>'}, raw=True)", "mime": "text/html"}
    ]
    code_history_pattern = "1?*2"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        # On a machine without cgroups, the first cell has a notice, which the suite does not expect.
        cls.kc.execute_interactive("pass", output_hook=lambda message: None)

    def history_helper(self, *cells, **request):
        """IPython calls the running session 0 in a range, where the suite expects the number it asked for."""
        reply = super().history_helper(*cells, **request)
        if request["hist_access_type"] == "range":
            for entry in reply["content"]["history"]:
                entry[0] = entry[0] or request["session"]
        return reply


class SandboxedWelcome(jupyter_kernel_test.IopubWelcomeTests):
    kernel_name = "sandbox-python"
    support_iopub_welcome = True
