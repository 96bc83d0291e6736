#!/bin/bash
# Part of the run invert-20261225-063046. To run it again by hand: bash FILE

cd /home/user/project || exit
exec /home/user/env/bin/python -P -m jaxhpc.schedulers.local.runner '{"array": 2, "max_running": null, "nodes": 1, "cpus": 1, "gpus": 0, "output": ["/home/user/project/runs/invert-20261225-063046/logs/1-", ["job"], "_", ["index"], ".log"], "errors": ["/home/user/project/runs/invert-20261225-063046/logs/1-", ["job"], "_", ["index"], ".log"], "events": ["/home/user/project/runs/invert-20261225-063046/logs/1-", ["job"], ".events"]}' \
    'exec /home/user/env/bin/python -P -m jaxhpc.node.task /home/user/project/runs/invert-20261225-063046 1'
