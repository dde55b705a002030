"""deploy/slurm/train.sh, under a private Slurm whose two nodes are network namespaces."""

import os
import re
import socket
import stat

import pytest

from tests.deploy import train
from tests.deploy.slow.machines import DEPLOY, SEARCH_PATH, new_token
from tests.processes import BIN, Host, wait_until

pytestmark = pytest.mark.slow

STEPS = 300
CONFIG = """
ClusterName=test
SlurmctldHost={hostname}(10.0.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its credential has expired.
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=30
NodeName=node0 NodeAddr={0} CPUs=4
NodeName=node1 NodeAddr={1} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, site, folder):
        self.login = site.machine()
        network = self.login.add_network("lan", "10.0.0")
        self.nodes = [network.machine(), network.machine()]
        self._config = folder / "slurm.conf"
        addresses = [node.address for node in self.nodes]
        hostname = socket.gethostname().split(".")[0]
        self._config.write_text(CONFIG.format(*addresses, folder=folder, hostname=hostname))

        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        # It wants a socket that every user can reach, and this folder is private.
        self.login.start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_until((folder / "munge").exists, "munged")
        controller = self.login.start("slurmctld", "-D", SLURM_CONF=self._config)
        controller.expect("Running as primary controller")
        for number, node in enumerate(self.nodes):
            node.start("slurmd", "-D", "-N", f"node{number}", SLURM_CONF=self._config)
        wait_until(lambda: self.run("sinfo", "-hNo", "%t").split() == ["idle"] * 2, "the nodes")

    def run(self, *command, **variables):
        return self.login.run(*command, SLURM_CONF=self._config, **variables)


class Job:
    def __init__(self, slurm, folder, options, command, variables):
        self._slurm, self._log = slurm, folder / "job.log"
        self._log.write_text("")
        options = ("--parsable", f"--chdir={folder}", f"--output={self._log}", *options)
        script = DEPLOY / "slurm" / "train.sh"
        self.id = slurm.run("sbatch", *options, script, *command, **variables).strip()

    @property
    def output(self):
        return self._log.read_text()

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self._slurm.run("scontrol", "show", "job", self.id))[1]

    def update(self, setting):
        self._slurm.run("scontrol", "update", f"JobId={self.id}", setting)

    def over(self):
        return self.field("JobState") in (
            "COMPLETED",
            "FAILED",
            "CANCELLED",
            "TIMEOUT",
            "NODE_FAIL",
        )

    def expect(self, pattern):
        wait_until(lambda: re.search(pattern, self.output) or self.over(), repr(pattern))
        match = re.search(pattern, self.output)
        assert match, self.output
        return match

    def ends(self, state, code=None, *, requeues):
        wait_until(self.over, "the job to end")
        assert (self.field("JobState"), int(self.field("Restarts"))) == (state, requeues), (
            self.output
        )
        assert code is None or self.field("ExitCode") == f"{code}:0", self.output

    def starts(self):
        return [int(step) for step in re.findall(r"rank 0 of 2 starts at step (\d+)", self.output)]

    def last_slow_step(self):
        return int(re.findall(r"rank 0 has done step (\d+)", self.output)[-1])


@pytest.fixture(scope="module")
def slurm(shared_site, tmp_path_factory):
    return Slurm(shared_site, tmp_path_factory.mktemp("slurm"))


@pytest.fixture
def submit(slurm, tmp_path):
    def submit(options, *command, **variables):
        return Job(slurm, tmp_path, options.split(), command, variables)

    yield submit
    slurm.run("scancel", "--user=root")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The digests of the two ranks in a run without Slurm."""
    with Host(tmp_path_factory.mktemp("undisturbed")) as host:
        command = (BIN / "shardstep", "run", "--workers=2", "--", *train.COMMAND, "--steps", STEPS)
        digests = train.digests(host.start(*command).succeeds())
    assert len(digests) == 2
    return digests


def test_the_warning_saves_and_requeues_and_the_job_resumes(submit, slurm, undisturbed, tmp_path):
    command = (*train.COMMAND, "--steps", STEPS, "--slow-until", tmp_path / "go")
    options = "--job-name=mine --nodes=1 --ntasks=2 --time=60"
    job = submit(options, *command, SHARDSTEP_SERVERS_PER_NODE=2, SHARDSTEP_MAX_REQUEUES=0)
    job.expect("rank 0 has done step 3")

    state = tmp_path / "shardstep-data" / "mine" / f"slurm-{job.id}"
    token = (state / "token").read_text().strip()
    assert stat.S_IMODE(state.stat().st_mode) == 0o700
    jobs = ("shardstep", "jobs", "list", "--servers", (state / "servers").read_text().strip())
    assert "mine" in slurm.run(*jobs, "--token-file", state / "token")
    slurm.run(*jobs, code=77)

    job.update("TimeLimit=2")  # Slurm itself now sends the warning.
    job.expect("the time limit is near: saving")
    job.update("TimeLimit=60")
    job.expect("requeueing: the time limit is near")
    reached = job.last_slow_step()
    (tmp_path / "go").touch()

    job.ends("COMPLETED", 0, requeues=1)
    first, second = job.starts()
    # A step's registered state comes with the next, so the last one may not be saved.
    assert first == 0 and reached - 1 <= second <= reached + 1 < STEPS
    assert train.digests(job.output) == undisturbed
    assert token not in job.output and not state.exists()


def test_a_job_on_two_nodes_is_requeued_when_it_loses_a_worker(
    submit, slurm, undisturbed, tmp_path
):
    command = (*train.COMMAND, "--steps", STEPS, "--die-once", tmp_path / "died")
    job = submit("--nodes=2 --ntasks-per-node=1 --cpus-per-task=2", *command)
    job.ends("COMPLETED", 0, requeues=1)
    job.expect(r"has the servers {}:\d+,{}:\d+ ".format(*(node.address for node in slurm.nodes)))
    job.expect("exit code 75")
    assert job.starts() == [0, 9]
    assert train.digests(job.output) == undisturbed


def test_a_cancelled_job_is_saved_and_stays_cancelled(submit, slurm, tmp_path):
    command = (*train.COMMAND, "--steps", STEPS, "--slow-until", tmp_path / "never")
    job = submit("--job-name=mine --nodes=1 --ntasks=2", *command)
    job.expect("rank 0 has done step 3")
    slurm.run("scancel", job.id)
    job.ends("CANCELLED", requeues=0)
    data = tmp_path / "shardstep-data" / "mine"
    listing = slurm.run("shardstep", "jobs", "list", "--data-dir", data)
    assert int(re.search(r"stored\s+(\d+)", listing)[1]) >= job.last_slow_step() - 1


SLOW_SERVER = """#!/bin/bash
trap 'sleep 5; touch saved; exit' INT TERM
echo "listening on 0.0.0.0:1"
while true; do sleep 0.1; done
"""


@pytest.mark.parametrize("how", [(), ("--batch", "--signal=USR1")], ids=["cancelled", "warned"])
def test_a_server_that_is_slow_to_save_has_the_time(submit, slurm, tmp_path, how):
    (tmp_path / "shardstep-server").write_text(SLOW_SERVER)
    (tmp_path / "shardstep-server").chmod(0o700)
    worker = ("bash", "-c", "test -e saved || { echo training; sleep 1000; }")
    job = submit("--nodes=1", *worker, PATH=f"{tmp_path}:{SEARCH_PATH}")
    job.expect("training")
    slurm.run("scancel", *how, job.id)
    job.ends("COMPLETED" if how else "CANCELLED", requeues=1 if how else 0)
    assert (tmp_path / "saved").exists(), job.output


def test_workers_alone_use_standing_servers_and_resume_after_the_warning(submit, slurm, tmp_path):
    new_token(tmp_path / "token")
    secret = {"SHARDSTEP_TOKEN_FILE": tmp_path / "token"}
    flags = ("--listen=10.0.0.1:0", "--data-dir", tmp_path / "server")
    address = slurm.login.start("shardstep-server", *flags, **secret).expect(
        r"listening on (\S+)\n"
    )
    command = (*train.COMMAND, "--steps", STEPS, "--slow-until", tmp_path / "go")
    job = submit("--nodes=2", *command, SHARDSTEP_SERVERS=address[1], **secret)
    job.expect("rank 0 has done step 3")
    slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    job.expect("requeueing: the time limit is near")
    reached = job.last_slow_step()
    (tmp_path / "go").touch()
    job.ends("COMPLETED", 0, requeues=1)
    assert job.starts()[1] >= reached - 1
    assert not list(tmp_path.glob("shardstep-data/*/server-*"))


@pytest.mark.parametrize(("gpus", "expected"), [("", "012"), ("4,5,6", "012"), ("5", "000")])
def test_local_rank_is_the_number_of_a_gpu_that_the_task_sees(submit, gpus, expected):
    worker = ("bash", "-c", 'echo "gpu $LOCAL_RANK"')
    job = submit("--nodes=1 --ntasks=3", *worker, LOCAL_RANK=7, CUDA_VISIBLE_DEVICES=gpus)
    job.ends("COMPLETED", 0, requeues=0)
    assert sorted(re.findall(r"gpu (\d+)", job.output)) == list(expected)


def exits(*codes):
    return ("bash", "-c", 'shift "$SLURM_PROCID"; exit "$1"', "worker", *codes)


@pytest.mark.parametrize("code", [1, 78])
def test_a_workers_own_error_ends_the_job_though_the_others_exit_with_75(submit, code):
    submit("--nodes=1 --ntasks=3", *exits(75, code, 75)).ends("FAILED", code, requeues=0)


def test_an_elastic_job_succeeds_if_any_worker_does(submit):
    job = submit("--nodes=1 --ntasks=2", *exits(137, 0), SHARDSTEP_SLOTS=4)
    job.ends("COMPLETED", 0, requeues=0)


def test_requeues_are_limited(submit):
    job = submit("--nodes=1 --ntasks=1", *exits(75), SHARDSTEP_MAX_REQUEUES=1)
    job.ends("FAILED", 75, requeues=1)
    job.expect("giving up: 2 runs in a row have failed")


def test_servers_that_cannot_start_end_the_job(submit, tmp_path):
    job = submit("--nodes=2", "true", SHARDSTEP_SERVER_CONFIG=tmp_path / "missing.toml")
    job.ends("FAILED", 64, requeues=0)
    job.expect("missing.toml")
