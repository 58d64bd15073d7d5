# Llama 3.1 8B on the first of these that has room. It needs the Secret of llama31.yaml.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama31-fallback
spec:
  model:
    source: hf://meta-llama/Llama-3.1-8B-Instruct
    tokenSecretRef: {name: hf-token}
  hardware:
    # With a type and a count, it is tried even when its pool is scaled to zero.
    - {kind: tpu, type: v6e, count: 1}
    - kind: gpu
      nodeSelector: {cloud.google.com/gke-spot: "true"}
    - kind: gpu
    - kind: cpu
