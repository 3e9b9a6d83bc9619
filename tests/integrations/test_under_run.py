"""`bucketline run` on the frameworks' scripts, under each one's usual launcher."""

from pathlib import Path

import pytest

from prerequisites import needs_packages
from ranks import run_python

pytestmark = needs_packages("lightning", "transformers", "accelerate")

# --multi_gpu starts several processes without MPI, whether or not there are GPUs.
ACCELERATE = "-m accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port=0"


@pytest.mark.parametrize("framework", ["lightning", "transformers", "accelerate"])
def test_the_frameworks_module_gets_the_hook(framework, tmp_path):
    """Lightning starts the script again for the other rank."""
    launcher = ACCELERATE.split() if framework == "accelerate" else []
    run = ["-m", "bucketline", "run", Path(__file__).with_name("unedited.py"), framework]
    done = run_python(*launcher, *run, under_torchrun=framework == "transformers", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Bucketline after 4 steps") == 1, done.stderr
    assert "bucketline run:" not in done.stderr
