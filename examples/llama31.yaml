# Accept Meta's licence on the model's page, then store a Hugging Face token:
#
#   kubectl create secret generic hf-token --from-literal=token="$HF_TOKEN"
#
# On a CPU node this takes about 14 GiB of memory, and 40 GB of disk while it converts the weights.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama31
spec:
  model:
    source: hf://meta-llama/Llama-3.1-8B-Instruct
    tokenSecretRef: {name: hf-token}
