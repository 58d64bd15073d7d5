"""`make run`: start a server, stream one answer from it, and leave it running."""

import os
import signal
import subprocess
import sys
from pathlib import Path

QUESTION = "What is a llama? Answer in two sentences."


def main(model: str) -> int:
    arriero = os.path.relpath(Path(sys.executable).with_name("arriero"))
    command = [arriero, "serve", model]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
        signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends it to the server too.
        url = None
        for line in server.stderr or ():
            sys.stderr.write(line)
            if "HTTP is on " in line:
                url = line.split()[-1]
            if url and "Ready after" in line:
                print(f"\n> {QUESTION}", flush=True)
                chat = [arriero, "chat", "--url", url, "--temperature", "0", "--max-tokens", "100"]
                if subprocess.run(chat, input=QUESTION, text=True).returncode:
                    server.terminate()
                    return 1
                print(
                    f"\nStill serving. Try `{arriero} chat --url {url}`. Ctrl-C stops.", flush=True
                )
    return server.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
