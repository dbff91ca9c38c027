"""`--slurm` on a real Slurm, which the test starts on this machine."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from repro.runs.record import read_log

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=main Nodes={host} Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes={host} State=UP PriorityTier=2
"""
TABLE = "reproduce detection --profile smoke --rows 2c --impl repro --set train.steps=80 --json"


def ask(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout.strip()


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, ask("squeue")
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def slurm(monkeypatch, tmp_path_factory):
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))) or os.geteuid():
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    folder = tmp_path_factory.mktemp("slurm")
    host, ports = socket.gethostname().split(".")[0], [free_port(), free_port()]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder))
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    munged = f"munged -F -f --socket {folder}/munge.sock --key-file {folder}/key"
    munged += f" --pid-file {folder}/munged.pid --seed-file {folder}/seed"
    with ExitStack() as daemons:
        log = daemons.enter_context((folder / "daemons.log").open("w"))
        for line in (munged, "slurmctld -D", "slurmd -D"):
            daemon = daemons.enter_context(subprocess.Popen(line.split(), stdout=log, stderr=log))
            daemons.callback(daemon.terminate)
            wait_until((folder / "munge.sock").exists)
        wait_until(lambda: ask("sinfo", "-h", "-o%t") == "idle", seconds=30)
        yield
        ask("scancel", "--me")
        wait_until(lambda: not ask("squeue", "-h"))


@pytest.mark.slow
def test_a_staged_table_survives_preemption_and_a_time_limit(slurm, command, monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    out = tmp_path / "it's $(touch hacked) #1"
    assert "Did you mean 'main'" in command(TABLE, "--slurm --partition mian").err
    submit = (TABLE, "--slurm --job-cores 1 --out", out)
    rpn, proposals, detector, _ = command(*submit).json
    assert [job["is_new"] for job in command(*submit).json] == [False, False, False, True]
    states = {run["job"]: run["state"] for run in command("status --json", out).json}
    assert states[proposals["id"]] == states[detector["id"]] == "queued"

    preempt = ("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    warn_of_the_limit = ("scancel", "--batch", "--signal=USR2", detector["id"])
    for job, disturbance in ((rpn, preempt), (detector, warn_of_the_limit)):
        folder = out / job["run"]
        wait_until(lambda folder=folder: read_log(folder))
        subprocess.run(disturbance, check=True)
        wait_until(lambda job=job: ask("squeue", "-h", "-o%T", "-j", job["id"]) == "PENDING")
        before = read_log(folder)
        assert (folder / "checkpoint.safetensors").exists()
        assert 0 < len(before) < 80
        ask("scontrol", "update", f"JobId={job['id']}", "StartTime=now")
        wait_until((folder / "record.json").exists)
        assert read_log(folder)[: len(before)] == before  # with their times: none was done again
    wait_until(lambda: not ask("squeue", "-h"))

    assert (out / "table2.csv").is_file()
    assert not (out / "cached-features").exists()
    assert not (tmp_path / "hacked").exists()
    [disturbed] = command(*submit).json
    alone = [sys.executable, "-m", "repro", *TABLE.split()]
    [undisturbed] = json.loads(subprocess.run(alone, stdout=subprocess.PIPE, check=True).stdout)
    folders = [out / run.pop("run") for run in (disturbed, undisturbed)]
    assert disturbed == undisturbed
    losses = [[entry["losses"] for entry in read_log(folder)] for folder in folders]
    assert losses[0] == losses[1]
