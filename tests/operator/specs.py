"""Specs that the operator and the API server must judge alike. tests/e2e tries the server."""


def model(source="hf://org/repo", **fields):
    return {"model": {"source": source, **fields}}


def on(**option):
    return {**model(), "hardware": [option]}


def templated(name="templates", key="chat.jinja"):
    return model(chatTemplate={"configMapKeyRef": {"name": name, "key": key}})


def adapter(name="sql", source=None, **fields):
    return {"name": name, "source": source or f"hf://org/{name}", **fields}


GOOD = {
    "task": model(task="rerank") | {"limits": {"maxInputTokens": 128}},
    "adapters": model(
        adapters=[adapter(revision="v2"), adapter("team/a:1.0", "pvc://tuned/a.gguf")],
        task="generate",
    )
    | {"limits": {"maxTotalLoraRank": 64}, "tgiRouter": {"image": "tgi"}},
    "most adapters": model(
        adapters=[adapter(f"a{n}", f"https://example.com/a.gguf?{'x' * 2000}") for n in range(64)]
    ),
    "Secrets for adapters to come": model(
        "https://example.com/a.gguf", adapters=[], tokenSecretRef={"name": "hf"}
    )
    | {"credentialsSecretRef": {"name": "store"}},
    "room for adapters": model()
    | {"limits": {"maxTotalLoraRank": 8}, "credentialsSecretRef": {"name": "store"}},
    "token for an adapter's base": model("pvc://tuned/sql", tokenSecretRef={"name": "hf"}),
    "hub": model(),
    "hub without owner": model("hf://gpt2"),
    "hub quantization": model("hf://org/repo-GGUF:Q4_K_M"),
    "hub file": model("hf://org/repo/sub folder/weights.Q4.GGUF", revision="refs/pr/1"),
    "claim": model("pvc://models"),
    "claim with dots": model("pvc://my.models/llama..3/.hidden", quantization="q4_k_m"),
    "url": model("https://example.com:8443/a/b.gguf?download=true"),
    "hub download link": model("https://huggingface.co/org/repo/resolve/main/a.gguf"),
    "bucket": model("s3://My_Bucket"),
    "object": model("gs://bucket/a folder/b.gguf") | {"credentialsSecretRef": {"name": "store"}},
    "container": model("az://models@account/llama/") | {"serviceAccountName": "reader"},
    "artifact": model("oci://registry.example.com:5000/team/llama:v1.0"),
    "stored draft": model(draft={"source": f"oci://[::1]/small@sha256:{'a' * 64}"})
    | {"credentialsSecretRef": {"name": "login"}},
    "scheduling": {
        **model(),
        "priorityClassName": "high",
        "tolerations": [{"operator": "Exists"}, {"key": "a", "value": "b", "effect": "NoExecute"}],
        "limits": {"maxTotalTokens": 8, "kvCacheTokens": 8},
    },
    "draft": model(
        "pvc://models", draft={"source": "hf://org/small"}, tokenSecretRef={"name": "hf"}
    ),
    "chat template": templated("my.templates", ".Chat_2.jinja"),
    "aliases": {**model(), "args": ["-c", "4096", "--max-num-seqs=4", "--model-draft=org/small"]},
    "free text": model(servedName="Org/Llama 3.1 $(HOME) 🦙"),
    "everything": {
        **model(tokenSecretRef={"name": "hf", "key": "HF_TOKEN"}, quantization="F16"),
        "backend": "llamacpp",
        "limits": {"maxInputTokens": 7, "maxTotalTokens": 8, "maxBatchSize": 256},
        "apiKeySecretRef": {"name": "key"},
        "cache": {"claimName": "cache"},
        "resources": {"requests": {"cpu": "0.5"}, "limits": {"cpu": 2, "ephemeral-storage": "1G"}},
        "args": ["--n-threads", "2", "--port-like=1"],
    },
    "autoscaling": {**model(), "autoscaling": {"minReplicas": 0, "maxReplicas": 3}},
    "target of a large batch": {
        **model(),
        "autoscaling": {"maxReplicas": 2, "targetConcurrency": 200},
        "limits": {"maxBatchSize": 256},
    },
    "hardware": {
        **model(),
        "hardware": [
            {"kind": "tpu", "type": "v5e", "count": 8, "topology": "2x4"},
            {"kind": "gpu", "type": "H100", "nodeSelector": {"example.com/spot": "true"}},
            {"kind": "cpu", "count": 8},
        ],
        "rollout": {"strategy": "Replace"},
        "tgiRouter": {"image": "example.com/tgi:3.3"},
        "podTemplate": {"metadata": {"labels": {"a": "b"}}, "spec": {"priorityClassName": "high"}},
    },
}

# The spec, the field that is blamed, and a part of the remedy.
BAD = {
    "task": (model(task="classify"), "spec.model.task", "rerank"),
    "embedder with adapters": (model(task="embed", adapters=[]), "spec", "remove model.adapters"),
    "embedder with a draft": (
        model(task="embed", draft={"source": "hf://org/small"}),
        "spec",
        "remove model.draft",
    ),
    "reranker with an answer": (
        model(task="rerank") | {"limits": {"maxNewTokens": 8}},
        "spec",
        "remove limits.maxNewTokens",
    ),
    "adapter name": (model(adapters=[adapter("-a", "pvc://a")]), "spec.model.adapters", "a digit"),
    "adapter source": (model(adapters=[adapter(source="a/b")]), "spec.model.adapters", "use hf://"),
    "adapter revision": (
        model(adapters=[adapter(source="pvc://a", revision="main")]),
        "spec.model.adapters",
        "remove revision",
    ),
    "adapter named as the model": (
        model(servedName="sql", adapters=[adapter()]),
        "spec.model",
        "rename the adapter",
    ),
    "too many adapters": (
        model(adapters=[adapter(f"a{n}") for n in range(65)]),
        "spec.model.adapters",
        "at most 64",
    ),
    "embedder with room for adapters": (
        model(task="embed") | {"limits": {"maxTotalLoraRank": 8}},
        "spec",
        "remove limits.maxTotalLoraRank",
    ),
    "adapters' file": ({**model(), "args": ["--lora-file=/a"]}, "spec.args", "model.adapters"),
    "no scheme": (model("org/repo"), "spec.model.source", "use hf://owner/repo"),
    "other scheme": (model("ftp://host/key"), "spec.model.source", "use hf://"),
    "no bucket": (model("s3:///key"), "spec.model.source", "s3://bucket/path"),
    "signature": (model("az://models/a.gguf?sig=x"), "spec.model.source", "az://container/path"),
    "no repository": (model("oci://example.com"), "spec.model.source", "oci://registry/repo:tag"),
    "hub page": (
        model("https://huggingface.co/meta-llama/Llama-3.1-8B-Instruct"),
        "spec.model.source",
        "use source: hf://meta-llama/Llama-3.1-8B-Instruct",
    ),
    "hub page of a branch": (
        model("hf.co/org/repo/tree/v2?x=1"),
        "spec.model.source",
        "use source: hf://org/repo, and revision: v2",
    ),
    "hub page of a file": (
        model("https://huggingface.co/org/repo/blob/main/q4/a.gguf"),
        "spec.model.source",
        "use source: hf://org/repo/q4/a.gguf",
    ),
    "gpus": (
        {**model(), "resources": {"limits": {"nvidia.com/gpu": 2}}},
        "spec.resources.limits.nvidia.com/gpu",
        "use hardware: [{kind: gpu, count: 2}]",
    ),
    "tpus": (
        {**model(), "resources": {"requests": {"google.com/tpu": "4"}}},
        "spec.resources.requests.google.com/tpu",
        "use hardware: [{kind: tpu, count: 4}]",
    ),
    "hub credentials": (
        {**model(), "credentialsSecretRef": {"name": "hf"}},
        "spec",
        "goes in model.tokenSecretRef",
    ),
    "bucket behind a router": (
        model("s3://bucket") | {"tgiRouter": {"image": "tgi"}},
        "spec",
        "remove tgiRouter",
    ),
    "no room for a context": (
        {**model(), "limits": {"maxTotalTokens": 8, "kvCacheTokens": 7}},
        "spec.limits",
        "at least maxTotalTokens",
    ),
    "plain http": (model("http://example.com/a.gguf"), "spec.model.source", "https://host/"),
    "url of no gguf": (model("https://example.com/a.bin"), "spec.model.source", "file.gguf"),
    "password": (model("https://me:pw@example.com/a.gguf"), "spec.model.source", "no password"),
    "hub folder": (model("hf://org/repo/tree/main"), "spec.model.source", "use hf://"),
    "newline": (model("hf://org/repo\n"), "spec.model.source", "use hf://"),
    "claim in capitals": (model("pvc://Models/a"), "spec.model.source", "pvc://claim/path"),
    "parent": (model("pvc://models/a/../../etc"), "spec.model.source", "must not contain '..'"),
    "last parent": (model("pvc://models/.."), "spec.model.source", "must not contain '..'"),
    "unknown type": (model(quantization="int4"), "spec.model.quantization", "Q4_K_M"),
    "requantized tag": (
        model("hf://org/repo:Q8_0", quantization="Q4_0"),
        "spec.model",
        "remove quantization",
    ),
    "requantized file": (
        model("pvc://models/a.gguf", quantization="Q4_0"),
        "spec.model",
        "remove quantization",
    ),
    "claim revision": (model("pvc://models", revision="main"), "spec.model", "remove revision"),
    "url token": (
        model("https://example.com/a.gguf", tokenSecretRef={"name": "hf"}),
        "spec.model",
        "remove tokenSecretRef",
    ),
    "draft source": (model(draft={"source": "org/small"}), "spec.model.draft.source", "use hf://"),
    "draft over hosts": (
        on(kind="gpu", hosts=2) | model(draft={"source": "hf://org/small"}),
        "spec",
        "cannot span hosts",
    ),
    "empty name": (model(servedName=""), "spec.model.servedName", "not empty"),
    "secret name": (
        {**model(), "apiKeySecretRef": {"name": "My_Key"}},
        "spec.apiKeySecretRef.name",
        "lower-case",
    ),
    "backend": ({**model(), "backend": "vllm"}, "spec.backend", "llamacpp"),
    "replicas": ({**model(), "replicas": -1}, "spec.replicas", "greater than or equal to 0"),
    "most replicas": (
        {**model(), "autoscaling": {"minReplicas": 2, "maxReplicas": 1}},
        "spec.autoscaling",
        "at least minReplicas",
    ),
    "unreachable target": (
        {**model(), "autoscaling": {"maxReplicas": 2}, "limits": {"maxConcurrentRequests": 16}},
        "spec",
        "less than limits.maxConcurrentRequests",
    ),
    "target beyond a batch": (
        {
            **model(),
            "autoscaling": {"maxReplicas": 2, "targetConcurrency": 200},
            "limits": {"maxBatchSize": 200},
        },
        "spec",
        "less than limits.maxConcurrentRequests",
    ),
    "batch": ({**model(), "limits": {"maxBatchSize": 1025}}, "spec.limits.maxBatchSize", "1024"),
    "no room to answer": (
        {**model(), "limits": {"maxInputTokens": 8, "maxTotalTokens": 8}},
        "spec.limits",
        "less than maxTotalTokens",
    ),
    "quantity": (
        {**model(), "resources": {"limits": {"memory": "4GB"}}},
        "spec.resources.limits.memory",
        "8Gi",
    ),
    "port": ({**model(), "args": ["--port=9000"]}, "spec.args", "the operator sets"),
    "second model": ({**model(), "args": ["--", "other"]}, "spec.args", "the operator sets"),
    "model flag": ({**model(), "args": ["-m", "other"]}, "spec.args", "set model.source"),
    "repo flag": ({**model(), "args": ["--hf_repo=a/b"]}, "spec.args", "set model.source"),
    "template key": (templated(key=".."), "spec.model.chatTemplate", "a ConfigMap's key"),
    "template behind a router": (
        templated() | {"tgiRouter": {"image": "tgi"}},
        "spec",
        "remove model.chatTemplate or tgiRouter",
    ),
    "key in the clear": ({**model(), "args": ["--api-key", "k"]}, "spec.args", "apiKeySecretRef"),
    "key file": ({**model(), "args": ["--api-key-file=/k"]}, "spec.args", "apiKeySecretRef"),
    "kind": (on(kind="fpga"), "spec.hardware", "gpu"),
    "gpu type": (on(kind="gpu", type="v5e"), "spec.hardware", "t4, l4"),
    "tpu type": (on(kind="tpu", type="v9"), "spec.hardware", "v5e"),
    "cpu type": (on(kind="cpu", type="xeon"), "spec.hardware", "remove type"),
    "uneven hosts": (on(kind="gpu", count=8, hosts=3), "spec.hardware", "multiple of hosts"),
    "gpu topology": (on(kind="gpu", topology="2x2"), "spec.hardware", "remove topology"),
    "topology": (on(kind="tpu", topology="2 by 2"), "spec.hardware", "2x4"),
    "strategy": ({**model(), "rollout": {"strategy": "Recreate"}}, "spec.rollout", "Replace"),
    "router image": ({**model(), "tgiRouter": {"image": "a b"}}, "spec.tgiRouter", "no spaces"),
}

BASE_POD = {
    "containers": [{"name": "runtime", "image": "ours", "env": [{"name": "A", "value": "1"}]}],
    "volumes": [{"name": "cache", "emptyDir": {}}],
    "securityContext": {"runAsNonRoot": True, "fsGroup": 1},
    "tolerations": [{"key": "ours"}],
}
PATCHES = {
    "add and change": {
        "containers": [
            {"name": "runtime", "env": [{"name": "A", "value": "2"}, {"name": "B", "value": "3"}]},
            {"name": "proxy", "image": "theirs"},
        ]
    },
    "null": {"securityContext": {"fsGroup": None}},
    "list without a key": {"tolerations": [{"key": "theirs"}]},
    "delete an item": {"volumes": [{"name": "cache", "$patch": "delete"}]},
    "replace a map": {"securityContext": {"$patch": "replace", "runAsUser": 5}},
    "replace a list": {"containers": [{"name": "other", "image": "theirs"}, {"$patch": "replace"}]},
}
