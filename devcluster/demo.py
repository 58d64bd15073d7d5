"""Installs the chart in the cluster in KUBECONFIG, applies an example and asks it a question."""

import argparse
import json
import os
import sys
import time

from devcluster.common import ROOT, VALUES_VARIABLE, SetupError, run, say

RELEASE = "arriero"
OPERATOR_NAMESPACE = "arriero-system"
NAMESPACE = "arriero-demo"
SERVICE = "smollm2"
QUESTION = "What is the capital of France?"
READY_TIMEOUT_SECONDS = 900

# Runs in the operator's pod, which has Python: a port-forward would bypass the Service.
CLIENT = """
import sys, urllib.request
headers = {"Content-Type": "application/json"}
request = urllib.request.Request(sys.argv[1], sys.stdin.buffer.read(), headers)
sys.stdout.buffer.write(urllib.request.urlopen(request, timeout=120).read())
"""


def kubectl(*arguments: str) -> str:
    return run("kubectl", f"--namespace={NAMESPACE}", *arguments)


def install(helm_flags: list[str]) -> None:
    say(f"Installing the chart in {run('kubectl', 'config', 'current-context')}")
    # Not `upgrade --install`, which would overwrite the values of a real installation.
    where = [f"--namespace={OPERATOR_NAMESPACE}", "--create-namespace"]
    run("helm", "install", RELEASE, ROOT / "charts/arriero", *where, "--wait", *helm_flags)
    say(f"Applying examples/{SERVICE}.yaml")
    kubectl("create", "namespace", NAMESPACE)
    kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
    kubectl("apply", f"--filename={ROOT}/examples/{SERVICE}.yaml")


def wait_until_ready() -> None:
    deadline, shown = time.monotonic() + READY_TIMEOUT_SECONDS, ""
    while time.monotonic() < deadline:
        status = json.loads(kubectl("get", "aisvc", SERVICE, "--output=json"))["status"]
        for condition in status.get("conditions", []):
            if condition["status"] != "True" or condition["type"] in ("ModelResolved", "Placed"):
                continue
            if (line := f"    {condition['reason']}: {condition['message']}") != shown:
                print(shown := line, file=sys.stderr)
            if condition["type"] == "Ready":
                return
            if condition["type"] == "Stalled":
                raise SetupError("The model cannot start, for the reason above.")
        time.sleep(2)
    raise SetupError(f"The model was not ready after {READY_TIMEOUT_SECONDS} seconds.")


def ask(question: str) -> str:
    address = kubectl("get", "service", SERVICE, "--output=jsonpath={.spec.clusterIP}")
    host = f"[{address}]" if ":" in address else address
    url = f"http://{host}:8080/v1/chat/completions"
    say(f"Asking through the Service, at {url}")
    messages = [{"role": "user", "content": question}]
    body = json.dumps({"model": SERVICE, "messages": messages, "max_tokens": 64, "temperature": 0})
    pod = [f"--namespace={OPERATOR_NAMESPACE}", f"deployment/{RELEASE}-operator"]
    command = ["kubectl", "exec", "--stdin", *pod, "--", "python", "-c", CLIENT, url]
    # A node's proxy learns of a ready pod a moment after the operator does.
    for _ in range(5):
        try:
            reply = run(*command, stdin=body)
            break
        except SetupError:
            time.sleep(2)
    else:
        reply = run(*command, stdin=body)
    return str(json.loads(reply)["choices"][0]["message"]["content"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to Helm.")
    helm_flags = parser.parse_known_args()[1]
    if values := os.environ.get(VALUES_VARIABLE):
        helm_flags.append(f"--values={values}")
    install(helm_flags)
    wait_until_ready()
    print(kubectl("get", "aisvc,pods"), flush=True)
    print(f"\n> {QUESTION}\n{ask(QUESTION)}\n")


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
