"""A stand-in for the `docker` command: standin_docker.py FOLDER ARGUMENTS. FOLDER/world.json says what it has.

A container is a real process. It gets only the variables that it was given, a private copy of the image's `vllm` with
the mounted files in place, and a model folder that holds only what the mounts let it reach. Its working folder has
those files alone in `mounted`.
"""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

FOLDER, WORDS = Path(sys.argv[1]), sys.argv[2:]
WORLD = json.loads((FOLDER / "world.json").read_text())
VALUED = {"--name", "--label", "--gpus", "--network", "-e", "--mount", "--entrypoint"}


def fail(message, status=1):
    print(message, file=sys.stderr)
    sys.exit(status)


def reached(stage):
    if WORLD.get("hang_at") == stage:
        (FOLDER / "hanging").touch()
        while (FOLDER / "hanging").exists():
            time.sleep(0.02)


def container(name):
    folder = FOLDER / "containers" / name
    return folder if folder.is_dir() else fail(f"Error response from daemon: No such container: {name}")


def running(folder):
    return not (folder / "exit").exists()


def image(name):
    if not (FOLDER / "pulled").exists():
        fail(f"Error response from daemon: No such image: {name}")


def run(words):
    options = {name: [] for name in (*VALUED, "--detach", "--rm")}
    while words[0].startswith("-"):
        flag = words.pop(0)
        options.setdefault(flag, []).append(words.pop(0) if flag in VALUED else True)
    image(words.pop(0))
    if options["--entrypoint"]:
        reached("probe")
        env = {"PYTHONPATH": WORLD["site"], "PYTHONDONTWRITEBYTECODE": "1"}
        os.execve(sys.executable, [sys.executable, "-S", *words], env)
    folder = FOLDER / "containers" / options["--name"][0]
    if folder.exists():
        fail(f'docker: Error response from daemon: Conflict. The container name "/{folder.name}" is in use', 125)
    mounts = {}
    for mount in options["--mount"]:
        fields = dict(field.partition("=")[::2] for field in next(csv.reader([mount])))
        if not Path(fields["source"]).exists():
            fail(f"docker: bind source path does not exist: {fields['source']}", 125)
        mounts[fields["target"]] = fields["source"]
    reached("run")
    folder.mkdir(parents=True)
    (folder / "labels").write_text(json.dumps(dict(label.split("=", 1) for label in options["--label"])))
    env = {name: os.environ[name] for name in ("PATH", *options["-e"]) if name in os.environ}
    env |= dict(each.split("=", 1) for each in options["-e"] if "=" in each)
    env |= WORLD["env"] | {"MODEL": str(model_folder(folder, words.pop(0), mounts)), "PYTHONPATH": site(folder, mounts)}
    script = 'trap : TERM; "$@"; echo $? > status; mv status exit'
    with (folder / "log").open("w") as log:
        command = ["sh", "-c", script, "sh", *WORLD["server"], *words]
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        child = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **streams)
    (folder / "pid").write_text(str(child.pid))


def site(folder, mounts):
    package, copy = Path(WORLD["site"], "vllm"), folder / "site/vllm"
    copy.parent.mkdir()
    subprocess.run(["cp", "-rs", package, copy], check=True)
    for target, source in mounts.items():
        if Path(target).is_relative_to(package):
            inside = copy / Path(target).relative_to(package)
            inside.unlink()
            inside.symlink_to(source)
            (alone := folder / "mounted" / inside.relative_to(copy)).parent.mkdir(parents=True, exist_ok=True)
            alone.symlink_to(source)
    return str(copy.parent)


def model_folder(folder, target, mounts):
    def seen(path):
        """The host's file behind a path in the container, following links as the container would."""
        for inside, source in mounts.items():
            if path.is_relative_to(inside):
                host = source / path.relative_to(inside)
                return seen(Path(os.path.normpath(path.parent / host.readlink()))) if host.is_symlink() else host
        return None

    for file in Path(mounts[target]).rglob("*"):
        name = file.relative_to(mounts[target])
        if not file.is_dir() and (host := seen(target / name)):
            (folder / "model" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "model" / name).symlink_to(host)
    return folder / "model"


def stop(folder, seconds):
    for sent in (signal.SIGTERM, signal.SIGKILL):
        if running(folder):
            os.killpg(int((folder / "pid").read_text()), sent)
            deadline = time.monotonic() + (seconds if sent == signal.SIGTERM else 0)
            while running(folder) and time.monotonic() < deadline:
                time.sleep(0.02)
    if running(folder):
        (folder / "exit").write_text("137")


def describe(folder):
    code = 0 if running(folder) else int((folder / "exit").read_text())
    state = {"Running": running(folder), "ExitCode": code, "OOMKilled": code == 137}
    return {"State": state, "Config": {"Labels": json.loads((folder / "labels").read_text())}}


signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback, as with the real one
with (FOLDER / "calls").open("a") as calls:
    print(json.dumps(WORDS), file=calls)
if WORLD.get("daemon_down"):
    fail("Cannot connect to the Docker daemon. Is the docker daemon running?")
match WORDS:
    case ["version", *_]:
        reached("version")
        print("29.0.0")
    case ["pull", _]:
        reached("pull")
        (FOLDER / "pulled").touch()
    case ["image", "inspect", name]:
        image(name)
        print(json.dumps([{"Architecture": WORLD["architecture"]}]))
    case ["container", "inspect", name]:
        print(json.dumps([describe(container(name))]))
    case ["ps", "--all", "--filter", wanted, "--format", form]:
        for labels in (describe(folder)["Config"]["Labels"] or {} for folder in FOLDER.glob("containers/*")):
            if wanted.removeprefix("label=") in labels:
                print(labels[form.split('"')[1]])
    case ["run", *words]:
        run(words)
    case ["logs", "--tail", count, name]:
        print(*(container(name) / "log").read_text().splitlines()[-int(count) :], sep="\n", file=sys.stderr)
    case ["stop", "-t", seconds, name]:
        stop(container(name), int(seconds))
    case ["rm", name]:
        if running(container(name)):
            fail("Error response from daemon: cannot remove a running container")
        shutil.rmtree(container(name))
    case _:
        fail(f"the stand-in does not know: docker {' '.join(WORDS)}", 125)
