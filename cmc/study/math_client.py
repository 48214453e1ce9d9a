"""Compare LaTeX expressions by value, in a subprocess that runs `math_worker`.

SymPy has no bound on time or memory (9^{9^{9^9}}), and math-verify's own timeout needs the main thread's SIGALRM.
The subprocess has a timeout and a memory limit, and any thread can call it.
"""

import atexit
import json
import subprocess
import sys
import threading
from enum import StrEnum
from functools import lru_cache
from pathlib import Path

from cmc.errors import InputError

TIMEOUT_SECONDS = 10.0
_TIMEOUT_EXIT_CODE = 1


class Comparison(StrEnum):
    EQUAL = "equal"
    ROUNDED = "rounded"  # one expression is the other's decimal approximation
    DIFFERENT = "different"  # also the result of a syntax error or a timeout


class MathClient:
    """A thread-safe client that starts the worker on first use, and again after a timeout."""

    def __init__(self, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def compare_expressions(self, expected: str, actual: str) -> Comparison:
        with self._lock:
            process = self._process = self._process or self._start_worker()
            assert process.stdin and process.stdout
            try:
                print(json.dumps([expected, actual]), file=process.stdin, flush=True)
                if response := process.stdout.readline():
                    return Comparison(response.strip())
                exit_code = process.wait()
            except BaseException:  # after an interrupt, the pending response would answer the next request
                self.stop_worker()
                raise
            self.stop_worker()
        if exit_code != _TIMEOUT_EXIT_CODE:
            raise RuntimeError(f"The math-verify subprocess exited with code {exit_code} while comparing {actual!r}.")
        return Comparison.DIFFERENT

    def stop_worker(self) -> None:
        process = self._process
        self._process = None
        if process:
            process.kill()
            process.communicate()

    def _start_worker(self) -> subprocess.Popen[str]:
        script_path = Path(__file__).with_name("math_worker.py")
        # -P keeps this package's modules off `sys.path`. A new session keeps Ctrl-C from reaching the worker.
        command = [sys.executable, "-P", str(script_path), str(self._timeout_seconds)]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        assert process.stdout
        if not process.stdout.readline():
            process.communicate()
            raise InputError(
                "Cannot grade mathematical notation: math-verify did not load. Run `pip install math-verify`."
            )
        return process


_client = MathClient()
atexit.register(_client.stop_worker)


@lru_cache(maxsize=4096)
def compare_expressions(expected: str, actual: str) -> Comparison:
    if expected.split() == actual.split():
        return Comparison.EQUAL
    return _client.compare_expressions(expected, actual)
