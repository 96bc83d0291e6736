import json
import os
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from support import eventually, finished, jaxhpc, write, write_notebook

pytestmark = [pytest.mark.cluster, pytest.mark.browser]


def answer_to(url):
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def holders_of(secret, paths):
    for path in paths:
        try:
            if secret.encode() in path.read_bytes():
                yield path
        except OSError:
            continue


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("site", "tunnel"),
    [
        pytest.param("local", "ssh -N -L", marks=pytest.mark.slow),
        ("htcondor", "condor_ssh_to_job"),
        ("slurm", " -J "),
    ],
)
def test_lab_runs_a_notebook_and_needs_its_token(use_cluster, page, site, tunnel):
    use_cluster(site)
    os.environ["HOME"] = str(Path.cwd())
    write(".jupyter/jupyter_server_config.py", "c.ServerApp.token = c.IdentityProvider.token = ''")
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    write_notebook("a.ipynb", "import jax; print('devices', jax.device_count())", kernelspec=kernel)
    lab = json.loads(jaxhpc("lab", "--gpus", "2", "--json").stdout)
    try:
        address, token = urlsplit(lab["url"]), lab["url"].partition("token=")[2]
        api = f"http://{address.netloc}/api/contents"
        assert tunnel in lab["tunnel"] and f"{address.port}:127.0.0.1:{address.port}" in lab["tunnel"]
        assert [answer_to(api), answer_to(f"{api}?token=wrong"), answer_to(f"{api}?token={token}")] == [
            403,
            403,
            200,
        ]
        assert f" 0100007F:{address.port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()
        assert json.loads(jaxhpc("lab", "--attach", lab["run"], "--json").stdout) == lab

        page.set_default_timeout(120_000)
        page.goto(lab["url"].replace("/lab?", "/lab/tree/a.ipynb?"))
        page.get_by_text("| Idle").wait_for()
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Shift+Enter")
        page.get_by_text("devices 2").wait_for()

        assert not list(holders_of(token, Path("/proc").glob("[0-9]*/cmdline")))
        files = list(holders_of(token, Path().rglob("*")))
        assert files and not [path for path in files if path.stat().st_mode & 0o077]
    finally:
        jaxhpc("cancel", lab["run"])
    assert finished(lab["run"], 1)[0]["state"] == "cancelled"
    eventually(lambda: answer_to(api) is None)
    assert not list(holders_of(token, Path("runs").rglob("*.json")))


@pytest.mark.slow
def test_a_lab_that_died_leaves_no_token_says_why_once_and_can_be_retried(use_cluster):
    use_cluster("local")
    lab = json.loads(jaxhpc("lab", "--json").stdout)
    try:
        (server,) = (
            process
            for process in psutil.process_iter(["cmdline", "cwd"])
            if "jaxhpc.node.lab" in (process.info["cmdline"] or ()) and process.info["cwd"] == str(Path.cwd())
        )
        server.kill()
        finished(lab["run"], 1)
        assert not list(Path("runs").rglob("lab.json"))
        assert jaxhpc("lab", "--attach", lab["run"], status=1).stderr.count("SIGKILL") == 1
        assert "/lab?token=" in jaxhpc("retry", lab["run"]).stdout
    finally:
        jaxhpc("cancel", lab["run"])
    assert not list(Path("runs").rglob("lab.json"))
