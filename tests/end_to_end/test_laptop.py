"""A laptop with no scheduler, a real sshd on loopback, and a real Slurm behind it."""

import ctypes.util
import json
import os
import pty
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from support import AWKWARD, ROOT, eventually, jaxhpc, run, submit, unavailable, write, write_notebook
from uv_projects import pin, stored_environments, use_uv

import jaxhpc as package

pytestmark = pytest.mark.cluster

WORK = """\
import json, os, sys
output = os.environ["JAXHPC_OUTPUT"]
print("working in", os.getcwd())
json.dump({"arguments": sys.argv[1:], "data": open("data/small.txt").read()}, open(output + "/result.json", "w"))
os.makedirs(output + "/checkpoints/1", exist_ok=True)
open(output + "/checkpoints/1/weights", "w").write("heavy")
sys.exit(int(os.environ.get("STATUS", 0)))
"""
WAIT = "import os, time\nprint('waiting', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.1)"


class Server:
    def __init__(self, folder, process):
        self.folder, self.process, self.project = folder, process, folder / "home/my project"

    def logins(self):
        return (self.folder / "sshd.log").read_text().count("Accepted publickey")

    def cut_connections(self):
        for process in self.process.children(recursive=True):
            with suppress(psutil.Error):
                if process.name().startswith("sshd"):
                    process.kill()

    def typed_there(self, *arguments, status=0):
        command = shlex.join([sys.executable, "-m", "jaxhpc", *map(str, arguments)])
        line = f". ~/.bash_profile >/dev/null; cd {shlex.quote(str(self.project))} && {command}"
        return run("ssh", "cluster", line, status=status)

    def jobs(self):
        return run("ssh", "cluster", "cat submitted").stdout.count("--parsable")


@pytest.fixture
def server(use_cluster, tmp_path):
    if not Path("/usr/sbin/sshd").exists():
        unavailable("sshd is not installed")
    if not ctypes.util.find_library("nss_wrapper"):
        unavailable(
            "libnss_wrapper is not installed, and the private sshd needs it for a home folder of its own"
        )
    laptop = dict(os.environ)
    use_cluster("slurm")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    folder = tmp_path / "server"
    # As on many sites, only a login shell finds the scheduler, and it talks.
    settings = {name: value for name, value in os.environ.items() if laptop.get(name) != value}
    settings["PATH"] = f"{folder}/bin:{settings['PATH']}"
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items())
    write(folder / "home/.bash_profile", f"echo Welcome\n{exports}")
    spy = """#!/bin/sh\necho "$@" >>~/submitted\n[ -e ~/pause ] && touch ~/paused\n"""
    spy += f"""while [ -e ~/pause ]; do sleep 0.1; done\nexec {shutil.which("sbatch")} "$@"\n"""
    write(folder / "bin/sbatch", spy).chmod(0o755)
    os.environ.clear()
    os.environ.update(laptop, PATH=f"{folder}/bin:{laptop['PATH']}")
    made = Server(folder, psutil.Popen([ROOT / "scripts/private_sshd.sh", folder, str(port)]))
    eventually(lambda: (log := folder / "sshd.log").exists() and "listening" in log.read_text())
    Path("laptop").mkdir()
    os.chdir("laptop")
    write_profile()
    write("work.py", WORK)
    write("wait.py", WAIT)
    write("data/small.txt", "small")
    yield made
    made.cut_connections()
    made.process.terminate()
    made.process.wait()


def write_profile(host="cluster", python=sys.executable, path="jaxhpc.toml"):
    write(path, f'host = "{host}"\nremote_folder = "~/my project"\nremote_python = "{python}"')


def started(*arguments):
    command = [sys.executable, "-m", "jaxhpc", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_shell_gets_the_project_and_our_stdin(server):
    done = jaxhpc("shell", "--mem=1G", "--", "sh", "-c", "cat data/small.txt -; exit 3", input="!", status=3)
    assert done.stdout == "small!"


def test_each_command_works_with_one_login_and_answers_as_on_the_login_node(server):
    failed = jaxhpc("submit", "work.py", "--env=STATUS=3", "--wait", "--json", "--", *AWKWARD, status=1)
    name, (task,) = (found := json.loads(failed.stdout))["run"], found["tasks"]
    assert task["result"] == {"arguments": AWKWARD, "data": "small"} and "slurm site" in failed.stderr
    assert f"{name}: completed" in jaxhpc("retry", "last", "--env=STATUS=0", "--resume", "--wait").stdout
    commands = [(0, "status"), (0, "status", "last", "--json"), (0, "logs", name, "-f"), (0, "wait", "work")]
    commands += [(0, "watch"), (2, "status", "absent"), (1, "evict", "last"), (0, "cancel", "last")]
    commands += [(0, "status", "wo*", "--where", "task < 1", "--csv")]
    here = [jaxhpc(*words, status=status) for status, *words in commands]
    assert f"{name},0,completed" in here[-1].stdout
    assert json.loads(jaxhpc("doctor", "--json", status=None).stdout)["facts"]["scheduler"] == "slurm"

    assert jaxhpc("report", "last").stdout == f"Report: {Path.cwd()}/runs/{name}/report.html\n"
    assert name in Path("runs", name, "report.html").read_text()
    with pytest.raises(package.JaxhpcError, match=f"jaxhpc pull {name}"):
        package.results(name)
    assert "--checkpoints" in jaxhpc("pull", "last").stdout and not list(Path("runs").rglob("weights"))
    jaxhpc("pull", name, "--checkpoints")
    assert Path("runs", name, "tasks/0/checkpoints/1/weights").read_text() == "heavy"
    assert server.logins() == 1

    there = [server.typed_there(*words, status=status) for status, *words in commands]
    assert [(done.stdout, done.stderr) for done in here] == [(done.stdout, done.stderr) for done in there]
    server.cut_connections()
    server.process.terminate()
    assert (
        package.results(name)[0]["data"] == "small" and "completed" in jaxhpc("status", f"runs/{name}").stdout
    )


@pytest.mark.slow
def test_hydra_is_swept_as_a_command_and_by_its_launcher(server):
    application = """if True:
        import hydra
        @hydra.main(config_path="conf", config_name="config", version_base=None)
        def main(config):
            print("lr is", config.lr)
        main()
    """
    write("app.py", application)
    write("conf/config.yaml", "lr: 1")
    batches = ["hydra.sweeper.max_batch_size=1", "hydra.launcher.mem=1G", "+hydra.launcher.env.KEY=7"]
    write("app.py", application.replace("config.lr)", "config.lr, __import__('os').environ.get('KEY', ''))"))
    run(sys.executable, "app.py", "-m", "lr=4,5", "hydra/launcher=jaxhpc", *batches)
    assert "lr is 4 7" in (log := jaxhpc("logs", "last").stdout) and "lr is 5 7" in log
    first = submit("work.py")
    options = ["--sweep=lr=2,3", "--pack=2", f"--after={first}", "--wait"]
    jaxhpc("submit", *options, "--", "python", "app.py", "lr={lr}")
    assert "lr is 2" in (log := jaxhpc("logs", "last").stdout) and "lr is 3" in log


FUNCTIONS = """\
import os, pathlib, time
import jaxhpc, helper

def work(x):
    print("working on", x)
    time.sleep(300 * (x < 0))
    return helper.scale / x, pathlib.Path(__file__).with_name("data").joinpath("small.txt").read_text(), os.environ["KEY"]

helper.scale = 6
executor = jaxhpc.executor(mem="1G", env=["KEY"], inputs=["data"])
executor.update_parameters(timeout_min=5, slurm_mail_type="NONE")
good, bad, slow = executor.map_array(work, [2, 0, -1])
slow.cancel()
print(good.result(), good.stdout().strip().endswith("working on 2"), "ZeroDivisionError" in str(bad.exception()))
print(good.state, bad.state, slow.state)
"""


def test_an_executor_works_and_a_variable_is_the_laptops(server):
    write("helper.py", "scale = 1")
    printed = run(sys.executable, write("main.py", FUNCTIONS), env={"KEY": "7"}).stdout
    assert printed == "(3.0, 'small', '7') True True\nCOMPLETED FAILED CANCELLED\n"
    assert jaxhpc("submit", "work.py", "--env=STATUS", "--wait", env={"STATUS": "3"}, status=1)
    jaxhpc("pull", "last", "--checkpoints")
    write("work.py", "")
    jaxhpc("retry", "last", "--afresh", "--fresh-code", "--wait")
    tasks = Path(json.loads(jaxhpc("pull", "last", "--json").stdout)["folder"], "tasks")
    assert [str(file.relative_to(tasks)) for file in tasks.rglob("weights")] == [
        "0.before-2/checkpoints/1/weights"
    ]


def test_only_what_is_wanted_is_sent_and_nothing_written_there_is_lost(server):
    run("git", "init", "--quiet")
    write(".gitignore", ".env\nignored/\n")
    for name in [".env", "ignored/a.txt", "venv/pyvenv.cfg", "old.py", "table.csv", "a/it's $HOME *.txt"]:
        write(name, "home")
    Path("large.bin").write_bytes(bytes(11 * 2**20))
    write_profile(host="through-jump", path="../outside.toml")
    Path("jaxhpc.toml").unlink()
    os.chdir("a")
    command = ["submit", write("empty.py", "").absolute(), "--site=../../outside.toml"]
    assert "not sent: large.bin" in jaxhpc(*command).stderr
    sent = {path.name for path in server.project.iterdir()}
    assert sent == {".gitignore", ".jaxhpc", "a", "data", "old.py", "table.csv", "wait.py", "work.py"}
    assert (server.project / "a/it's $HOME *.txt").exists()
    assert "sending" not in jaxhpc(*command).stderr

    write(server.project / "table.csv", "job")
    write(server.project / "made.py", "job")
    write("../table.csv", "edit")
    write("../data/small.txt", "SMALL")
    Path("../old.py").unlink()
    said = jaxhpc(*command, "--input=../large.bin", "--input=../ignored").stderr
    assert "sending 3 files" in said and "as they are there: table.csv" in said
    there = [(server.project / name).read_text() for name in ("table.csv", "made.py", "data/small.txt")]
    assert there == ["job", "job", "SMALL"] and not (server.project / "old.py").exists()

    write(server.project / "work.py", "there")
    write("../work.py", "here")
    assert "differs from yours: work.py" in jaxhpc(*command, status=2).stderr
    assert (server.project / "work.py").read_text() == "there" and server.jobs() == 3


@pytest.mark.sampled
@pytest.mark.parametrize("comes_back", [True, False])
def test_a_connection_that_is_cut_during_submit_loses_no_job_and_submits_none_twice(server, comes_back):
    pause, keys = write(server.folder / "home/pause", ""), server.folder / "authorized_keys"
    command = started("submit", "work.py", "--json")
    eventually(pause.with_name("paused").exists)
    if not comes_back:
        keys.rename("keys")
    server.cut_connections()
    pause.unlink()
    stdout, stderr = command.communicate()
    assert "was lost" in stderr and command.returncode == (not comes_back)
    if not comes_back:
        Path("keys").rename(keys)
        stdout = (again := jaxhpc("submit", "work.py", "--json")).stdout
        assert "is not run again" in again.stderr
    assert json.loads(jaxhpc("wait", "last", "--json").stdout)["run"] == json.loads(stdout)["run"]
    assert server.jobs() == 1
    assert submit("work.py") != json.loads(stdout)["run"]


@pytest.mark.slow
def test_wait_outlasts_a_cut_and_watch_is_live_in_a_terminal(server):
    def waiting():
        found = psutil.process_iter(["cmdline", "cwd"])
        return {
            p for p in found if p.info["cwd"] == str(server.project) and '["wait"' in str(p.info["cmdline"])
        }

    submit("wait.py")
    command = started("wait", "last", "--json")
    first = eventually(waiting)
    server.cut_connections()
    eventually(lambda: waiting() and not first & waiting())  # none is left on the login node

    screen, terminal = pty.openpty()
    streams, seen = dict.fromkeys(["stdin", "stdout", "stderr"], terminal), b""
    watch = subprocess.Popen(
        [sys.executable, "-m", "jaxhpc", "watch"], env=os.environ | {"TERM": "xterm"}, **streams
    )
    os.close(terminal)
    while b"running" not in seen:
        seen += os.read(screen, 4096)
    write(server.project / "go", "")
    stdout, stderr = command.communicate()
    assert json.loads(stdout)["state"] == "completed" and "was lost" in stderr and command.returncode == 0
    assert watch.wait() == 0 and b"\x1b[" in seen


@pytest.mark.slow
@pytest.mark.browser
def test_jupyterlab_opens_through_the_tunnel(server, page):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    write_notebook("a.ipynb", "import os; print('job', os.environ['SLURM_JOB_NAME'])", kernelspec=kernel)
    lab = json.loads(jaxhpc("lab", "--name=mine", "--json").stdout)
    try:
        details = next(server.project.rglob("lab.json"))
        found = json.loads(details.read_text())
        assert urlsplit(lab["url"]).port != found["port"]
        page.set_default_timeout(120_000)
        page.goto(lab["url"].replace("/lab?", "/lab/tree/a.ipynb?"))
        page.get_by_text("| Idle").wait_for()
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Shift+Enter")
        page.get_by_text("job mine").wait_for()
        assert server.logins() == 1
        # On another node, the login node makes a second hop. Here that node is the same server, by another name.
        details.write_text(json.dumps(found | {"host": "gpu-node"}))
        url = json.loads(jaxhpc("lab", "--attach=last", "--json").stdout)["url"]
        assert page.request.get(url.replace("/lab?", "/api/contents?")).ok and server.logins() == 2
        jaxhpc("pull", "last")
        assert not list(Path("runs").rglob("lab.json"))
    finally:
        jaxhpc("cancel", lab["run"])
        for process in server.process.children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def test_a_login_node_that_cannot_work_gets_its_fix(server):
    write_profile(python="~/absent/bin/python")
    assert "There is no ~/absent/bin/python on cluster" in jaxhpc("status", status=1).stderr
    run(sys.executable, "-m", "venv", "--without-pip", server.folder / "home/bare")
    write_profile(python="~/bare/bin/python")
    said = jaxhpc("submit", "work.py", status=1).stderr
    assert "has no jaxhpc" in said and "ssh cluster '~/bare/bin/python -m pip install" in said
    hook = write(server.folder / "hook/sitecustomize.py", "import jaxhpc; jaxhpc.__version__ = '9.9'")
    other = write(server.folder / "other", f'#!/bin/sh\nPYTHONPATH={hook.parent} exec {sys.executable} "$@"')
    other.chmod(0o755)
    write_profile(python=other)
    assert f"has jaxhpc 9.9, and this machine has {package.__version__}" in jaxhpc("doctor", status=1).stderr

    write_profile()
    jaxhpc("doctor", status=None)  # it opens a connection
    server.cut_connections()
    write(server.folder / "known_hosts", f"private {(server.folder / 'user_key.pub').read_text()}")
    assert "Host key verification failed" in jaxhpc("submit", "work.py", status=1).stderr
    assert not (server.project / "work.py").exists()


@pytest.mark.slow
def test_a_uv_project_is_built_and_cleaned_on_the_login_node(server, tmp_path):
    pin(1, index := use_uv(tmp_path))
    with (server.folder / "home/.bash_profile").open("a") as profile:
        profile.writelines(f"export {k}={shlex.quote(v)}\n" for k, v in os.environ.items() if k[:3] == "UV_")
    write("main.py", "import pinned; open('result.json', 'w').write(str(pinned.version))")
    done = json.loads(jaxhpc("submit", "--wait", "--json", "--", "uv", "run", "main.py").stdout)
    assert done["tasks"][0]["result"] == 1 and not (server.project / ".venv").exists()
    pin(2, index)
    assert "--yes" in jaxhpc("clean").stdout and stored_environments(server.project / "runs")
    assert json.loads(jaxhpc("clean", "last", "--yes", "--json").stdout)["freed_bytes"]
    assert not stored_environments(server.project / "runs")
    assert json.loads(jaxhpc("rerun", "last", "--wait", "--json").stdout)["tasks"][0]["result"] == 1
