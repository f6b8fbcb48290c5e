"""Ranks as processes: how they start, what they listen on, and how they end."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from trueup_engine import Engine, RankFailed

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}


def ranks_of(engine):
    launcher = psutil.Process(engine._loop.crew._pool._launcher.pid)
    return launcher, sorted(launcher.children(), key=lambda each: each.pid)


def all_gone(processes, seconds=20):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(lives, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(lives, processes))


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (signal.SIGKILL, "rank 1 was ended by SIGKILL"),
        (signal.SIGSTOP, "rank 1 has stalled: .* the embedding .* within 2 s"),
    ],
)
def test_a_rank_that_dies_or_stalls_fails_the_requests_and_leaves_nothing(sent, message, tiny):
    with Engine(tiny["llama"], "cpu", layout="tp=2") as engine:
        launcher, ranks = ranks_of(engine)
        listening = [each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
        assert listening and all(ip_address(address).is_loopback for address in listening)
        request = engine.submit([1, 2, 3], max_tokens=100, ignore_eos=True)
        engine.step()
        engine.rank_timeout = 2
        ranks[1].send_signal(sent)
        for _ in range(2):
            with pytest.raises(RankFailed, match=message):
                engine.step()
        assert all_gone([launcher, *ranks], 0)
        assert len(engine.abort(request).token_ids) == 1


def test_ranks_end_with_a_killed_script_that_has_no_main_guard(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"from trueup_engine import Engine\nengine = Engine({str(tiny['llama'])!r}, 'cpu', layout='pp=2')\n"
        "print(len(engine.generate([[1]], max_tokens=2)), flush=True)\ninput()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=ENVIRONMENT | {"TMPDIR": str(tmp_path)}, **pipes) as caller:
        assert caller.stdout.readline() == b"1\n"
        children = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    assert len(children) == 3 and all_gone(children) and not list(tmp_path.glob("trueup-ranks-*"))


PEER = """
    import json, os, sys
    from trueup_engine import Engine, RankFailed

    prompts = json.loads(sys.argv[2])
    with_layout = {}
    for layout in ("tp=2", "pp=2", "tp=2,dp=2"):
        with Engine(sys.argv[1], "cpu", layout=layout, step_tokens=16) as engine:
            with_layout[layout] = [each.token_ids for each in engine.generate(prompts, max_tokens=6, ignore_eos=True)]
    try:
        Engine(sys.argv[1], "cpu", layout="tp=2").generate([prompts[int(os.environ["RANK"])]])
    except RankFailed as error:
        with_layout["other requests"] = "given different requests" in str(error)
    open(f"rank{os.environ['RANK']}.json", "w").write(json.dumps(with_layout))
"""
# Two namespaces that reach each other through a veth pair, and nothing else. Both end with this shell.
TWO_MACHINES = """
    set -e
    unshare --net sleep 600 & far=$!
    trap 'kill $far' EXIT
    until [ "$(readlink /proc/$far/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
    ip link add end0 type veth peer name end1 netns $far
    node='ip link set lo up; ip address add 10.0.0.1$0/24 dev end$0; ip link set end$0 up
        GLOO_SOCKET_IFNAME=end$0 exec "$PYTHON" -m torch.distributed.run --nnodes 2 --node-rank $0 \\
            --master-addr 10.0.0.10 --local-addr 10.0.0.1$0 "$@"'
    nsenter --target $far --net sh -c "$node" 1 "$@" & second=$!
    sh -c "$node" 0 "$@"
    wait $second
"""


def test_torchrun_across_two_network_namespaces(tiny, prompts, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net"]
    probe = [*isolated, "ip", "link", "add", "end0", "type", "veth", "peer", "name", "end1"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.run(probe).returncode:
        pytest.skip("this user cannot make network namespaces joined by a veth pair")
    asked = prompts(30, 4, 11)
    Path(tmp_path, "peer.py").write_text(textwrap.dedent(PEER))
    command = [*isolated, "sh", "-c", TWO_MACHINES, "sh", "peer.py", tiny["qwen2"], json.dumps(asked)]
    subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT | {"PYTHON": sys.executable}, check=True, timeout=300)
    with Engine(tiny["qwen2"], "cpu") as alone:
        wanted = [each.token_ids for each in alone.generate(asked, max_tokens=6, ignore_eos=True)]
    for rank in range(2):
        assert list(json.loads((tmp_path / f"rank{rank}.json").read_text()).values()) == [wanted] * 3 + [True]
