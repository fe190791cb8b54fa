"""A merge shared between processes writes the same repository."""

import os
import socket
import subprocess
import sys

import pytest
import tiny
import torch
import yaml
from oracles import slow
from paths import ROOT
from routers import beside_router

from mediator_hf import OptionError, dry_run, merge

# Forking after the imports spares each process its own, which take longer than the merge.
FORKING_TORCHRUN = """
import gc; gc.disable()
import mediator_hf.merging.merge, torch.distributed.run
gc.freeze()
torch.distributed.run.main()
"""


def torchrun():
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    program = ["--start-method=fork", "--run-path", ROOT / "mediator_hf" / "__main__.py"]
    return ["-c", FORKING_TORCHRUN, "--nproc-per-node=2", *rendezvous, *program]


def accelerate():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free.getsockname()[1]}"]
    # Without --multi_gpu, accelerate starts one process, whatever number it is given.
    flags = ["--multi_gpu", "--num_processes=2", *address]
    return ["-m", "accelerate.commands.launch", *flags, "-m", "mediator_hf"]


@pytest.mark.parametrize(("recipe", "launcher"), [("auto", torchrun), slow("paper", accelerate)])
def test_two_processes_write_what_one_does(
    tiny_encoder, tmp_path, real_pictures, all_everyday_prompts, recipe, launcher
):
    file = tmp_path / "recipe.yaml"
    pool = tiny.make_pool(tmp_path, names=("math", "code"), layers=2)
    options = vars(pool) | {"recipe": recipe, "calibration_tokens": 64, "max_prompts": 12}
    if recipe == "auto":
        options |= {"router": tiny_encoder, "budget": beside_router(0.3, layers=2)}
    file.write_text(yaml.safe_dump(options))
    command = ["merge", file, "--out", tmp_path / "shared"]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    launch = [sys.executable, *launcher(), *command]
    done = subprocess.run(launch, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("Recipe:") == 1

    with all_everyday_prompts():
        merge(file, out=tmp_path / "alone")
    names = sorted(path.name for path in (tmp_path / "alone").iterdir())
    assert sorted(path.name for path in (tmp_path / "shared").iterdir()) == names
    for name in names:
        assert (tmp_path / "alone" / name).read_bytes() == (tmp_path / "shared" / name).read_bytes()


def test_a_device_that_is_not_there_is_refused_before_any_work(tiny_pool, tmp_path):
    with pytest.raises(OptionError, match="cuda:99 cannot be used"):
        merge(**vars(tiny_pool("llama")), device="cuda:99", out=tmp_path / "out")
    with pytest.raises(OptionError, match="cuda:99 cannot be used"):
        dry_run(**vars(tiny_pool("llama")), device="cuda:99")
