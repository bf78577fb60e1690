"""Run it as `python bench/gpu`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python put this folder on the path, and the package is found from the one above.
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from gpu.command import main

    main()
