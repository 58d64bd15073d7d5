# Accept Meta's licence on the model's page, then store a Hugging Face token:
#
#   kubectl create secret generic hf-token --from-literal=token="$HF_TOKEN"
#
# Its Q8_0 weights take 8.5 GB of memory. The download and the conversion take about 40 GB of disk.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama31
spec:
  model:
    source: hf://meta-llama/Llama-3.1-8B-Instruct
    tokenSecretRef: {name: hf-token}
