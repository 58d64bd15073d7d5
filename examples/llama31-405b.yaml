# Llama 3.1 405B on two nodes of eight H100s, or else on a v6e slice of eight hosts.
# It needs the Secret from llama31.yaml. Set the chart's runtime.startupSeconds to a few hours.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama31-405b
spec:
  model:
    source: hf://meta-llama/Llama-3.1-405B-Instruct
    tokenSecretRef: {name: hf-token}
  hardware:
    - {kind: gpu, type: h100, count: 16}
    - {kind: tpu, type: v6e, count: 32}
  # Create this PVC as ReadWriteMany, with 800 GiB. The hosts then share one download.
  cache: {claimName: llama31-405b}
