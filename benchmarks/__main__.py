"""`python -m benchmarks`, from the repository's root."""

import os

if __name__ == "__main__":
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the commands do; the baselines get it too
    from benchmarks.main import main

    main()
