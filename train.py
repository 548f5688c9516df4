"""`deepspeed train.py …` and `python train.py …` are `muap train …`."""

import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parent / "kernels"))  # so that a bare checkout runs

from muap_fast.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
