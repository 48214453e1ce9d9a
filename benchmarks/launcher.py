"""Run the command in the arguments, and print its time, peak memory and output as JSON.

A child's peak starts from its parent's, so this small process stands between it and the benchmark.
"""

import json
import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    done = subprocess.run(sys.argv[1:], capture_output=True, text=True, errors="replace")
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    output = {"status": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
    print(json.dumps({"seconds": seconds, "peak_bytes": peak, **output}))
