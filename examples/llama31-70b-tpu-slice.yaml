# Llama 3.1 70B on a v5e slice of four hosts. It needs the Secret from llama31.yaml.
# `hardware` is optional if such a slice exists. Setting it lets a node autoscaler provision one.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama31-70b-slice
spec:
  model:
    source: hf://meta-llama/Llama-3.1-70B-Instruct
    tokenSecretRef: {name: hf-token}
  hardware:
    - {kind: tpu, type: v5e, count: 16}
  # Create this PVC as ReadWriteMany, with 150 GiB. The hosts then share one download.
  cache: {claimName: llama31-70b-shared}
