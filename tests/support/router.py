"""nginx with the configuration that we ship, in front of replicas on loopback."""

import contextlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.servers import ROOT, eventually, free_port, listens

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


@contextlib.contextmanager
def router(replicas):
    """Yield the router's URL. Only addresses and paths differ from the shipped file."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        text = (ROOT / "assets/scale/nginx.conf").read_text().replace("/tmp/", f"{folder}/")
        text = re.sub(r"vllm-(\d):8000", lambda found: replicas[int(found[1])].removeprefix("http://"), text)
        config = Path(folder) / "nginx.conf"
        config.write_text(text.replace(":8080", f":{port}"))
        with subprocess.Popen([NGINX, "-e", "stderr", "-c", config, "-g", "daemon off;"]) as nginx:
            try:
                eventually(lambda: listens(port) or nginx.poll() is not None)
                yield f"http://127.0.0.1:{port}"
            finally:
                nginx.terminate()
