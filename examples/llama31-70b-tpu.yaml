# Llama 3.1 70B on one v6e host of eight chips. It needs the Secret from llama31.yaml.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama31-70b
spec:
  model:
    source: hf://meta-llama/Llama-3.1-70B-Instruct
    tokenSecretRef: {name: hf-token}
  hardware:
    - {kind: tpu, type: v6e, count: 8}
  # Create this PVC with 150 GiB. It stores the download and JAX's compilation cache.
  cache: {claimName: llama31-70b}
